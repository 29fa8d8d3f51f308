"""A gradient boosting baseline on a sweep's own folds, so that the report can say when boosting is the better model."""

from typing import NamedTuple

import numpy as np

from pipeline.config.schema import RunConfig
from pipeline.data.dataset import DataInfo, Dataset
from pipeline.evaluation.metric_keys import format_score_key
from pipeline.evaluation.metrics import get_metric
from pipeline.evaluation.scorer import Scorer
from pipeline.serving.table import TableFeatures

# Beyond these limits, boosting would take longer than the sweep.
_MAX_INPUT_COUNT, _MAX_OUTPUT_COUNT, _MAX_ROW_COUNT = 1000, 50, 200_000
_TREE_BUDGET = 1500  # per fold; each boosting round fits one tree per output
_MAX_CATEGORY_COUNT = 254  # scikit-learn allows 255 per column, and one code means an unknown category


class _Samples(NamedTuple):
    """The inputs, targets and sample weights of some rows."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray


def can_fit_boosting(info: DataInfo) -> bool:
    """Return whether the data is a table with few enough inputs and outputs for the baseline."""
    is_small = info.features.shape[0] <= _MAX_INPUT_COUNT and len(info.target.output_names) <= _MAX_OUTPUT_COUNT
    return isinstance(info.features, TableFeatures) and is_small


def evaluate_boosting_baseline(
    config: RunConfig, dataset: Dataset, fold_row_indices: list[np.ndarray]
) -> dict[str, float]:
    """Fit a model per array of `fold_row_indices`. Return the final validation and test metrics, without the loss."""
    predictions_by_split = _predict_cross_validated(dataset, fold_row_indices, config.seed)
    val_scorer, target = Scorer(config, dataset, dataset.splits["val"]), dataset.info.target
    if val_scorer.needs_correction:
        target = val_scorer.correct_target(predictions_by_split["val"])
    target = val_scorer.tune_decision_rule(predictions_by_split["val"], target)

    metrics: dict[str, float] = {}
    for split, predictions in predictions_by_split.items():
        scorer = Scorer(config, dataset, dataset.splits[split])
        for name, row_scores in scorer.compute_row_scores(predictions, np.zeros(len(predictions)), target).items():
            if name != "loss":
                metrics[format_score_key(split, name)] = get_metric(name).aggregate_scores(row_scores)
    return metrics


def _predict_cross_validated(dataset: Dataset, fold_row_indices: list[np.ndarray], seed: int) -> dict[str, np.ndarray]:
    """Return predictions by split: out-of-fold for "val", and the mean over folds for "test"."""
    info, x, y = dataset.info, dataset.load_array("x"), dataset.load_targets(np.arange(len(dataset.y)))
    assert isinstance(info.features, TableFeatures)
    column_indices, categorical_indices = _select_columns(info.features)
    sample_weights = dataset.load_sample_weights()
    weights = np.ones(len(y)) if sample_weights is None else np.array(sample_weights, np.float64)
    if info.target.uses_class_weights and info.target.classes:
        weights = weights * (y @ info.target.compute_class_weights())

    val_indices, test_indices = dataset.splits["val"], dataset.splits["test"]
    fold_indices = dataset.load_fold_indices() if info.fold_count > 1 else np.zeros(len(val_indices))
    predictions = {split: np.zeros((len(dataset.splits[split]), y.shape[1]), np.float32) for split in ("val", "test")}
    for fold_index, train_indices in enumerate(fold_row_indices):
        is_held_out = fold_indices == fold_index
        train, val, test = (
            _Samples(x[row_indices][:, column_indices], y[row_indices], weights[row_indices])
            for row_indices in (train_indices[:_MAX_ROW_COUNT], val_indices[is_held_out], test_indices)
        )
        val_predictions, test_predictions = _fit_and_predict(info, categorical_indices, seed, train, val, test)
        predictions["val"][is_held_out] = val_predictions
        predictions["test"] += test_predictions / len(fold_row_indices)
    return predictions


def _select_columns(features: TableFeatures) -> tuple[np.ndarray, list[int]]:
    """Return the indices of the encoded inputs to use, and the positions of the categorical ones among those.

    The bin indices of numeric columns are dropped, since scikit-learn bins numbers itself.
    """
    input_count, binned_count = features.shape[0], len(features.binned_numbers)
    numeric_count = input_count - binned_count - len(features.embedded_categories)
    categorical_indices = [
        numeric_count + index
        for index, column in enumerate(features.embedded_categories)
        if len(column.categories) <= _MAX_CATEGORY_COUNT
    ]
    return np.r_[:numeric_count, numeric_count + binned_count : input_count], categorical_indices


def _fit_and_predict(
    info: DataInfo, categorical_indices: list[int], seed: int, train: _Samples, val: _Samples, test: _Samples
) -> list[np.ndarray]:
    """Fit on `train` with early stopping on `val`. Return the predictions (rows, outputs) for `val` and for `test`."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    options = {
        "max_iter": max(30, min(300, _TREE_BUDGET // train.y.shape[1])),
        "early_stopping": True,
        "categorical_features": categorical_indices or None,
        "random_state": seed,
    }

    def predict_probabilities(labels: np.ndarray, val_labels: np.ndarray, class_count: int) -> list[np.ndarray]:
        is_seen = np.isin(val_labels, labels)
        model = HistGradientBoostingClassifier(**options)
        validation = {"X_val": val.x[is_seen], "y_val": val_labels[is_seen], "sample_weight_val": val.weights[is_seen]}
        model.fit(train.x, labels, train.weights, **validation)
        class_matrix = np.eye(class_count)[model.classes_]  # a fold may lack a rare class
        return [model.predict_proba(x)[:, : len(class_matrix)] @ class_matrix for x in (val.x, test.x)]

    if info.target.classes:
        return predict_probabilities(train.y.argmax(1), val.y.argmax(1), train.y.shape[1])
    column_predictions = []
    for values, val_values in zip(train.y.T, val.y.T, strict=True):
        if info.target.task == "multilabel":
            split_probabilities = predict_probabilities(values.astype(int), val_values.astype(int), 2)
            column_predictions.append([probabilities[:, 1] for probabilities in split_probabilities])
        else:
            model = HistGradientBoostingRegressor(**options)
            model.fit(train.x, values, train.weights, X_val=val.x, y_val=val_values, sample_weight_val=val.weights)
            column_predictions.append([model.predict(x) for x in (val.x, test.x)])
    return [np.stack(columns, 1) for columns in zip(*column_predictions, strict=True)]
