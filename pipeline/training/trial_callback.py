"""The interface through which a sweep prunes a trial, or shortens its schedule, during training."""

from typing import Protocol

from pipeline.config.schema import ScheduleTruncations
from pipeline.evaluation.curves import LearningCurves


class TrialCallback(Protocol):
    """Called after every epoch. A trial that is retrained after an interruption gets the same decisions as before."""

    def get_schedule_truncations(self, epoch: int) -> ScheduleTruncations:
        """Return the trial's `train.shortened`, as decided once `epoch` epochs have been trained."""

    def should_prune(self, curves: LearningCurves) -> bool:
        """Return whether to stop the trial at the last epoch in `curves`."""
