"""A sweep's trials as they are stored in Optuna's journal, and the view of them that samplers and pruners get."""

import functools
import math
from typing import Any, cast

import optuna
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from pipeline.evaluation.metrics import get_metric_sign
from pipeline.search.journal import JournalBackend
from pipeline.search.sweep_spec import SweepSpec, TrialSummary
from pipeline.search.trial_history import TrialHistoryView
from pipeline.store.record_types import TrialRecord
from pipeline.store.store import Store
from pipeline.training.auto_config import count_steps_per_epoch, resolve_auto_values

_STUDY_NAME = "densesweep"  # the same for every sweep, since Hyperband's brackets depend on it
_MIN_STEPS_BEFORE_PRUNING, _REDUCTION_FACTOR = 240, 3

optuna.logging.set_verbosity(optuna.logging.WARNING)  # otherwise it logs the creation of every study


class StudyStorage:
    """The Optuna study of the sweep `spec`, which is created if the journal has none."""

    def __init__(self, store: Store, spec: SweepSpec) -> None:
        self.store, self.spec = store, spec
        with store.locks.hold_claim_lock(spec.parent_id):
            backend = JournalBackend(store.paths.get_journal_path(spec.parent_id))
            self.optuna_storage = optuna.storages.JournalStorage(backend)
            if not self.optuna_storage.get_all_studies():
                direction = StudyDirection.MAXIMIZE if get_metric_sign(spec.metric) > 0 else StudyDirection.MINIMIZE
                optuna.create_study(storage=self.optuna_storage, study_name=_STUDY_NAME, direction=direction)
        self.study_id = self.optuna_storage.get_study_id_from_name(_STUDY_NAME)

    def get_trials(self) -> list[FrozenTrial]:
        """Return the journal's trials, indexed by number. They are not copies, so do not modify them."""
        return self.optuna_storage.get_all_trials(self.study_id, deepcopy=False)

    def list_running_numbers(self) -> list[int]:
        """Return the numbers of the unfinished trials, whether or not their workers are alive."""
        return [trial.number for trial in self.get_trials() if trial.state == TrialState.RUNNING]

    def append_running_trial(self, user_attributes: dict[str, Any]) -> None:
        """Append a running trial and its `user_attributes` to the journal, as one atomic entry."""
        template = optuna.create_trial(state=TrialState.RUNNING, user_attrs=user_attributes)
        self.optuna_storage.create_new_trial(self.study_id, template)

    def get_study_attribute(self, key: str, default: Any) -> Any:
        return self.optuna_storage.get_study_user_attrs(self.study_id).get(key, default)

    def set_study_attribute(self, key: str, value: Any) -> None:
        self.optuna_storage.set_study_user_attr(self.study_id, key, value)

    def find_recorded_trial(self, number: int) -> TrialRecord | TrialSummary | None:
        """Return the stored record of trial `number`, or else its counterpart in the sweep that this one reruns."""
        record = self.store.records.load(self.spec.get_trial_key(number), TrialRecord)
        return record or self.spec.get_original_trial(number)

    def count_visible_trials(self, number: int, window: int | None) -> int:
        """Return how many leading trials trial `number` is sampled from and pruned against, and so must wait for."""
        sweep_config = self.spec.sweep_config
        ignores_history = sweep_config.sampler != "tpe" and sweep_config.pruner == "none"
        is_independent = self.spec.get_starting_point(number) or ignores_history
        return 0 if is_independent or not window else max(0, number - window + 1)

    def create_history_view(self, number: int, window: int | None) -> tuple[optuna.Study, TrialHistoryView]:
        """Return an Optuna study that has only the trials visible to trial `number`, and the storage behind it."""
        history = TrialHistoryView(self.optuna_storage, self.count_visible_trials(number, window))
        storage = cast(BaseStorage, history)
        sampler = optuna.samplers.RandomSampler()  # never used: sampling.py calls its own samplers
        return optuna.load_study(study_name=_STUDY_NAME, storage=storage, sampler=sampler, pruner=self._pruner), history

    @functools.cached_property
    def _pruner(self) -> optuna.pruners.BasePruner:
        spec = self.spec
        boundary_configs = spec.space.build_boundary_configs(spec.base_config)
        configs = [resolve_auto_values(config, spec.data_info) for config in boundary_configs]
        # A few dozen steps show only which learning rate is highest, so pruning starts later if epochs are short.
        steps_per_epoch = count_steps_per_epoch(configs[0], spec.data_info)
        min_epoch = min(max(2, math.ceil(_MIN_STEPS_BEFORE_PRUNING / steps_per_epoch)), 10)
        max_epoch = max(min_epoch, *(config.train.stop_epoch for config in configs))
        return {
            "asha": optuna.pruners.SuccessiveHalvingPruner(min_epoch, _REDUCTION_FACTOR),
            "hyperband": optuna.pruners.HyperbandPruner(min_epoch, max_epoch, _REDUCTION_FACTOR),
            "median": optuna.pruners.MedianPruner(n_warmup_steps=min_epoch),
            "none": optuna.pruners.NopPruner(),
        }[spec.sweep_config.pruner]
