"""A trial that a worker has leased: its pruning, its schedule truncations, and reporting its result to Optuna."""

import math
import time
from io import FileIO

import optuna
from optuna.trial import TrialState

from pipeline.config.schema import ScheduleTruncations
from pipeline.evaluation.curves import LearningCurves, find_best_epoch
from pipeline.search.countdown import Countdown
from pipeline.search.point_selection import PointSelector
from pipeline.search.study_storage import StudyStorage
from pipeline.search.time_budget import EpochTimer
from pipeline.store.record_types import TrialRecord


class ClaimedTrial:
    """The `TrialCallback` of trial `number`. Its point, pruning and truncations are the same after any interruption.

    `countdown` is None if the sweep has no timeout.
    """

    def __init__(
        self,
        storage: StudyStorage,
        point_selector: PointSelector,
        countdown: Countdown | None,
        number: int,
        lease: FileIO,
    ) -> None:
        spec, frozen_trial = storage.spec, storage.get_trials()[number]
        window, original_trial = frozen_trial.user_attrs.get("window"), spec.get_original_trial(number)
        self.lease, self._metric, self._countdown = lease, spec.metric, countdown
        self._reported_epochs = set(frozen_trial.intermediate_values)
        self._halt_epoch: int | None = frozen_trial.user_attrs.get("halt_epoch")
        # A starting point is known to end well, whatever its first epochs, and an ensemble needs their diversity.
        self._can_prune = not spec.get_starting_point(number)
        if original_trial and not window:  # timing decided its pruning, so a rerun copies that
            self._can_prune = False
            self._halt_epoch = original_trial.epochs if original_trial.state == "pruned" else None
        # A failure may depend on the machine, and a rerun must not learn from a trial that the original did not.
        self.should_replay_failure = bool(original_trial and original_trial.state == "failed")

        stored_record = storage.store.records.load(spec.get_trial_key(number), TrialRecord)
        self.record = stored_record or spec.build_trial_record(number, point_selector.get_point(frozen_trial), window)
        self._start_time = None if stored_record else time.monotonic()  # a resumed trial's duration is unknown

        trial_id = storage.optuna_storage.get_trial_id_from_study_id_trial_number(storage.study_id, number)
        for key, value in self.record.params.items():
            if key not in frozen_trial.params:
                distribution = spec.space.dimensions[key].to_distribution()
                internal_value = distribution.to_internal_repr(value)
                storage.optuna_storage.set_trial_param(trial_id, key, internal_value, distribution)
        self._optuna_study, self._history = storage.create_history_view(number, window)
        self._optuna_trial = optuna.Trial(self._optuna_study, trial_id)

        # Truncations depend on timing, so an interrupted trial keeps them and a rerun copies them.
        stored_truncations = [
            frozen_trial.user_attrs.get("shortened", []),
            self.record.truncations,
            original_trial.truncations if original_trial else [],
        ]
        if truncations := max(stored_truncations, key=len):
            self._set_truncations(truncations)
        deadline = countdown.sync_deadline() if countdown else None
        self._epoch_timer = EpochTimer(deadline) if deadline is not None and not spec.is_experiment else None

    def get_schedule_truncations(self, epoch: int) -> ScheduleTruncations:
        """Return the truncations after `epoch`, adding one if the planned last epoch does not suit the deadline."""
        # Sync even without an epoch timer, so that a worker on another host finds the remaining time up to date.
        deadline = self._countdown.sync_deadline() if self._countdown else None
        timer, truncations, train_config = self._epoch_timer, self.record.truncations, self.record.config.train
        if not timer or deadline is None or epoch in timer.epoch_end_times:
            return truncations
        timer.deadline = deadline
        timer.record_epoch_end(epoch)
        # Epochs up to this one are being repeated after an interruption, and keep their schedule.
        last_decided_epoch = max([0, *self._reported_epochs, *(decided_at for decided_at, _ in truncations)])
        planned_epoch = train_config.get_planned_last_epoch(epoch, truncations)
        if last_decided_epoch < epoch < planned_epoch:
            last_epoch = timer.estimate_last_epoch(planned_epoch, train_config.stop_epoch)
            if last_epoch != planned_epoch:
                self._set_truncations([*truncations, [epoch, last_epoch]])
        return self.record.truncations

    def _set_truncations(self, truncations: ScheduleTruncations) -> None:
        self.record.update_stop_state(truncations=truncations)
        self._optuna_trial.set_user_attr("shortened", truncations)

    def should_prune(self, curves: LearningCurves) -> bool:
        """Report the last epoch of `curves` to Optuna, and return whether the trial is pruned at that epoch."""
        epoch = len(curves["val/loss"]) - 1
        self._report_score(self._get_selected_score(curves), epoch)
        if epoch == max(self._reported_epochs):
            if self._optuna_trial.should_prune() and self._can_prune and self._halt_epoch is None:
                self._optuna_trial.set_user_attr("halt_epoch", epoch)  # Optuna would not repeat this decision
                self._halt_epoch = epoch
            self._history.flush_rungs()
        return epoch == self._halt_epoch

    def _get_selected_score(self, curves: LearningCurves) -> float:
        """Return the validation score of the epoch that `train.keep` would select if the trial ended now."""
        epoch = find_best_epoch(curves) if self.record.config.train.keep == "best" else -1
        return curves[f"val/{self._metric}"][epoch]

    def _report_score(self, score: float, epoch: int) -> None:
        if epoch not in self._reported_epochs:
            self._optuna_trial.report(score, epoch)
            self._reported_epochs.add(epoch)

    def report_result(self) -> None:
        """Finish the Optuna trial with the state and score of `record`, which must be finished."""
        record = self.record
        if self._start_time is not None:  # Optuna's `duration` follows the wall clock
            self._optuna_trial.set_user_attr("seconds", time.monotonic() - self._start_time)
        if record.state == "failed":
            self._optuna_study.tell(self._optuna_trial, state=TrialState.FAIL)
            return
        # A truncated journal lacks these epochs, against which later trials are pruned.
        for epoch in range(max(self._reported_epochs, default=1), record.epochs + (record.state == "pruned")):
            self.should_prune({name: curve[: epoch + 1] for name, curve in record.curves.items()})
        # TPE ignores failed trials. It ranks a pruned one whose last value is NaN below all that ended at that epoch.
        last_score = math.nan if record.state == "diverged" else self._get_selected_score(record.curves)
        self._report_score(last_score, record.epochs)
        if record.state == "complete":
            self._optuna_study.tell(self._optuna_trial, record.get_score("val", self._metric))
        else:
            self._optuna_study.tell(self._optuna_trial, state=TrialState.PRUNED)
