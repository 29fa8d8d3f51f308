"""Learning rate schedules."""

import keras
import numpy as np
import pytest

from pipeline.config.compose import ConfigRequest
from pipeline.training.schedules import compute_learning_rates


def compute_three_epochs(schedule, step_count):
    """Return the learning rates of a whole run of three epochs, at the default rate of 0.001."""
    config = ConfigRequest.from_overrides([f"train.schedule={schedule}", "train.stop_epoch=3"]).compose_config()
    return np.concatenate([compute_learning_rates(config, epoch, step_count, []) for epoch in (1, 2, 3)])


def test_cosine_schedule_matches_keras():
    expected = keras.optimizers.schedules.CosineDecay(0.001, 30)(np.arange(30))
    np.testing.assert_allclose(compute_three_epochs("cosine", 10), expected, atol=1e-9)


def test_triangle_schedule_starts_and_ends_near_zero_and_peaks_at_the_learning_rate():
    factors = compute_three_epochs("triangle", 200) / 0.001
    assert (factors[0], factors.max(), factors[-1]) == pytest.approx((0, 1, 0), abs=0.02)
