"""Learning rate schedules: constant, cosine decay, and triangle (linear warm-up, then linear decay)."""

import numpy as np

from pipeline.config.schema import RunConfig, ScheduleTruncations

_WARM_UP_FRACTION = 0.1  # of the triangle schedule


def compute_learning_rates(
    config: RunConfig, epoch: int, step_count: int, truncations: ScheduleTruncations
) -> np.ndarray:
    """Return the learning rate of each of the `step_count` steps of `epoch` (from 1), under `truncations`."""
    learning_rates, stop_epoch = np.full(step_count, config.optimizer.learning_rate), config.train.stop_epoch
    if config.train.schedule == "triangle":
        step_midpoints = (np.arange(step_count) + 0.5) / step_count
        progress = _compute_schedule_positions(stop_epoch, truncations, epoch, step_midpoints) / stop_epoch
        learning_rates *= np.minimum(progress / _WARM_UP_FRACTION, (1 - progress) / (1 - _WARM_UP_FRACTION))
    elif config.train.schedule == "cosine":
        positions = _compute_schedule_positions(stop_epoch, truncations, epoch, np.arange(step_count) / step_count)
        learning_rates *= (1 + np.cos(np.pi * positions / stop_epoch)) / 2
    return learning_rates.astype(np.float32)


def _compute_schedule_positions(
    stop_epoch: int, truncations: ScheduleTruncations, epoch: int, epoch_fractions: np.ndarray
) -> np.ndarray:
    """Return the position in the schedule, from 0 to `stop_epoch`, of each of the `epoch_fractions` of `epoch`.

    Each of `truncations` compresses the rest of the schedule into the epochs that remain.
    """
    segment_position, segment_epoch, speed = 0.0, 0, 1.0
    for decided_at, last_epoch in truncations:
        if decided_at < epoch:
            segment_position, segment_epoch = segment_position + speed * (decided_at - segment_epoch), decided_at
            speed = (stop_epoch - segment_position) / max(1, last_epoch - decided_at)
    return segment_position + speed * (epoch - 1 - segment_epoch + epoch_fractions)
