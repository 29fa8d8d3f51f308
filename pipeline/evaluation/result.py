"""The stored result of evaluating a run."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict

from pipeline.evaluation.thresholds import ThresholdAnalysis
from pipeline.serving.stored_keys import STORED_MODEL_CONFIG

EVALUATION_FILENAME = "evaluation.json"
OUTPUTS_FILENAME = "outputs.npz"  # the predictions by split, for ensemble selection
SAMPLES_FILENAME = "samples.npz"  # the arrays that the plots need, and the validation row scores


class LayerStats(BaseModel):
    """One layer's gradient norm, and the fractions of its units that are dead or saturated."""

    model_config = STORED_MODEL_CONFIG | ConfigDict(ser_json_inf_nan="constants")

    name: str
    gradient_norm: float
    dead_fraction: float | None = None  # None where it does not apply to the layer's activation
    saturated_fraction: float | None = None


class ClassStats(BaseModel):
    """The error counts, precision and recall of one class."""

    model_config = STORED_MODEL_CONFIG

    name: str
    row_count: int
    false_negatives: int
    false_positives: int
    precision: float | None  # None if the class is never predicted
    recall: float | None  # None if the class has no rows


class ConfusionMatrix(BaseModel):
    """A confusion matrix, stored sparsely since there may be thousands of classes."""

    classes: list[ClassStats]
    cells: list[tuple[int, int, int]]  # true class index, predicted class index, row count

    @staticmethod
    def from_predictions(y_true: np.ndarray, y_pred: np.ndarray, class_names: list[str]) -> ConfusionMatrix:
        """Count the rows by true and predicted class. `y_true` and `y_pred` hold indices into `class_names`."""
        class_count = len(class_names)
        row_counts, predicted_counts, true_positives = (
            np.bincount(indices, minlength=class_count).tolist()
            for indices in (y_true, y_pred, y_true[y_true == y_pred])
        )
        classes = [
            ClassStats(
                name=name,
                row_count=row_count,
                false_negatives=row_count - correct_count,
                false_positives=predicted_count - correct_count,
                precision=correct_count / predicted_count if predicted_count else None,
                recall=correct_count / row_count if row_count else None,
            )
            for name, row_count, predicted_count, correct_count in zip(
                class_names, row_counts, predicted_counts, true_positives, strict=False
            )
        ]
        flat_indices, counts = np.unique(y_true * class_count + y_pred, return_counts=True)
        cells = [
            (*divmod(flat_index, class_count), count)
            for flat_index, count in zip(flat_indices.tolist(), counts.tolist(), strict=True)
        ]
        return ConfusionMatrix(classes=classes, cells=cells)


class Evaluation(BaseModel):
    """The contents of a run's evaluation.json."""

    model_config = STORED_MODEL_CONFIG | ConfigDict(ser_json_inf_nan="constants")

    split: str  # the one that the intervals, the baseline scores, the confusion matrix and the plots describe
    scores: dict[str, dict[str, float]]  # by split, then by metric
    confidence_intervals: dict[str, tuple[float, float]]  # 95%, by metric
    trivial_baseline_scores: dict[str, float]  # of always predicting the majority class or the training mean
    confusion: ConfusionMatrix | None
    layers: list[LayerStats]
    leakage_warnings: list[str] = []  # about columns that predict the target almost perfectly
    permutation_importances: dict[str, float] = {}  # by table column: the validation loss's increase if it is shuffled
    decision_threshold: float | None = None  # see Target.threshold
    threshold_analysis: ThresholdAnalysis | None = None  # on the validation rows

    @staticmethod
    def from_directory(run_directory: Path) -> Evaluation:
        return Evaluation.model_validate_json((run_directory / EVALUATION_FILENAME).read_bytes())
