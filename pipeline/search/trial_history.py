"""The window that makes a parallel search deterministic: timing decides where and when a trial runs, not its result.

Trial n is sampled from, and pruned against, only the trials up to n - window, which must finish before it starts.
"""

from collections.abc import Container
from typing import Any

from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState


def compute_window_size(worker_count: int, trial_count: int) -> int:
    """Return a window that keeps `worker_count` workers busy while one trial takes ten times as long as the others.

    A trial learns nothing from those in its window, so it is at most `trial_count` / 2, unless workers would idle.
    """
    return 1 if worker_count == 1 else max(worker_count, min(3 * worker_count + 2, trial_count // 2))


class TrialHistoryView:
    """A proxy of Optuna's `storage` that shows a sampler or pruner only the first `visible_trial_count` trials."""

    def __init__(self, storage: BaseStorage, visible_trial_count: int) -> None:
        self.storage, self.visible_trial_count = storage, visible_trial_count
        self._buffered_attributes: list[tuple[int, str, Any]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.storage, name)

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        """Return the visible trials in `states`, except failed ones, whose progress may depend on the machine."""
        trials = self.storage.get_all_trials(study_id, deepcopy, (TrialState.COMPLETE, TrialState.PRUNED))
        return [
            trial
            for trial in trials
            if trial.number < self.visible_trial_count and (states is None or trial.state in states)
        ]

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        """Buffer the write until `flush_rungs`.

        A pruner marks a rung as completed this way and never evaluates it again, so its decision must be stored first.
        """
        self._buffered_attributes.append((trial_id, key, value))

    def flush_rungs(self) -> None:
        """Write the buffered system attributes to the storage."""
        while self._buffered_attributes:
            self.storage.set_trial_system_attr(*self._buffered_attributes.pop(0))
