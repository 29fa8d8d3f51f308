"""Coverage of conformal prediction intervals."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import InputError
from pipeline.serving.prediction_intervals import compute_prediction_interval, compute_sorted_residuals
from pipeline.serving.target import Target


@given(st.integers(20, 5000), st.floats(0.5, 0.95))
def test_interval_covers_requested_fraction_of_its_residuals(row_count, level):
    target, y = Target(task="regression", columns=["y"]), np.random.default_rng(0).standard_t(2, (row_count, 1))
    residuals = compute_sorted_residuals(target, y, 0 * y)
    lower, upper = compute_prediction_interval(target, np.zeros((1, 1)), residuals, level)
    assert level <= ((lower <= y) & (y <= upper)).mean() <= level + 2 / min(row_count, 2000) + 1 / row_count
    with pytest.raises(InputError, match="at most"):
        compute_prediction_interval(target, np.zeros((1, 1)), residuals, 0.9999)
