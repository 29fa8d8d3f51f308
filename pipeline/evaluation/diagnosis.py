"""Diagnose a run: overfitting, underfitting, dead or saturated units, vanishing gradients and misclassification.

A finding is a sentence for the user, shown in the terminal and in the report. All functions here are pure.
"""

from dataclasses import dataclass

import numpy as np

from pipeline.config.schema import RunConfig
from pipeline.errors import format_truncated_list
from pipeline.evaluation.curves import SPLIT_NAMES, LearningCurves, get_held_out_split
from pipeline.evaluation.metrics import format_score, get_metric, get_metric_sign
from pipeline.evaluation.result import ConfusionMatrix, Evaluation, LayerStats

_MIN_LOSS_INCREASE = 0.05  # relative to the lowest held-out loss; a smaller increase is not overfitting
_MIN_LOSS_DECREASE = 0.02  # relative, over the last quarter of the epochs; a smaller decrease is a plateau
_MIN_INACTIVE_FRACTION = 0.5  # of a layer's units. A third of a well-trained ReLU layer may be dead.
_VANISHING_GRADIENT_RATIO = 1e-3  # the first layer's gradient norm divided by the last layer's


@dataclass(frozen=True)
class FitDiagnosis:
    """The trends in a run's training and held-out loss curves."""

    held_out_split: str
    overfit_epoch: int | None  # after it, the held-out loss rises while the training loss falls; None if never
    is_improving: bool  # the held-out loss was still falling at the last epoch
    generalization_gap: float  # the held-out loss minus the training loss, at the last epoch
    is_gap_widening: bool


