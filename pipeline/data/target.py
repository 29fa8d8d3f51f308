"""Infer the task and the classes from the target, and fit its statistics, class weights and log transform."""

import re

import numpy as np
import pandas as pd

from pipeline.config.schema import DataConfig
from pipeline.data import labels
from pipeline.data.raw_dataset import RawDataset
from pipeline.errors import InputError, suggest_name
from pipeline.serving.outliers import OUTLIER_GAP_FACTOR, compute_inlier_range
from pipeline.serving.target import IMBALANCE_RATIO, Target

MAX_CLASS_COUNT = 10_000
_MAX_MEAN_TO_STD = 100  # a larger mean is subtracted, since it would cost float32 two of its seven digits
_MIN_LOG_SKEWNESS = 1.5  # above this, data.transform=auto applies the log transform
_WARNING_GAP_FACTOR, _ERROR_GAP_FACTOR = 3, 1000  # see OUTLIER_GAP_FACTOR


def infer_target(
    raw_dataset: RawDataset, task: str, stored_target: Target | None = None
) -> tuple[Target, np.ndarray, list[str]]:
    """Return the unfitted target, its values (a class index per row, or a float64 matrix), and notes for the user.

    A `task` of "auto" is inferred from the rows outside any predefined test set. An earlier run's `stored_target`
    overrides `task` and is returned as it is. Raises InputError if the values do not suit the task.
    """
    y, columns = raw_dataset.y, list(raw_dataset.y.columns)
    train_y = y if raw_dataset.test_mask is None else y[~raw_dataset.test_mask]
    text_columns = [name for name in columns if not pd.api.types.is_numeric_dtype(y[name])]
    is_binary = not text_columns and bool(train_y.isin([0, 1]).all(axis=None))
    is_one_hot = is_binary and len(columns) > 1 and bool((train_y.sum(axis=1) == 1).all())
    if stored_target:
        task = stored_target.task
    elif task == "auto":
        is_label_column = len(columns) == 1 and (
            text_columns or is_discrete_target(train_y.iloc[:, 0].unique(), len(train_y), raw_dataset.max_class_count)
        )
        task = "classification" if is_one_hot or is_label_column else "multilabel" if is_binary else "regression"

    if task == "classification":
        if len(columns) > 1 and not is_one_hot:
            raise InputError(f"data.task=classification takes one target or one-hot columns, not {', '.join(columns)}.")
        row_labels = pd.Series(y.to_numpy().argmax(1)) if is_one_hot else y.iloc[:, 0]
        target = stored_target or _build_classification_target(raw_dataset, row_labels)
        _check_class_count(target, columns[0], len(row_labels))
        class_indices, notes = _encode_labels(raw_dataset, row_labels, target)
        return target, class_indices, [] if stored_target else notes
    if text_columns:
        name = text_columns[0]
        raise InputError(f"The target {name} holds text such as {y[name].iloc[0]!r}, and {task} needs numbers.")
    if task == "multilabel" and not y.isin([0, 1]).all(axis=None):
        raise InputError("data.task=multilabel needs targets that are all 0 or 1.")
    notes = []
    if task == "regression" and not stored_target:
        for name in columns:
            notes += _check_regression_values(name, train_y[name].to_numpy(np.float64), y[name].to_numpy(np.float64))
    target = stored_target or Target(task="regression" if task == "regression" else "multilabel", columns=columns)
    return target, y.to_numpy(np.float64), notes


