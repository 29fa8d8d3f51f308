"""The ROC curve, calibration curve and operating points from which a user chooses a decision threshold."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from pipeline.evaluation.thresholds import ThresholdAnalysis


def test_analysis_of_calibrated_probabilities_matches_direct_computation():
    generator = np.random.default_rng(0)
    labels = generator.random(20_000) < (probabilities := generator.random(20_000).round(2))
    analysis = ThresholdAnalysis.from_probabilities(labels[:, None], probabilities[:, None], ["yes"])
    area = np.trapezoid(*np.transpose(analysis.roc["yes"])[::-1])
    assert area == pytest.approx(roc_auc_score(labels, probabilities), abs=2e-3)
    np.testing.assert_allclose(*np.transpose(analysis.calibration), atol=0.03)
    point = next(point for point in analysis.operating_points if point.threshold == 0.5)
    is_positive = probabilities >= 0.5
    assert (point.predicted_positives, point.true_positives) == (is_positive.sum(), labels[is_positive].sum())
