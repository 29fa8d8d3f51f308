"""The time budget `sweep.timeout`: when training must end, whether a trial can start, and how many epochs fit."""

import statistics
import time
from dataclasses import dataclass, field

from optuna.trial import FrozenTrial

_RESERVED_SECONDS, _RESERVED_FRACTION = 2.5, 0.02  # for the winner's plots and model, the report and MLflow
_ENSEMBLE_SECONDS = 4  # to load, score and convert its members
_MIN_TRIAL_FRACTION = 0.25  # of a typical trial's duration; one that is truncated further cannot win
_RECENT_TRIAL_COUNT = 20
_RECENT_EPOCH_COUNT = 5  # few, since a shared machine's speed varies
_RESCHEDULE_TOLERANCE = 0.1  # the fraction of the remaining epochs by which an estimate must differ to be applied


def compute_training_seconds(timeout: float, can_ensemble: bool) -> float:
    """Return `timeout`, in seconds, less up to half of it that is reserved for the steps after the last trial."""
    reserved_seconds = _RESERVED_SECONDS + _ENSEMBLE_SECONDS * can_ensemble + _RESERVED_FRACTION * timeout
    return timeout - min(timeout / 2, reserved_seconds)


def compute_baseline_timeout(timeout: float) -> float:
    """Return the seconds of the sweep's `timeout` that a baseline may take. Baselines run before the trials."""
    return max(5, timeout / 3)


def estimate_min_trial_seconds(trials: list[FrozenTrial], can_shorten: bool) -> float:
    """Return the seconds that a new trial needs, as a median over the recent `trials`, or 0 if none was timed.

    If `can_shorten`, it needs only a fraction of their duration, but at least an epoch and as long again to evaluate.
    """
    durations = [
        trial.user_attrs["seconds"] * (max(_MIN_TRIAL_FRACTION, 2 / (trial.last_step + 1)) if can_shorten else 1)
        for trial in trials[-_RECENT_TRIAL_COUNT:]
        if "seconds" in trial.user_attrs and trial.last_step
    ]
    return statistics.median(durations) if durations else 0


@dataclass
class EpochTimer:
    """Times one trial's epochs, to estimate how many fit before `deadline`. All times are on the monotonic clock."""

    deadline: float
    epoch_end_times: dict[int, float] = field(default_factory=dict)  # by epoch

    def record_epoch_end(self, epoch: int) -> None:
        self.epoch_end_times[epoch] = time.monotonic()

    def estimate_last_epoch(self, planned_epoch: int, max_epoch: int) -> int:
        """Return the last epoch, up to `max_epoch`, that fits before the deadline, or `planned_epoch` if close."""
        epoch, end_times = max(self.epoch_end_times), list(self.epoch_end_times.values())
        # The first epoch includes tracing, so it counts only while there is no other.
        end_times = (end_times[1:] if len(end_times) > 2 else end_times)[-_RECENT_EPOCH_COUNT - 1 :]
        if len(end_times) < 2:
            return planned_epoch
        epoch_seconds = max(1e-6, (end_times[-1] - end_times[0]) / (len(end_times) - 1))
        # Evaluation takes half an epoch.
        remaining_epochs = max(0, int((self.deadline - end_times[-1]) / epoch_seconds - 0.5))
        last_epoch = min(max_epoch, epoch + remaining_epochs)
        exceeds_tolerance = abs(last_epoch - planned_epoch) > _RESCHEDULE_TOLERANCE * (planned_epoch - epoch)
        return last_epoch if exceeds_tolerance else planned_epoch