def diagnose_fit(curves: LearningCurves) -> FitDiagnosis:
    """Detect overfitting and underfitting in `curves`. Overfitting needs at least four epochs of finite losses."""
    split = get_held_out_split(curves)
    losses, training_losses = np.array(curves[f"{split}/loss"][1:]), np.array(curves["train/loss"][1:])
    gaps = losses - training_losses
    if len(losses) < 4 or not np.isfinite(gaps).all():
        is_improving = len(losses) > 1 and bool(losses[-1] < losses[-2] * (1 - _MIN_LOSS_DECREASE))
        return FitDiagnosis(split, None, is_improving, float(gaps[-1]), False)

    # One noisy epoch is not a trend, so compare running medians of three epochs, and the whole last quarter.
    smoothed = np.median(np.lib.stride_tricks.sliding_window_view(np.pad(losses, 1, "edge"), 3), axis=1)
    min_index, tail_length = int(smoothed.argmin()), max(2, len(losses) // 4)
    tail = slice(-tail_length, None)
    is_overfitting = (
        min_index < len(losses) - tail_length
        and losses[tail].min() > smoothed[min_index] * (1 + _MIN_LOSS_INCREASE)
        and training_losses[tail].mean() < training_losses[min_index]
    )
    min_window = slice(max(min_index - 1, 0), min_index + 2)
    is_falling = smoothed[-1] < smoothed[:-tail_length].min() * (1 - _MIN_LOSS_DECREASE)
    return FitDiagnosis(
        held_out_split=split,
        overfit_epoch=1 + min_window.start + int(losses[min_window].argmin()) if is_overfitting else None,
        is_improving=bool(not is_overfitting and is_falling),
        generalization_gap=float(gaps[-1]),
        is_gap_widening=bool(gaps[tail].mean() > max(gaps[:tail_length].mean(), 0) + 0.2 * losses[tail].mean()),
    )


def diagnose_run(config: RunConfig, curves: LearningCurves, evaluation: Evaluation, is_complete: bool) -> list[str]:
    """Return all findings for a run. Unless `is_complete`, only its layers and its confusion matrix are checked."""
    if is_complete and "test" not in evaluation.scores:
        return ["The model was trained on the test rows too, so it has no test score."]
    findings = [*evaluation.leakage_warnings, *get_baseline_findings(config, evaluation)] if is_complete else []
    if not config.ensemble:  # each member has its own findings
        findings += [*get_budget_findings(config, curves), *get_fit_findings(config, curves)] if is_complete else []
        findings += get_layer_findings(config, evaluation.layers)
    if evaluation.confusion:
        prefix = "Without sample weights: " if getattr(config.data, "weight", None) else ""
        findings += [prefix + finding for finding in get_confusion_findings(evaluation.confusion, evaluation.split)]
    return findings


def get_baseline_findings(config: RunConfig, evaluation: Evaluation) -> list[str]:
    """Return a finding unless the score in `evaluation` is significantly better than a constant prediction's."""
    baseline_scores = evaluation.trivial_baseline_scores
    # The first of the baseline's scores is the primary metric.
    candidates = (config.train.metric, config.model.loss, *baseline_scores)
    metric = next(name for name in candidates if name and name in baseline_scores)
    score, baseline_score = evaluation.scores[evaluation.split][metric], baseline_scores[metric]
    low, high = evaluation.confidence_intervals[metric]
    if get_metric_sign(metric) * (score - baseline_score) <= 0:
        comparison = "does not beat the trivial baseline"
    elif low <= baseline_score <= high:
        comparison = "does not beat the trivial baseline significantly"
    else:
        return []
    return [
        f"This network {comparison}: its {SPLIT_NAMES[evaluation.split]} {get_metric(metric).label} is "
        f"{format_score(metric, score)}, and a constant prediction scores {format_score(metric, baseline_score)}."
    ]


def get_budget_findings(config: RunConfig, curves: LearningCurves, subject: str = "Training") -> list[str]:
    """Return a finding that starts with `subject` if the time budget truncated the run's schedule."""
    last_epoch = len(curves["train/loss"]) - 1
    if not config.train.is_truncated_at(last_epoch):
        return []
    return [f"{subject} was shortened to {last_epoch} of its {config.train.stop_epoch} epochs to fit sweep.timeout."]


def get_fit_findings(config: RunConfig, curves: LearningCurves) -> list[str]:
    """Return findings on overfitting or underfitting in `curves`, with the overrides of `config` to try."""
    diagnosis, last_epoch = diagnose_fit(curves), len(curves["train/loss"]) - 1
    split, overfit_epoch = diagnosis.held_out_split, diagnosis.overfit_epoch
    loss_name, losses = f"{SPLIT_NAMES[split]} loss", curves[f"{split}/loss"]
    gap_text = f"ends {diagnosis.generalization_gap:.3g} above the training loss"
    # Following advice that is based on the test loss would tune on the test set.
    caveat = "" if split == "val" else " First set data.val_fraction=0.1, to avoid tuning on the test set."
    if overfit_epoch and config.train.keep == "best":
        return [f"Overfitting starts after epoch {overfit_epoch}, and the weights of the best epoch were restored."]
    if overfit_epoch:
        overrides = [f"train.stop_epoch={overfit_epoch}"] if split == "val" else []
        model_values = dict(config.model)
        if config.model.architecture_name == "mlp" and model_values["depth"] and model_values["dropout"] < 0.6:
            overrides.append(f"model.dropout={model_values['dropout'] + 0.2:.2g}")
        overrides.append(f"optimizer.weight_decay={max(0.05, 3 * config.optimizer.weight_decay):.2g}")
        return [
            f"Overfitting starts after epoch {overfit_epoch}: the {loss_name} rises from "
            f"{losses[overfit_epoch]:.3g} to {losses[-1]:.3g} and {gap_text}. Try {' or '.join(overrides)}.{caveat}"
        ]
    findings = []
    if diagnosis.is_improving and not config.train.is_truncated_at(last_epoch):
        findings.append(
            f"The {loss_name} was still falling at epoch {last_epoch}. Try train.stop_epoch={2 * last_epoch}.{caveat}"
        )
    if diagnosis.is_gap_widening:
        findings.append(f"The generalization gap is widening: the {loss_name} {gap_text}, but is not rising yet.")
    return findings


def get_layer_findings(config: RunConfig, layers: list[LayerStats]) -> list[str]:
    """Return findings on dead units, saturated units and vanishing gradients. `layers` runs from input to output."""
    findings = []
    for condition in ("dead", "saturated"):
        affected_layers = [
            f"{fraction:.0%} in {layer.name}"
            for layer in layers
            if (fraction := getattr(layer, f"{condition}_fraction") or 0) >= _MIN_INACTIVE_FRACTION
        ]
        if affected_layers:
            overrides = [f"optimizer.learning_rate={config.optimizer.learning_rate / 10:.2g}"]
            if condition == "saturated" and config.model.architecture_name == "mlp":
                overrides.append("model.batch_norm=true")
            findings.append(f"Many units are {condition}: {', '.join(affected_layers)}. Try {' or '.join(overrides)}.")
    if len(layers) > 2 and layers[0].gradient_norm < _VANISHING_GRADIENT_RATIO * layers[-1].gradient_norm:
        first_layer, last_layer = layers[0], layers[-1]
        findings.append(
            f"Gradients are vanishing: their norm is {first_layer.gradient_norm:.1e} in {first_layer.name} and "
            f"{last_layer.gradient_norm:.1e} in {last_layer.name}. "
            "Try fewer layers, batch normalization, or ReLU with He initialization."
        )
    return findings


def get_confusion_findings(confusion: ConfusionMatrix, split: str) -> list[str]:
    """Return one finding with the number of misclassified rows of `split`, and the most frequent errors."""
    classes = confusion.classes
    row_count = sum(stats.row_count for stats in classes)
    error_count = sum(stats.false_negatives for stats in classes)
    if not error_count:
        return [f"All {row_count:,} {SPLIT_NAMES[split]} rows are classified correctly."]
    false_negatives = {stats.name: stats.false_negatives for stats in classes}
    false_positives = {stats.name: stats.false_positives for stats in classes}
    pair_counts = {
        f"{classes[true_index].name}→{classes[predicted_index].name}": count
        for true_index, predicted_index, count in confusion.cells
        if true_index != predicted_index
    }
    return [
        f"{error_count:,} of {row_count:,} {SPLIT_NAMES[split]} rows are misclassified "
        f"(accuracy {format_score('accuracy', 1 - error_count / row_count)}). "
        f"Most misclassified class: {_format_most_frequent(false_negatives)}. "
        f"Class with the most false positives: {_format_most_frequent(false_positives)}. "
        f"Most frequent confusion, true→predicted: {_format_most_frequent(pair_counts)}."
    ]


def _format_most_frequent(row_counts: dict[str, int]) -> str:
    """Return the names with the highest of `row_counts`, and that count, as in "3, 8 (4 rows each)"."""
    max_count = max(row_counts.values())
    names = [name for name, count in row_counts.items() if count == max_count]
    unit = "row" + "s" * (max_count != 1) + " each" * (len(names) > 1)
    return f"{format_truncated_list(names, 10)} ({max_count:,} {unit})"
