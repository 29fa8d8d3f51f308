"""Scheduling a sweep's trials: its budget, early stopping of the search, and the workers' leases on trials."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO

from optuna.trial import FrozenTrial, TrialState

from pipeline.evaluation.metrics import get_metric_sign
from pipeline.search.budget_state import BudgetState
from pipeline.search.claimed_trial import ClaimedTrial
from pipeline.search.countdown import Countdown
from pipeline.search.point_selection import PointSelector
from pipeline.search.study_storage import StudyStorage
from pipeline.search.sweep_spec import SweepSpec
from pipeline.search.time_budget import compute_training_seconds, estimate_min_trial_seconds
from pipeline.search.trial_history import compute_window_size
from pipeline.store.record_types import TrialRecord
from pipeline.store.stop_state import StopState
from pipeline.store.store import Store

_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.01, 1.0  # while the next trial waits for an earlier one
_MAX_NEW_FAILURE_COUNT = 6  # this many end a sweep in which no trial has trained


class SweepStudy:
    """One process's handle on the sweep `spec`. Any number of processes share it through the journal and leases."""

    def __init__(self, store: Store, spec: SweepSpec) -> None:
        self.store, self.spec = store, spec
        self.storage = StudyStorage(store, spec)
        self.point_selector = PointSelector(self.storage)
        self._countdown: Countdown | None = None

    def get_trials(self) -> list[FrozenTrial]:
        """Return the journal's trials, indexed by number. They are not copies, so do not modify them."""
        return self.storage.get_trials()

    def set_budget(
        self,
        max_trial_count: int,
        timeout: float | None = None,
        start_time: float | None = None,
        *,
        is_resuming: bool = False,
    ) -> None:
        """Let workers start trials until there are `max_trial_count`, or until `timeout` seconds have passed.

        The timeout counts from `start_time`, on the monotonic clock, or else from the next claim of a trial. If
        `is_resuming` an unfinished sweep with the same limits, its deadline holds while workers are alive or if it
        ended the search. Earlier failures stop counting towards the failure limit, since their cause may be fixed.
        """
        budget = self._load_budget()
        is_unchanged = (budget.max_trial_count, budget.timeout_seconds) == (max_trial_count, timeout or 0)
        keeps_deadline = (
            is_resuming
            and self.deadline is not None
            and is_unchanged
            and (self._count_leased_trials() > 0 or (self.is_timed_out() and self.is_finished()))
        )
        with self.store.locks.hold_claim_lock(self.spec.parent_id):
            trials = self.get_trials()
            if not keeps_deadline:
                budget = BudgetState(
                    trials=max_trial_count, timeout=timeout or 0, first=len(trials), id=uuid.uuid4().hex
                )
            replayed_failure_count = sum(trial.state == "failed" for trial in self.spec.original_trials)
            max_failure_count = _count_failures(trials) + _MAX_NEW_FAILURE_COUNT + replayed_failure_count
            budget = budget.model_copy(update={"max_failure_count": max_failure_count})
            self.storage.set_study_attribute("limits", budget.model_dump(exclude_none=True))
            if start_time is not None:
                self._start_countdown(time.monotonic() - start_time)

    def _load_budget(self) -> BudgetState:
        return BudgetState.model_validate(self.storage.get_study_attribute("limits", {}))

    def _start_countdown(self, elapsed_seconds: float = 0) -> None:
        """Start the budget's countdown, less `elapsed_seconds`, unless there is no timeout or it has started."""
        if (countdown := self.countdown) and countdown.sync_deadline() is None:
            timeout_seconds = self._load_budget().timeout_seconds
            seconds = compute_training_seconds(timeout_seconds, can_ensemble=self.spec.ensemble_size > 1)
            countdown.start(seconds - elapsed_seconds)

    @property
    def countdown(self) -> Countdown | None:
        """The countdown of the current budget, or None if that has no timeout."""
        budget = self._load_budget()
        if not budget.timeout_seconds:
            return None
        path = self.store.paths.get_countdown_path(self.spec.parent_id, budget.id)
        if not self._countdown or self._countdown.path != path:
            self._countdown = Countdown(path)
            if budget.wall_clock_deadline is not None:  # the wall clock is not trusted, so it counts as passed
                self._countdown.start(0)
        return self._countdown

    @property
    def deadline(self) -> float | None:
        """The time on this process's monotonic clock by which trials should end. None if no countdown has started."""
        return countdown.sync_deadline() if (countdown := self.countdown) else None

    def widen_window(self, worker_count: int) -> None:
        """Widen `sweep.window=auto` to suit `worker_count` new workers and those training now. It never narrows."""
        with self.store.locks.hold_claim_lock(self.spec.parent_id):
            total_worker_count = worker_count + self._count_leased_trials()
            window = compute_window_size(total_worker_count, self._load_budget().max_trial_count)
            self.storage.set_study_attribute("window", max(window, self._get_auto_window()))

    def _get_auto_window(self) -> int:
        return self.storage.get_study_attribute("window", 1)

    def _choose_window(self, number: int) -> int | None:
        """Return the window of trial `number`, which the journal lacks. A recorded trial keeps the one that it had."""
        if recorded_trial := self.storage.find_recorded_trial(number):
            return recorded_trial.window
        window = self.spec.sweep_config.window
        return self._get_auto_window() if window == "auto" else int(window)

    def _is_lease_free(self, number: int) -> bool:
        return self.store.locks.is_lease_free(self.spec.get_trial_key(number))

    def _count_leased_trials(self) -> int:
        return sum(not self._is_lease_free(number) for number in self.storage.list_running_numbers())

    def is_timed_out(self) -> bool:
        """Return whether too little time remains for another trial. Every budget allows at least one."""
        trials = self.get_trials()
        if (deadline := self.deadline) is None or len(trials) <= self._load_budget().first_trial_number:
            return False
        if time.monotonic() + estimate_min_trial_seconds(trials, can_shorten=not self.spec.is_experiment) < deadline:
            return False
        if self.countdown:
            self.countdown.sync_deadline(save_interval=0)  # so that a process that starts now decides the same
        return True

    def is_failure_limit_reached(self) -> bool:
        """Return whether `max_failure_count` trials have failed, and none is complete or pruned."""
        trials = self.get_trials()
        has_trained = any(trial.state in (TrialState.COMPLETE, TrialState.PRUNED) for trial in trials)
        return _count_failures(trials) >= self._load_budget().max_failure_count and not has_trained

    def is_patience_exhausted(self) -> bool:
        """Return whether `sweep.patience` trials followed the best one, among those before the next trial's window."""
        trials, patience = self.get_trials(), self.spec.sweep_config.patience
        if not patience or len(trials) % self.spec.replicate_count or len(trials) < len(self.spec.sweep_config.start):
            return False
        visible_trials = trials[: max(0, len(trials) - (self._choose_window(len(trials)) or 1) + 1)]
        scores = {
            trial.number: get_metric_sign(self.spec.metric) * (trial.value or 0)
            for trial in visible_trials
            if trial.state == TrialState.COMPLETE
        }
        if not scores or not all(trial.state.is_finished() for trial in visible_trials):
            return False
        return len(visible_trials) - 1 - max(scores, key=scores.__getitem__) >= patience

    def can_start_trial(self) -> bool:
        """Return whether the search needs another trial, which may still have to wait for earlier ones."""
        return (
            len(self.get_trials()) < self._load_budget().max_trial_count
            and not self.is_timed_out()
            and not self.is_failure_limit_reached()
            and not self.is_patience_exhausted()
            and not self.point_selector.is_exhausted()
        )

    def is_finished(self) -> bool:
        """Return whether no trial is running and no more will start."""
        return not self.can_start_trial() and not self.storage.list_running_numbers()

    def has_claimable_trials(self) -> bool:
        """Return whether the search needs another trial, or an unfinished one has no live worker."""
        return self.can_start_trial() or any(map(self._is_lease_free, self.storage.list_running_numbers()))

    def rebuild_lost_records(self) -> list[TrialRecord]:
        """Return queued records that retrain the trials which are finished in the journal but not in the store."""
        records = []
        for trial in self.get_trials():
            stored_record = self.store.records.load(self.spec.get_trial_key(trial.number))
            if trial.state.is_finished() and not (stored_record and stored_record.is_finished):
                record = self.spec.build_trial_record(trial.number, trial.params, trial.user_attrs.get("window"))
                # It is retrained like a rerun, without a trial callback, so its stop state is input.
                halt_epoch = trial.last_step if trial.state == TrialState.PRUNED else record.config.train.halt_epoch
                stop_state = StopState(halt_epoch=halt_epoch, truncations=trial.user_attrs.get("shortened", []))
                record.config = stop_state.merge_into(record.config)
                records.append(record)
        return records

    def iterate_claimed_trials(self, on_wait: Callable[[], None]) -> Iterator[ClaimedTrial]:
        """Yield trials until none is claimable, each leased until the next is requested.

        While the next trial waits for earlier ones, poll with exponential backoff, calling `on_wait` each time.
        """
        backoff_seconds = _MIN_BACKOFF_SECONDS
        while self.has_claimable_trials():
            with self.claim_trial() as trial:
                if trial:
                    yield trial
                    backoff_seconds = _MIN_BACKOFF_SECONDS
                    continue
            on_wait()
            time.sleep(backoff_seconds)
            backoff_seconds = min(1.3 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    @contextmanager
    def claim_trial(self) -> Iterator[ClaimedTrial | None]:
        """Lease and yield a trial whose worker has died, or else a new one. Yield None if no trial can start now."""
        with ExitStack() as exit_stack:
            with self.store.locks.hold_claim_lock(self.spec.parent_id):
                number, lease = self._lease_next_trial(exit_stack)
                if lease:  # under a remote launcher the countdown starts here, so that queueing time is not charged
                    self._start_countdown()
            yield ClaimedTrial(self.storage, self.point_selector, self.countdown, number, lease) if lease else None

    def _lease_next_trial(self, exit_stack: ExitStack) -> tuple[int, FileIO | None]:
        """Return a trial's number and its lease, which `exit_stack` releases, or a lease of None if none can start."""
        for number in self.storage.list_running_numbers():
            if lease := self._acquire_lease(number, exit_stack):
                return number, lease
        if self.can_start_trial() and (new_number := self._create_trial()) is not None:
            return new_number, self._acquire_lease(new_number, exit_stack)
        return 0, None

    def _acquire_lease(self, number: int, exit_stack: ExitStack) -> FileIO | None:
        """Return the lease of trial `number`, which `exit_stack` releases, or None if it is leased or finished."""
        with ExitStack() as attempt_stack:
            lease = attempt_stack.enter_context(self.store.locks.hold_lease(self.spec.get_trial_key(number)))
            # Its worker may have finished it, and released the lease, since the journal was read.
            if not lease or number not in self.storage.list_running_numbers():
                return None
            exit_stack.push(attempt_stack.pop_all())
            return lease

    def _create_trial(self) -> int | None:
        """Append the next trial and return its number, or return None if one that it depends on is still running."""
        number = len(self.get_trials())
        window = self._choose_window(number)
        if self.spec.sweep_config.patience:  # it depends on all trials before the window, even if the sampler does not
            required_count = number - (window or 1) + 1
        else:
            required_count = self.storage.count_visible_trials(number, window)
        if min(self.storage.list_running_numbers(), default=number) < required_count or self.is_patience_exhausted():
            return None
        # One journal entry holds the trial and its point, so every later trial can avoid that configuration.
        self.storage.append_running_trial({"window": window, "point": self.point_selector.select_point(number, window)})
        return number


def _count_failures(trials: list[FrozenTrial]) -> int:
    return sum(trial.state == TrialState.FAIL for trial in trials)
