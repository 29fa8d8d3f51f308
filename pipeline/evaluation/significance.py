"""Confidence intervals and paired significance tests, all at the 95% level."""

import math
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

from pipeline.evaluation.metrics import compute_balancing_weights, get_metric, get_metric_sign

if TYPE_CHECKING:
    from pipeline.serving.target import Target

_Z_SCORE = NormalDist().inv_cdf(0.975)


def compute_confidence_interval(
    metric_name: str, row_scores: np.ndarray, y: np.ndarray, target: Target, groups: np.ndarray | None = None
) -> tuple[float, float]:
    """Return the 95% confidence interval, over the sampling of rows, of the score that `row_scores` aggregate to.

    `y` holds the rows' encoded targets. Rows with the same id in `groups` count as correlated, which widens it.
    """
    metric, mean = get_metric(metric_name), float(row_scores.mean(dtype=np.float64))
    effective_size = float(len(row_scores))
    if metric_name == "balanced_accuracy":  # the row count at which a plain accuracy would have the same variance
        effective_size /= float((compute_balancing_weights(y, target).mean(1) ** 2).mean())
    if groups is not None:
        group_indices = np.unique(groups, return_inverse=True)[1]
        effective_size /= _compute_design_effect(row_scores.astype(np.float64) - mean, group_indices)
    if metric.is_proportion:
        return _compute_wilson_interval(mean, effective_size)
    margin = _Z_SCORE * float(row_scores.std(dtype=np.float64)) / math.sqrt(max(effective_size - 1, 1))
    low, high = max(mean - margin, metric.value_range[0]), min(mean + margin, metric.value_range[1])
    return metric.transform_mean(low), metric.transform_mean(high)


def _compute_wilson_interval(proportion: float, sample_size: float) -> tuple[float, float]:
    """Return the Wilson score interval, which stays valid near 100%. SciPy's needs an integer `sample_size`."""
    center, scale = proportion + _Z_SCORE**2 / sample_size / 2, 1 + _Z_SCORE**2 / sample_size
    variance = max(proportion * (1 - proportion), 0) / sample_size
    margin = _Z_SCORE * math.sqrt(variance + (_Z_SCORE / sample_size / 2) ** 2)
    return (center - margin) / scale, min((center + margin) / scale, 1)


def _compute_design_effect(deviations: np.ndarray, group_indices: np.ndarray) -> float:
    """Return the factor, at least 1, by which correlation within groups inflates the variance of the mean.

    `deviations` holds each row's score minus that mean.
    """
    if not deviations.any():  # the correlation cannot be estimated, so assume that it is 1
        deviations = np.ones(len(group_indices))
    return max(1.0, float((np.bincount(group_indices, deviations) ** 2).sum() / (deviations**2).sum()))


def is_significant_improvement(row_differences: np.ndarray) -> bool:
    """Return whether the mean of the paired `row_differences` is significantly above 0, by a z-test."""
    return bool(row_differences.mean() > _Z_SCORE * row_differences.std() / math.sqrt(len(row_differences)))


def compute_error_margin(scores: list[float]) -> float:
    """Return half the width of the 95% confidence interval of the mean of `scores`, by Student's t."""
    from scipy import stats

    return float(stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores))


def is_significantly_better(scores: list[float], other_scores: list[float], metric: str) -> bool:
    """Return whether `scores` are significantly better values of `metric` than `other_scores`, by a paired t-test.

    NaN marks a diverged run. Any NaN in `scores` gives False; otherwise any NaN in `other_scores` gives True.
    """
    from scipy import stats

    if np.isnan(scores).any() or np.isnan(other_scores).any():
        return not np.isnan(scores).any()
    alternative = "greater" if get_metric_sign(metric) > 0 else "less"
    return bool(stats.ttest_rel(scores, other_scores, alternative=alternative).pvalue < 0.025)
