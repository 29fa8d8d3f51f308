"""Checks of array inputs against the training data: outlier clipping, and detection of pixels on another scale."""

import numpy as np
from pydantic import BaseModel

from .outliers import OUTLIER_GAP_FACTOR
from .scaling import Scaling
from .stored_keys import STORED_MODEL_CONFIG

_MIN_LEVELS = 8  # a training maximum below this is too close to 1 to distinguish a rescaled image from a dark one
_MAX_OUTLIERS = 2  # this many extreme values in one row are never evidence of another scale
_MAX_STANDARDIZED = 6  # the largest expected magnitude of a standardized pixel


class FeatureBounds(BaseModel, frozen=True):
    """The range of the training inliers. Each list has one entry, or one per index of the last axis."""

    low: list[float]
    high: list[float]
    has_outliers: list[bool]

    def find_outliers(self, x: np.ndarray) -> np.ndarray:
        """Return a mask of the extreme outliers in `x`. An infinity is invalid input, not an outlier.

        The rule is that of a table column. In a constant feature, whose weights are untrained, any other value is one.
        """
        low, high, spans = np.array(self.low), np.array(self.high), np.where(self.has_outliers, 1, OUTLIER_GAP_FACTOR)
        scaling = Scaling(np.nan, low, high, high - low, spans, 0, 1, False)
        # Checking the extremes first is several times faster than building the mask.
        if len(x) and scaling.compute_outlier_signs(np.stack([x.min(0), x.max(0)]), spans).any():
            return (scaling.compute_outlier_signs(x, spans) != 0) & np.isfinite(x)
        return np.zeros(x.shape, bool)

    def clip_outliers(self, x: np.ndarray) -> np.ndarray:
        """Return `x` with each extreme outlier replaced by the nearest bound."""
        mask = self.find_outliers(x)
        return np.where(mask, np.clip(x, self.low, self.high), x) if mask.any() else x


class PixelRange(BaseModel, frozen=True):
    """The minimum and maximum of the training pixels."""

    model_config = STORED_MODEL_CONFIG

    low: float
    high: float
    # The pixels are integers or span the range of a byte, so no valid image consists of fractions in [0, 1].
    has_integer_levels: bool = True

    def find_mismatches(self, x: np.ndarray) -> np.ndarray:
        """Return a mask of the images in `x` that are on another scale. Each image is checked independently."""
        rows, peak = x.reshape(len(x), -1), max(-self.low, self.high)
        minima, maxima = rows.min(1).astype(np.float64), rows.max(1).astype(np.float64)
        mismatches = np.zeros(len(rows), bool)
        # A few large values are outliers. In an image on a larger scale, most non-zero pixels are large.
        limit = 1.5 if peak <= 1 else 4 * peak if peak < 32 else max(4 * peak, 255)
        for index in np.flatnonzero((maxima > limit) & np.isfinite(maxima)):
            large_count = np.count_nonzero(rows[index] > limit)
            mismatches[index] = large_count > max(_MAX_OUTLIERS, np.count_nonzero(rows[index]) / 2)
        # A dark or blank image has integers. One that was scaled to [0, 1] or standardized has fractions.
        if rows.dtype.kind == "f" and self.low >= 0 and self.high >= _MIN_LEVELS and self.has_integer_levels:
            is_standardized = (minima < 0) & (np.maximum(-minima, maxima) <= _MAX_STANDARDIZED)
            candidates = np.flatnonzero(((minima >= 0) & (maxima <= 1.001)) | is_standardized)
            mismatches[candidates] = (rows[candidates] % 1 != 0).any(1)
        if self.low >= 0 and peak <= 1:  # an image that was centered or standardized has many negative values
            mismatches |= np.count_nonzero(rows < -0.1 * peak, axis=1) > max(_MAX_OUTLIERS, rows.shape[1] / 10)
        return mismatches

    def describe_mismatch(self, row: np.ndarray) -> str:
        """Return the error message for the image `row`, without its subject: "has values from ..."."""
        return (
            f"has values from {float(row.min()):.4g} to {float(row.max()):.4g}, and the training pixels range from "
            f"{self.low:.4g} to {self.high:.4g}. Rescale it to that range."
        )
