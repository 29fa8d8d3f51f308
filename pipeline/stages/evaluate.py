"""Stage 4: score the selected weights on whole splits, and save the model and the data for its plots."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pipeline.config.schema import RunConfig
from pipeline.data.dataset import DataInfo, Dataset
from pipeline.evaluation.metrics import MetricInputs, get_metric, get_positive_class
from pipeline.evaluation.result import (
    EVALUATION_FILENAME,
    OUTPUTS_FILENAME,
    SAMPLES_FILENAME,
    ConfusionMatrix,
    Evaluation,
)
from pipeline.evaluation.scorer import Scorer
from pipeline.evaluation.significance import compute_confidence_interval
from pipeline.evaluation.thresholds import ThresholdAnalysis
from pipeline.serving.features import ArrayFeatures, Preprocessing, is_image
from pipeline.serving.prediction_intervals import RESIDUALS_FILENAME, compute_sorted_residuals
from pipeline.serving.predictor import KERAS_MODEL_FILENAME, PREPROCESSING_FILENAME
from pipeline.serving.target import Target
from pipeline.store.user_code import save_user_code
from pipeline.system.files import write_atomically, write_text_atomically
from pipeline.training import auto_config
from pipeline.training.backend import TrainedModel, load_backend

_MAX_OUTPUT_SIZE = 10_000_000  # values; a run with more does not save its predictions, and cannot join an ensemble
_MAX_MISCLASSIFIED_COUNT, _MAX_SCATTER_POINT_COUNT, _GRID_SIZE = 24, 2000, 120
_AUGMENTED_IMAGE_COUNT, _AUGMENTATIONS_PER_IMAGE = 12, 4


def evaluate_model(
    model: TrainedModel, config: RunConfig, dataset: Dataset, run_directory: Path, is_complete: bool
) -> Evaluation:
    """Score `model`, write the evaluation and the plots' data to `run_directory`, and return the evaluation.

    If `is_complete`, every split is scored, and the model and its predictions are saved too. Otherwise, as for a
    pruned trial, only the monitored split is scored.
    """
    info, splits = dataset.info, dict(dataset.splits)
    splits["train"] = splits["train"][: max(1, round(info.row_counts["train"] * config.train.fraction))]
    scorers = {split: Scorer(config, dataset, indices) for split, indices in splits.items() if len(indices)}
    scored_splits = list(scorers) if is_complete else [info.monitored_split]
    outputs, losses = {}, {}
    for split in scored_splits:
        outputs[split], losses[split] = model.predict_with_losses(split, splits[split])

    # The prior correction is fitted on the training rows, and the decision rule on the validation rows.
    target = info.target
    if is_complete or scorers["train"].needs_correction:
        train_outputs = (
            outputs["train"] if "train" in outputs else model.predict_with_losses("train", splits["train"])[0]
        )
        target = scorers["train"].correct_target(train_outputs)
    if (tuning_split := "val" if "val" in outputs else "train") in outputs:
        target = scorers[tuning_split].tune_decision_rule(outputs[tuning_split], target)
    info = info.model_copy(update={"target": target})
    row_scores = {split: scorers[split].compute_row_scores(outputs[split], losses[split], target) for split in outputs}

    split = scored_splits[-1]  # the test split, for a complete run that has one
    row_indices, y, group_ids = splits[split], scorers[split].y, dataset.load_group_ids()
    groups = None if group_ids is None else group_ids[row_indices]
    confusion = None
    if target.classes:
        predicted_labels = MetricInputs(y, outputs[split], target).predicted_labels
        confusion = ConfusionMatrix.from_predictions(y, predicted_labels, target.output_names)
    evaluation = Evaluation(
        split=split,
        scores={name: _aggregate_scores(scores) for name, scores in row_scores.items()},
        confidence_intervals={
            name: compute_confidence_interval(name, scores, y, target, groups)
            for name, scores in row_scores[split].items()
        },
        trivial_baseline_scores=_score_trivial_baseline(scorers[split], dataset.info.target),
        confusion=confusion,
        layers=model.get_layer_stats(),
        leakage_warnings=info.leak_warnings,
        decision_threshold=target.threshold,
    )
    if is_complete and "val" in outputs:
        evaluation.permutation_importances = model.compute_feature_importance()
        if target.task == "regression":
            with write_atomically(run_directory / RESIDUALS_FILENAME) as temporary_path:
                np.save(temporary_path, compute_sorted_residuals(target, scorers["val"].y, outputs["val"]))
        elif config.model.loss == "cross_entropy":  # with other losses, the outputs are not probabilities
            evaluation.threshold_analysis = _analyze_thresholds(target, scorers["val"].y, outputs["val"])

    x = dataset.load_array("x")
    samples = {f"val_{name}": scores.astype(np.float32) for name, scores in row_scores.get("val", {}).items()}
    if target.task == "regression":
        samples |= _sample_predictions(target, y, outputs[split])
    elif target.classes and isinstance(info.features, ArrayFeatures) and is_image(info.features.shape):
        samples |= _sample_misclassified_images(info, x, row_indices, y, outputs[split], losses[split])
    if config.augment.is_enabled:
        samples["augmented"] = _sample_augmentations(config, info, x[dataset.splits["train"][:_AUGMENTED_IMAGE_COUNT]])
    # An unnamed input is a bin or a category code, for which values between the integers have no meaning.
    if target.classes and math.prod(info.features.shape) == 2 == len(info.features.feature_names):
        samples |= _sample_decision_regions(model, info, x[row_indices], y)
    with write_atomically(run_directory / SAMPLES_FILENAME) as temporary_path:
        np.savez_compressed(temporary_path, allow_pickle=False, **samples)
    write_text_atomically(run_directory / EVALUATION_FILENAME, evaluation.model_dump_json())
    if is_complete:
        _save_model(model, config, info, run_directory)
        if config.ensemble or sum(array.size for array in outputs.values()) <= _MAX_OUTPUT_SIZE:
            with write_atomically(run_directory / OUTPUTS_FILENAME) as temporary_path:
                np.savez(temporary_path, allow_pickle=False, **outputs)
    return evaluation


def _analyze_thresholds(target: Target, y: np.ndarray, outputs: np.ndarray) -> ThresholdAnalysis:
    """Return the threshold analysis of `outputs` for every class or, for a binary `target`, the positive class."""
    columns = [get_positive_class(target)] if len(target.classes) == 2 else list(range(outputs.shape[1]))
    max_row_count = max(1, _MAX_OUTPUT_SIZE // outputs.shape[1])
    return ThresholdAnalysis.from_probabilities(
        target.expand_labels(y[:max_row_count])[:, columns] > 0.5,
        target.to_probabilities(outputs[:max_row_count])[:, columns],
        [target.output_names[column] for column in columns],
    )


def _aggregate_scores(row_scores: dict[str, np.ndarray]) -> dict[str, float]:
    return {name: get_metric(name).aggregate_scores(scores) for name, scores in row_scores.items()}


def _score_trivial_baseline(scorer: Scorer, target: Target) -> dict[str, float]:
    """Return the scores, without the loss, of always predicting the training rows' class frequencies or mean."""
    constant = (
        np.array(target.class_counts) / sum(target.class_counts) if target.classes else np.array(target.encoded_mean)
    )
    row_count = len(scorer.y)
    row_scores = scorer.compute_row_scores(
        np.broadcast_to(constant, (row_count, len(constant))),
        np.zeros(row_count),
        target.model_copy(update={"uses_balanced_decision": False}),
    )
    return _aggregate_scores({name: scores for name, scores in row_scores.items() if name != "loss"})


