"""ROC, precision-recall and calibration curves, and the effect of each decision threshold."""

import numpy as np
from pydantic import BaseModel

from pipeline.serving.stored_keys import STORED_MODEL_CONFIG

CurvePoints = list[tuple[float, float]]
_MAX_CURVE_POINT_COUNT, _MAX_CLASS_COUNT = 60, 10
_BIN_COUNT = 10
_MIN_BIN_SIZE = 5  # a frequency among fewer rows is mostly noise
_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


class OperatingPoint(BaseModel):
    """The result of predicting positive wherever the probability is at least `threshold`."""

    model_config = STORED_MODEL_CONFIG

    threshold: float
    predicted_positives: int
    true_positives: int
    recall: float


class ThresholdAnalysis(BaseModel):
    """One-vs-rest curves by class name. The calibration curve and the operating points pool all classes."""

    model_config = STORED_MODEL_CONFIG

    roc: dict[str, CurvePoints]  # (false positive rate, recall)
    precision_recall: dict[str, CurvePoints]  # (recall, precision)
    calibration: CurvePoints  # by bin: (mean predicted probability, observed frequency)
    operating_points: list[OperatingPoint]

    @staticmethod
    def from_probabilities(y_true: np.ndarray, probabilities: np.ndarray, class_names: list[str]) -> ThresholdAnalysis:
        """Analyze `probabilities` against the boolean `y_true`. Both have a column for each of `class_names`.

        Only the ten most frequent classes get ROC and precision-recall curves.
        """
        roc, precision_recall = {}, {}
        for column in sorted(np.argsort(-y_true.sum(0), kind="stable")[:_MAX_CLASS_COUNT]):
            if 0 < (is_positive := y_true[:, column]).sum() < len(is_positive):
                name = class_names[column]
                roc[name], precision_recall[name] = _compute_curves(is_positive, probabilities[:, column])
        is_positive, scores = y_true.ravel(), probabilities.ravel()
        return ThresholdAnalysis(
            roc=roc,
            precision_recall=precision_recall,
            calibration=_compute_calibration_curve(is_positive, scores),
            operating_points=[_compute_operating_point(is_positive, scores, threshold) for threshold in _THRESHOLDS],
        )


def _compute_operating_point(is_positive: np.ndarray, probabilities: np.ndarray, threshold: float) -> OperatingPoint:
    selected_labels = is_positive[probabilities >= threshold]
    true_positives = int(selected_labels.sum())
    return OperatingPoint(
        threshold=threshold,
        predicted_positives=len(selected_labels),
        true_positives=true_positives,
        recall=true_positives / max(is_positive.sum(), 1),
    )


def _compute_calibration_curve(is_positive: np.ndarray, probabilities: np.ndarray) -> CurvePoints:
    """Return the mean of `probabilities` and of `is_positive` in each equal-width bin that has enough rows."""
    bin_indices = np.minimum((probabilities * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
    sizes, probability_sums, positive_counts = (
        np.bincount(bin_indices, weights, _BIN_COUNT) for weights in (None, probabilities, is_positive)
    )
    mask = sizes >= _MIN_BIN_SIZE
    return _to_points(probability_sums[mask] / sizes[mask], positive_counts[mask] / sizes[mask])


def _compute_curves(is_positive: np.ndarray, scores: np.ndarray) -> tuple[CurvePoints, CurvePoints]:
    """Return the ROC curve and the precision-recall curve of `scores`, subsampled."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    true_positives, false_positives = (np.cumsum(np.bincount(ranks, mask)) for mask in (is_positive, ~is_positive))
    recall, false_positive_rate = true_positives / true_positives[-1], false_positives / false_positives[-1]
    precision = true_positives / (true_positives + false_positives)
    # Space the points evenly along the ROC curve, so that its steep start is resolved too.
    distances = np.linspace(0, 2, _MAX_CURVE_POINT_COUNT)
    indices = np.unique(np.searchsorted(recall + false_positive_rate, distances).clip(max=len(recall) - 1))
    roc = _to_points(false_positive_rate[indices], recall[indices])
    return [(0, 0), *roc], _to_points(recall[indices], precision[indices])


def _to_points(x: np.ndarray, y: np.ndarray) -> CurvePoints:
    return list(zip(x.round(4).tolist(), y.round(4).tolist(), strict=True))
