"""Detection of extreme outliers, such as 1e30 or 9999-12-31, which would scale all other values to a constant."""

import numpy as np

# An outlier follows a gap of this many times the range of the values before it. A heavy tail has no such gap.
OUTLIER_GAP_FACTOR = 30


def compute_inlier_range(values: np.ndarray, gap_factor: float = OUTLIER_GAP_FACTOR) -> tuple[float, float]:
    """Return the minimum and maximum of `values`, which contain no NaN, excluding outliers.

    An outlier is separated from the other values by a gap of over `gap_factor` times their range.
    """
    low, high = float(values.min()), float(values.max())
    sample = np.unique(values[:: max(1, len(values) // 1000)])
    middle_half = sample[len(sample) // 4 : 3 * len(sample) // 4]
    if len(middle_half) > 10 and high - low < gap_factor * np.ptp(middle_half):  # the common case needs no full sort
        return low, high
    unique_values = np.unique(values)
    return -_find_max_inlier(-unique_values[::-1], gap_factor), _find_max_inlier(unique_values, gap_factor)


def _find_max_inlier(unique_values: np.ndarray, gap_factor: float) -> float:
    """Return the last of the sorted `unique_values` before an outlier gap in their upper tail, or else the maximum."""
    count = len(unique_values)
    if count < 3:
        return float(unique_values[-1])
    # Only a few distinct values can be outliers, each in any number of rows. More of them form a second mode.
    max_outlier_count = max(1, min(3, count // 10), count // 100)
    tail = unique_values[-max_outlier_count - 1 :]
    range_start = unique_values[min(count // 4, count - max_outlier_count - 2)]
    precedes_gap = np.diff(tail) > gap_factor * (tail[:-1] - range_start)
    return float(tail[precedes_gap.argmax()] if precedes_gap.any() else tail[-1])
