"""Selecting each trial's point in the search space: the first candidate that is no duplicate of an earlier trial.

A trial avoids the configurations of all earlier trials, also of those in its window. That needs none of their results,
so its point is still a function of the sweep's spec, its number and the windows.
"""

from optuna.trial import FrozenTrial

from pipeline.config.search_space import SearchPoint
from pipeline.errors import InputError
from pipeline.search.configuration_index import ConfigurationIndex
from pipeline.search.sampling import sample_points
from pipeline.search.study_storage import StudyStorage
from pipeline.store.record_types import TrialRecord


class PointSelector:
    """Selects the points of the trials in `storage`."""

    def __init__(self, storage: StudyStorage) -> None:
        self.storage, self.spec = storage, storage.spec
        self._index = ConfigurationIndex(storage.spec)
        self._configuration_keys: list[str] = []  # by trial number

    def is_exhausted(self) -> bool:
        """Return whether every configuration has been tried with every seed. False for a grid: its budget ends it."""
        trial_count = len(self.storage.get_trials())
        if self.spec.sweep_config.sampler == "grid" or trial_count % self.spec.replicate_count:
            return False
        if self._index.find_untried_point(self._get_tried_keys(trial_count)) is not None:
            return False
        # A rerun or a rebuilt journal continues with the duplicates that format 2 recorded.
        return not self.storage.find_recorded_trial(trial_count)

    def get_point(self, trial: FrozenTrial) -> SearchPoint:
        """Return the point that the journal has for `trial`, or else select it."""
        if "point" in trial.user_attrs or trial.state.is_finished():
            return trial.user_attrs.get("point", trial.params)
        # Format 2 sampled the point after it had created the trial, and may have been killed in between.
        return self.select_point(trial.number, trial.user_attrs.get("window"))

    def select_point(self, number: int, window: int | None) -> SearchPoint:
        """Return the point of trial `number`. Raise InputError if none is within `sweep.max_parameters`."""
        spec, recorded_trial = self.spec, self.storage.find_recorded_trial(number)
        # Without a window, the original's point depended on timing, so a rerun copies it.
        if recorded_trial and (isinstance(recorded_trial, TrialRecord) or not window):
            return recorded_trial.params
        if spec.sweep_config.sampler == "grid":
            return spec.grid_points[number]
        # Seeds are replicates, so consecutive trials train one configuration with all of them.
        if replicate_index := number % spec.replicate_count:
            first_trial = self.storage.get_trials()[number - replicate_index]
            if window := first_trial.user_attrs.get("window"):
                seed = spec.space.dimensions["seed"].get_value_at(replicate_index)
                return self.get_point(first_trial) | {"seed": seed}

        tried_keys = self._get_tried_keys(number - replicate_index)
        untried_point = self._index.find_untried_point(tried_keys)
        # A recorded duplicate was sampled by an earlier release, which took the first candidate.
        if untried_point is None or (recorded_trial and self._index.get_key(recorded_trial.params) in tried_keys):
            tried_keys = set()
        visible_study, _ = self.storage.create_history_view(number - replicate_index, window)
        candidates = sample_points(spec, number, visible_study)
        point = next((point for point in candidates if self._index.get_key(point) not in tried_keys), untried_point)
        if point is None:
            raise InputError(spec.parameter_limit_message)
        return point

    def _get_tried_keys(self, trial_count: int) -> set[str]:
        """Return the configuration keys of the first `trial_count` trials, whatever their state."""
        for trial in self.storage.get_trials()[len(self._configuration_keys) : trial_count]:
            self._configuration_keys.append(self._index.get_key(self.get_point(trial)))
        return set(self._configuration_keys[:trial_count])