def _save_model(model: TrainedModel, config: RunConfig, info: DataInfo, run_directory: Path) -> None:
    """Write what prediction needs to `run_directory`: the model, the user's code and the fitted preprocessing."""
    with write_atomically(run_directory / KERAS_MODEL_FILENAME) as temporary_path:
        model.save_model(temporary_path)
    save_user_code(config, run_directory)
    preprocessing = Preprocessing(features=info.features, target=info.target)
    write_text_atomically(run_directory / PREPROCESSING_FILENAME, preprocessing.model_dump_json())


def _sample_predictions(target: Target, y: np.ndarray, outputs: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arrays for the residual plot: evenly subsampled targets and predictions, in original units."""
    stride = math.ceil(len(y) / _MAX_SCATTER_POINT_COUNT)
    return {
        "truth": target.to_original_units(y[::stride]),
        "answers": target.to_original_units(outputs[::stride]),
        "targets": np.array(target.columns),
    }


def _sample_misclassified_images(
    info: DataInfo, x: np.ndarray, row_indices: np.ndarray, y: np.ndarray, outputs: np.ndarray, losses: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the arrays for the plot of the misclassified images with the highest loss.

    `x` holds all rows of the data set. `y`, `outputs` and `losses` hold only those at `row_indices`.
    """
    error_indices = np.flatnonzero(outputs.argmax(1) != y)
    indices = error_indices[np.argsort(-losses[error_indices], kind="stable")[:_MAX_MISCLASSIFIED_COUNT]]
    predicted_labels = outputs[indices].argmax(1)
    return {
        "mistakes": _to_uint8_images(info, x[row_indices[indices]]),
        "mistakes_truth": y[indices],
        "mistakes_answer": predicted_labels,
        "mistakes_confidence": info.target.to_probabilities(outputs[indices])[range(len(indices)), predicted_labels],
    }


def _sample_augmentations(config: RunConfig, info: DataInfo, images: np.ndarray) -> np.ndarray:
    """Return the encoded `images` and random augmentations of them, with shape (1 + augmentations, images, ...)."""
    seeds = np.array([[config.seed, step] for step in range(_AUGMENTATIONS_PER_IMAGE)])
    augmentations = [
        np.asarray(load_backend().augment_images(config.augment, images, info.features.shape, seed)) for seed in seeds
    ]
    return _to_uint8_images(info, np.stack([images, *augmentations]))


def _to_uint8_images(info: DataInfo, encoded_images: np.ndarray) -> np.ndarray:
    """Undo the feature scaling of `encoded_images`, and map their common range of values to 0..255."""
    images = info.features.unscale_rows(encoded_images)
    low, high = images.min(initial=0), images.max(initial=1e-9)
    return np.round((images - low) / (high - low) * 255).astype(np.uint8)


def compute_decision_regions(
    predict: Callable[[np.ndarray], np.ndarray], x_values: np.ndarray, y_values: np.ndarray
) -> np.ndarray:
    """Return the predicted class index on the grid of two features' values, with shape (`y_values`, `x_values`).

    `predict` maps points of shape (n, 2) to outputs of shape (n, classes).
    """
    grid = np.stack(np.meshgrid(x_values, y_values), axis=-1).reshape(-1, 2).astype(np.float32)
    return predict(grid).argmax(1).reshape(len(y_values), len(x_values))


def _sample_decision_regions(
    model: TrainedModel, info: DataInfo, x: np.ndarray, y: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the arrays for the decision region plot: a subsample of the two-feature rows `x`, and a grid around it."""
    stride = math.ceil(len(y) / _MAX_SCATTER_POINT_COUNT)
    points = x[::stride].reshape(-1, 2)
    margin = np.ptp(points, axis=0) / 10 + 1e-3
    axis_values = np.linspace(points.min(0) - margin, points.max(0) + margin, _GRID_SIZE)

    def predict_grid(grid: np.ndarray) -> np.ndarray:
        return info.target.expand_binary_outputs(model.predict_encoded(grid.reshape(-1, *info.features.shape)))

    return {
        "regions": compute_decision_regions(predict_grid, *axis_values.T).astype(np.int16),
        "regions_axes": info.features.unscale_rows(axis_values),
        "regions_names": np.array(info.features.feature_names),
        "points": info.features.unscale_rows(points),
        "points_truth": y[::stride],
    }


def format_run_summary(
    model: TrainedModel, config: RunConfig, info: DataInfo, evaluation: Evaluation, findings: list[str]
) -> str:
    """Return the text of a run's summary.txt: its layers, steps per epoch, scores and `findings`."""
    table = [
        ("layer", "type", "output", "parameters"),
        *((*row[:3], f"{row[3]:,}") for row in model.summarize_layers()),
    ]
    lines = [f"{name:<18} {layer_type:<20} {shape:<14} {count:>12}" for name, layer_type, shape, count in table]
    step_count = auto_config.count_steps_per_epoch(config, info)
    row_count = auto_config.count_training_rows(config, info)
    batch_size = auto_config.get_effective_batch_size(config, info)
    lines += [
        "",
        f"{model.count_parameters():,} parameters",
        f"{step_count:,} steps per epoch: {row_count:,} training rows in batches of {batch_size}",
    ]
    if info.fold_count > 1:
        lines.append(f"{info.fold_count} networks, each validated on its own cross-validation fold")
    score_lines = [
        f"{split:<6}" + "".join(f"  {name} {score:.4f}" for name, score in scores.items())
        for split, scores in evaluation.scores.items()
    ]
    return "\n".join([*lines, "", *score_lines, "", *findings, ""])
