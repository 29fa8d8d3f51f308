"""Imputation, outlier clipping and scaling of numbers, for one column of many rows or one row of many columns."""

from typing import Any, NamedTuple

import numpy as np


class Scaling(NamedTuple):
    """Fitted scaling parameters. Each field is a scalar for one column, or an array with one entry per column."""

    fill_value: Any
    low: Any  # the smallest inlier
    high: Any  # the largest inlier
    span: Any  # high - low, or a positive substitute if that is 0
    outlier_threshold_spans: Any  # an outlier is over this many spans outside [low, high]
    offset: Any
    divisor: Any
    soft_clipped: Any

    def compute_outlier_signs(self, values: np.ndarray, threshold_spans: Any) -> np.ndarray:
        """Return 1 where `values` are over `threshold_spans` spans above `high`, -1 as far below `low`, else 0."""
        margin = threshold_spans * self.span
        return (values > self.high + margin).astype(np.int8) - (values < self.low - margin)

    def scale_values(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `values` after imputation and outlier clipping, their outlier signs, and the scaled network inputs."""
        numbers = np.where(np.isnan(values), self.fill_value, values)
        # Clip outliers to the inlier range, so that one cell cannot dominate a score.
        if (outlier_signs := self.compute_outlier_signs(numbers, self.outlier_threshold_spans)).any():
            numbers = np.where(outlier_signs, numbers.clip(self.low, self.high), numbers)
        scaled = (numbers - self.offset) / self.divisor
        if np.any(self.soft_clipped):
            scaled = np.where(self.soft_clipped, scaled / np.hypot(1, scaled / 3), scaled)
        return numbers, outlier_signs, scaled
