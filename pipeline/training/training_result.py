"""The result of the training stage."""

from typing import NamedTuple

from pipeline.store.record_types import RunState
from pipeline.training.backend import TrainedModel


class TrainingResult(NamedTuple):
    """How a run's training ended, and what the evaluation stage needs from it."""

    state: RunState
    model: TrainedModel | None  # None if training diverged
    metrics: dict[str, float]  # the final metrics that training determines: the selected epoch and the logit factor
