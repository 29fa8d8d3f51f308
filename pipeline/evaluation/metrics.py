"""The metrics. To add one, write its function, and list it in `METRICS` and `config.schema.BUILTIN_METRIC_NAMES`.

A metric's function returns one row score per row, whose mean, after `transform_mean`, is the score.
Confidence intervals and paired tests are
computed from the row scores. For a metric that is not a mean over rows, such as ROC AUC, a row score is the metric's
value plus that row's influence on it.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pipeline.config.custom_code import import_target
from pipeline.errors import InputError
from pipeline.evaluation.curves import SPLIT_NAMES
from pipeline.evaluation.metric_keys import select_split_scores

if TYPE_CHECKING:
    from pipeline.serving.target import Target

_CHUNK_SIZE = 4_000_000  # output values; bounds the temporary memory of predicting labels
_JACKKNIFE_BLOCK_COUNT, _MIN_JACKKNIFE_ROW_COUNT = 10, 100


@dataclass(frozen=True)
class MetricInputs:
    """The targets and model outputs of the rows to score."""

    y: np.ndarray  # the encoded target: class indices, or a column per target
    outputs: np.ndarray  # (rows, outputs)
    target: Target
    weights: np.ndarray | None = None  # sample weights, with a mean of 1

    def apply_weights(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, one per row, multiplied by the sample weights if there are any."""
        return values if self.weights is None else values * self.weights

    @functools.cached_property
    def predicted_labels(self) -> np.ndarray:
        """Each row's predicted class index or, for multi-label, a boolean per label."""
        chunks = np.array_split(self.outputs, 1 + self.outputs.size // _CHUNK_SIZE)
        return np.concatenate([self.target.predict_labels(chunk) for chunk in chunks])

    @property
    def probabilities(self) -> np.ndarray:
        """The outputs as `predict` returns them, corrected for class weights."""
        return self.target.to_probabilities(self.outputs) if self.target.metrics_use_correction else self.outputs

    def find_positives(self, column: int) -> np.ndarray:
        """Return whether each row has the class or label at index `column`."""
        return self.y == column if self.target.classes else self.y[:, column] > 0.5

    def get_binary_inputs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return, by row: whether it is of the positive class, the output for that class, and its sample weight."""
        column = get_positive_class(self.target)
        return self.find_positives(column), self.outputs[:, column], self.apply_weights(np.ones(len(self.y)))


def get_positive_class(target: Target) -> int:
    """Return the index of a binary `target`'s positive class: the minority class if imbalanced, else 1."""
    return int(np.argmin(target.class_counts)) if target.is_imbalanced else 1


def _find_correct_predictions(inputs: MetricInputs) -> np.ndarray:
    """Return whether each prediction is correct, with shape (rows, labels) for multi-label and else (rows, 1)."""
    if inputs.target.task == "multilabel":
        return inputs.predicted_labels == (inputs.y > 0.5)
    return (inputs.predicted_labels == inputs.y)[:, None]


def _score_accuracy(inputs: MetricInputs) -> np.ndarray:
    return inputs.apply_weights(_find_correct_predictions(inputs).mean(1))


def compute_balancing_weights(y: np.ndarray, target: Target, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the factors that give each class in `y`, or each label's ones and zeros, the same total of `weights`.

    The shape is (rows, labels) for multi-label, and else (rows, 1).
    """
    if target.task == "multilabel":
        positive_fractions = np.average(y > 0.5, 0, weights)
        fractions = np.where(y > 0.5, positive_fractions, 1 - positive_fractions)
        return np.where(fractions < 1, 0.5 / fractions.clip(min=1e-30), 1)
    counts = np.bincount(y, weights)
    return (len(y) / np.count_nonzero(counts) / counts[y].clip(min=1e-30))[:, None]


def _score_balanced_accuracy(inputs: MetricInputs) -> np.ndarray:
    balancing_weights = compute_balancing_weights(inputs.y, inputs.target, inputs.weights)
    return inputs.apply_weights((_find_correct_predictions(inputs) * balancing_weights).mean(1))


def _compute_fraction_below(scores: np.ndarray, weights: np.ndarray, tie_weight: float) -> np.ndarray:
    """Return, by row, the fraction of `weights` on lower `scores`, plus `tie_weight` times that on equal ones."""
    ranks = np.unique(scores, return_inverse=True)[1]
    fractions = np.bincount(ranks, weights) / max(weights.sum(), 1e-30)
    return (np.cumsum(fractions) - (1 - tie_weight) * fractions)[ranks]


def _score_roc_auc(inputs: MetricInputs) -> np.ndarray:
    """Return the ROC AUC plus each row's influence (DeLong), macro-averaged one-vs-rest over the classes."""
    weights, is_binary = inputs.apply_weights(np.ones(len(inputs.y))), len(inputs.target.classes) == 2
    probabilities, total, class_count = inputs.probabilities, np.zeros(len(weights)), 0
    for column in range(is_binary, len(inputs.target.output_names)):
        is_positive, scores = inputs.find_positives(column), probabilities[:, column]
        if 0 < (prevalence := np.average(is_positive, weights=weights)) < 1:
            negatives_below = _compute_fraction_below(scores, weights * ~is_positive, 0.5)
            positives_above = 1 - _compute_fraction_below(scores, weights * is_positive, 0.5)
            area = np.average(negatives_below, weights=weights * is_positive)
            total += area + weights * np.where(
                is_positive, (negatives_below - area) / prevalence, (positives_above - area) / (1 - prevalence)
            )
            class_count += 1
    return total / class_count if class_count else np.full(len(weights), 0.5)


def _score_average_precision(inputs: MetricInputs) -> np.ndarray:
    is_positive, scores, weights = inputs.get_binary_inputs()
    prevalence = max(np.average(is_positive, weights=weights), 1e-30)
    # Each row's score serves as a threshold.
    recall = 1 - _compute_fraction_below(scores, weights * is_positive, 0)
    predicted_fraction = 1 - _compute_fraction_below(scores, weights, 0)
    precision = recall * prevalence / predicted_fraction.clip(min=1e-30)
    average_precision = (precision * is_positive * weights).mean() / prevalence
    return average_precision + weights * is_positive * (precision - average_precision) / prevalence


def _score_f1(inputs: MetricInputs) -> np.ndarray:
    """Return F1, a ratio of two means, plus each row's influence by the delta method."""
    is_positive, _, weights = inputs.get_binary_inputs()
    is_predicted = inputs.predicted_labels == get_positive_class(inputs.target)
    numerators = 2 * weights * (is_positive & is_predicted)
    denominators = weights * is_positive + weights * is_predicted
    mean_denominator = max(denominators.mean(), 1e-30)
    f1 = numerators.mean() / mean_denominator
    return f1 + (numerators - f1 * denominators) / mean_denominator


def _score_squared_error(inputs: MetricInputs) -> np.ndarray:
    return inputs.apply_weights(((inputs.outputs.astype(np.float64) - inputs.y) ** 2).mean(1))


def _score_absolute_error(inputs: MetricInputs) -> np.ndarray:
    return inputs.apply_weights(np.abs(inputs.outputs.astype(np.float64) - inputs.y).mean(1))


def _score_r2(inputs: MetricInputs) -> np.ndarray:
    y = inputs.y.astype(np.float64)
    variances = inputs.y.var(0, dtype=np.float64)
    if inputs.weights is not None:
        variances = np.average((y - np.average(y, 0, inputs.weights)) ** 2, 0, inputs.weights)
    squared_errors = (inputs.outputs.astype(np.float64) - y) ** 2
    return inputs.apply_weights((1 - squared_errors / np.where(variances > 0, variances, 1)).mean(1))


def _score_custom_metric(name: str, inputs: MetricInputs) -> np.ndarray:
    """Return row scores for the user's function `name`, whose variance is estimated by a block jackknife.

    Raise InputError if the function returns NaN or infinity for finite predictions.
    """
    target = inputs.target
    if target.task == "regression":
        y_true, y_pred = target.to_original_units(inputs.y), target.to_original_units(inputs.outputs)
    else:
        y_true, y_pred = inputs.y.astype(np.int64) if target.classes else inputs.y, inputs.probabilities
        y_pred = y_pred[:, 1] if len(target.classes) == 2 else y_pred
    y_true, y_pred = (array[:, 0] if array.shape[1:] == (1,) else array for array in (y_true, y_pred))
    function, row_count = import_target(name), len(y_true)
    score = float(function(y_true, y_pred))
    if not math.isfinite(score) and np.isfinite(y_pred).all():  # otherwise the run would be recorded as diverged
        raise InputError(f"The metric {name} returned {score}. It must return a finite number for any predictions.")
    if row_count < _MIN_JACKKNIFE_ROW_COUNT:
        return np.full(row_count, score)
    block_count = _JACKKNIFE_BLOCK_COUNT
    block_ids = np.arange(row_count) % block_count
    masks = [block_ids != block_id for block_id in range(block_count)]
    jackknife_scores = np.array([float(function(y_true[mask], y_pred[mask])) for mask in masks])
    influences = -(block_count - 1) * math.sqrt(row_count / block_count) * jackknife_scores[block_ids]
    return score + influences - influences.mean()


@dataclass(frozen=True)
class Metric:
    """How a metric is computed, compared and displayed."""

    name: str
    label: str  # for plots and messages
    score_rows: Callable[[MetricInputs], np.ndarray] | None  # None for the loss, which the network computes
    sign: int  # +1 if higher is better, -1 if lower is better
    is_applicable: Callable[[Target], bool]
    is_opt_in: bool = False  # recorded only when it is the objective
    is_proportion: bool = False  # displayed as a percentage, with a Wilson score interval
    value_range: tuple[float, float] = (0, math.inf)
    transform_mean: Callable[[float], float] = float  # maps the mean row score to the score

    def aggregate_scores(self, row_scores: np.ndarray) -> float:
        """Return the metric's value for the `row_scores` that `score_rows` computed."""
        return self.transform_mean(float(row_scores.mean(dtype=np.float64)))

    def format_score(self, value: float) -> str:
        if self.is_proportion:
            return f"{value:.2%}"
        return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"


def _is_regression(target: Target) -> bool:
    return target.task == "regression"


def _has_labels(target: Target) -> bool:
    return target.task != "regression"


def _is_binary(target: Target) -> bool:
    return len(target.classes) == 2


def _is_imbalanced(target: Target) -> bool:
    return target.is_imbalanced


# The order matters: a target's primary metric is the first applicable one after the loss.
METRICS = {
    metric.name: metric
    for metric in (
        Metric("loss", "loss", None, -1, lambda _: True),
        Metric(
            "balanced_accuracy", "balanced accuracy", _score_balanced_accuracy, +1, _is_imbalanced, is_proportion=True
        ),
        Metric("accuracy", "accuracy", _score_accuracy, +1, _has_labels, is_proportion=True),
        Metric("roc_auc", "ROC AUC", _score_roc_auc, +1, _has_labels, is_opt_in=True, value_range=(0, 1)),
        Metric(
            "average_precision",
            "average precision",
            _score_average_precision,
            +1,
            _is_binary,
            is_opt_in=True,
            value_range=(0, 1),
        ),
        Metric("f1", "F1", _score_f1, +1, _is_binary, is_opt_in=True, value_range=(0, 1)),
        Metric("rmse", "RMSE", _score_squared_error, -1, _is_regression, transform_mean=math.sqrt),
        Metric("mae", "MAE", _score_absolute_error, -1, _is_regression),
        Metric("r2", "R²", _score_r2, +1, _is_regression, value_range=(-math.inf, 1)),
    )
}


def list_default_metrics(target: Target) -> list[str]:
    """Return the names of the metrics recorded for `target` besides the loss, the primary metric first."""
    return [
        name
        for name, metric in METRICS.items()
        if metric.score_rows and not metric.is_opt_in and metric.is_applicable(target)
    ]


def get_primary_metric(target: Target) -> str:
    """Return the name of the metric that summaries show for `target`: accuracy, balanced_accuracy or rmse."""
    return list_default_metrics(target)[0]


def get_metric(name: str) -> Metric:
    """Return the built-in metric `name`, or else a custom metric that maximizes the user's MODULE.FUNCTION."""
    if name in METRICS:
        return METRICS[name]
    score_rows = functools.partial(_score_custom_metric, name)
    return Metric(name, name, score_rows, +1, lambda _: True, is_opt_in=True, value_range=(-math.inf, math.inf))


def uses_probabilities(name: str | None) -> bool:
    """Return whether the metric `name` depends on the correction of the probabilities for class weights."""
    return name is not None and (name == "roc_auc" or name not in METRICS)


def compute_row_scores(inputs: MetricInputs, names: list[str]) -> dict[str, np.ndarray]:
    """Return the row scores of each metric in `names`, except the loss, by name."""
    return {name: score_rows(inputs) for name in names if (score_rows := get_metric(name).score_rows)}


def tune_decision_rule(inputs: MetricInputs, objective: str | None) -> Target:
    """Return `inputs.target` with the decision rule for the metric `objective`.

    For accuracy, the most probable class is predicted. For f1, the decision threshold that maximizes it on `inputs`
    is set. Any other objective leaves the target unchanged.
    """
    if objective == "accuracy":
        return inputs.target.model_copy(update={"uses_balanced_decision": False})
    if objective != "f1":
        return inputs.target
    is_positive, scores, weights = inputs.get_binary_inputs()
    negated_scores, ranks = np.unique(-scores, return_inverse=True)
    true_positives = np.cumsum(np.bincount(ranks, weights * is_positive))
    predicted_positives = np.cumsum(np.bincount(ranks, weights))
    best_index = int(np.argmax(true_positives / (predicted_positives + true_positives[-1] + 1e-30)))
    threshold = -1.0  # every row is predicted positive
    if best_index + 1 < len(negated_scores):
        threshold = -float(negated_scores[best_index : best_index + 2].mean(dtype=np.float64))
    return inputs.target.model_copy(
        update={"threshold": threshold if get_positive_class(inputs.target) else 1 - threshold}
    )


def get_metric_sign(name: str) -> int:
    """Return +1 if a higher value of the metric `name` is better, and -1 if a lower one is."""
    return get_metric(name).sign


def format_score(name: str, value: float) -> str:
    """Return `value` as the metric `name` is displayed, such as 97.21% or 0.1834."""
    return get_metric(name).format_score(value)


def format_split_scores(metrics: dict[str, float]) -> dict[str, dict[str, str]]:
    """Return the scores among a run's final `metrics` as text, by the split's display name and then by metric."""
    return {
        split_name: {name: format_score(name, score) for name, score in scores.items()}
        for split, split_name in SPLIT_NAMES.items()
        if (scores := select_split_scores(metrics, split))
    }