def is_discrete_target(distinct_values: np.ndarray, row_count: int, max_class_count: int) -> bool:
    """Return whether a target's `distinct_values` are integers, and few enough to be classes in `row_count` rows."""
    are_integers = bool((distinct_values % 1 == 0).all())
    return are_integers and len(distinct_values) <= max(2, min(max_class_count, row_count // 5))


def _check_regression_values(name: str, train_values: np.ndarray, all_values: np.ndarray) -> list[str]:
    """Return a note if `all_values` of the target `name` have a suspicious outlier, or no note.

    Raises InputError if `train_values` are constant, or if the outlier is extreme or a sentinel such as -9999.
    """
    if not np.ptp(train_values):
        raise InputError(f"The target {name} has the one value {train_values[0]:g}, so there is nothing to learn.")
    for gap_factor in (_ERROR_GAP_FACTOR, OUTLIER_GAP_FACTOR, _WARNING_GAP_FACTOR):
        low, high = compute_inlier_range(all_values, gap_factor)
        if len(outliers := all_values[(all_values < low) | (all_values > high)]):
            message = (
                f"The target {name} is {outliers[0]:g} in {(outliers == outliers[0]).sum():,} row(s), far from the "
                f"others, which lie between {low:g} and {high:g}."
            )
            is_sentinel = gap_factor == OUTLIER_GAP_FACTOR and re.fullmatch(r"-?9{3,}\.0", str(outliers[0]))
            if gap_factor == _ERROR_GAP_FACTOR or is_sentinel:
                raise InputError(f"{message} That outlier would dominate every score: correct or empty those cells.")
            return [f"{message} If that is a placeholder for a missing value, empty those cells."]
    return []


def _build_classification_target(raw_dataset: RawDataset, row_labels: pd.Series) -> Target:
    """Return a target whose classes are the sorted distinct `row_labels` outside any predefined test set."""
    columns, label_names = list(raw_dataset.y.columns), raw_dataset.label_names
    train_labels = row_labels if raw_dataset.test_mask is None else row_labels[~raw_dataset.test_mask]
    distinct_labels = train_labels.unique().tolist()
    if raw_dataset.has_typed_labels:
        classes = [label_names.get(label, label) for label in sorted(distinct_labels)]
        return Target(task="classification", columns=columns, classes=classes)
    if isinstance(distinct_labels[0], str):
        spellings = labels.sort_labels(distinct_labels)
    else:
        spellings = [str(label_names[label]) for label in sorted(distinct_labels)]
    classes = labels.parse_labels(spellings)
    return Target(task="classification", columns=columns, classes=classes, class_spellings=spellings)


def _check_class_count(target: Target, name: str, row_count: int) -> None:
    """Raise InputError if `target`, from the column `name`, has only one class or too many for `row_count` rows."""
    class_count = len(target.classes)
    if class_count < 2:
        raise InputError(f"The target {name} has only the class {target.classes[0]!r}, so there is nothing to learn.")
    if class_count > min(MAX_CLASS_COUNT, max(2, row_count // 2)):
        raise InputError(
            f"The target {name} has {class_count:,} distinct values in {row_count:,} rows: too many for classification."
        )


def _encode_labels(raw_dataset: RawDataset, row_labels: pd.Series, target: Target) -> tuple[np.ndarray, list[str]]:
    """Return the index in `target.classes` of each of `row_labels`, and a note for each spelling variant.

    Raises InputError for a label that matches no class, which can occur only in a test set.
    """
    codes, distinct_labels = pd.factorize(row_labels)
    index_by_name = {name: index for index, name in enumerate(target.output_names)}
    class_indices, notes = [], []
    for label in distinct_labels.tolist():
        spelling = str(raw_dataset.label_names.get(label, label))
        name = spelling if spelling in index_by_name else labels.find_matching_label(spelling, target.output_names)
        if not name:
            display_label = spelling if isinstance(label, str) else raw_dataset.label_names.get(label, label)
            raise InputError(
                f"The test set has the class {display_label!r}, which no training row has."
                f"{suggest_name(spelling, index_by_name)} Correct or remove its rows there."
            )
        if name != spelling:
            notes.append(f"Read the test set's label {spelling!r} as {name!r}.")
        class_indices.append(index_by_name[name])
    return np.array(class_indices)[codes], notes


def fit_target(target: Target, train_values: np.ndarray, data_config: DataConfig) -> Target:
    """Return `target` with the statistics of `train_values`, and with its class weighting or transform resolved.

    Raises InputError if a class has no training row, or if `data.transform=log` does not suit the target.
    """
    fields: dict[str, object]
    if data_config.transform == "log" and target.task != "regression":
        raise InputError(
            f"data.transform=log is for regression, and this target is read as {target.task}. "
            "If it is continuous, set data.task=regression."
        )
    if target.task == "classification":
        counts = np.bincount(train_values, minlength=len(target.classes))
        if not counts.all():
            raise InputError(f"The split leaves no training row of the class {target.classes[counts.argmin()]!r}.")
        fields = {"class_counts": counts.tolist()}
    else:
        mean, std = train_values.mean(0), np.where(train_values.std(0) > 0, train_values.std(0), 1)
        low, high = float(train_values.min()), float(train_values.max())
        fields = {"mean": mean.tolist(), "std": std.tolist(), "low": low, "high": high}
        if target.task == "regression":
            fields["target_offset"] = mean.tolist() if (np.abs(mean) > _MAX_MEAN_TO_STD * std).any() else []
            return target.model_copy(update=fields | _fit_transform_and_limits(train_values, data_config))
        is_rare = np.maximum(mean, 1 - mean) >= IMBALANCE_RATIO * np.minimum(mean, 1 - mean)
        fields["has_rare_labels"] = bool(is_rare.any())
    target = target.model_copy(update=fields)
    is_weighted = target.is_imbalanced if data_config.class_weights == "auto" else data_config.class_weights
    weighting = dict.fromkeys(("uses_class_weights", "uses_prior_correction", "metrics_use_correction"), is_weighted)
    uses_balanced_decision = data_config.embed and target.is_imbalanced and not is_weighted
    return target.model_copy(update=weighting | {"uses_balanced_decision": uses_balanced_decision})


def _fit_transform_and_limits(values: np.ndarray, data_config: DataConfig) -> dict[str, object]:
    """Return the `Target` fields for the log transform and the prediction limits of the regression `values`."""
    low, high = float(values.min()), float(values.max())
    if data_config.transform == "log" and low < 0:
        raise InputError(f"data.transform=log needs a non-negative target, and its minimum is {low:g}.")
    skewness = (((values - values.mean(0)) / values.std(0).clip(min=1e-300)) ** 3).mean(0)
    # If the standard deviation is small relative to the mean, the logarithm is nearly linear and has no benefit.
    is_skewed = low >= 0 and bool((skewness > _MIN_LOG_SKEWNESS).all() and (values.std(0) > 0.3 * values.mean(0)).all())
    uses_log_scale = data_config.transform == "log" or (data_config.transform == "auto" and is_skewed)
    # An extreme that many rows have is a limit of the target. Predictions may exceed any other extreme.
    lower_limit = low if (values == low).mean() > 0.02 else 0.0 if low >= 0 else None
    upper_limit = high if (values == high).mean() > 0.02 else None
    fields: dict[str, object] = {"log_scale": uses_log_scale}
    if (lower_limit, upper_limit) != (None, None):
        fields["prediction_limits"] = lower_limit, upper_limit
    return fields | {"target_offset": []} if uses_log_scale else fields
