"""Confidence intervals and paired tests, against SciPy."""

import math

import numpy as np
import pytest
from scipy import stats

from pipeline.evaluation.significance import compute_confidence_interval, compute_error_margin, is_significantly_better

SCORES = [0.9, 0.5, 0.7, 0.6]


@pytest.mark.parametrize("correct_count", [342, 359])
def test_accuracy_interval_is_wilson_interval(correct_count):
    expected = stats.binomtest(correct_count, 359).proportion_ci(method="wilson")
    actual = compute_confidence_interval("accuracy", np.arange(359) < correct_count, np.empty(0), None)
    assert actual == pytest.approx(tuple(expected), abs=1e-6)


def test_error_margin_is_half_of_t_interval():
    assert compute_error_margin(SCORES) == pytest.approx(np.ptp(stats.ttest_1samp(SCORES, 0).confidence_interval()) / 2)


def test_scores_are_compared_by_paired_t_test():
    noisy_scores = np.array(SCORES) + np.array([0.01, -0.01, 0.02, -0.02])
    assert is_significantly_better(SCORES, list(noisy_scores - 0.05), "accuracy")
    assert not is_significantly_better(SCORES, list(noisy_scores - 0.05), "loss")
    assert not is_significantly_better(SCORES, list(noisy_scores - 0.01), "accuracy")
    assert is_significantly_better(SCORES, [1, 1, 1, math.nan], "accuracy")
