"""The metrics against scikit-learn's, and ensemble selection."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics

from pipeline.config.schema import BUILTIN_METRIC_NAMES
from pipeline.evaluation.ensemble_selection import average_predictions, select_ensemble
from pipeline.evaluation.metrics import METRICS, MetricInputs, compute_row_scores, get_metric, tune_decision_rule
from pipeline.serving.target import Target

BINARY_TARGET = Target(task="classification", columns=["y"], classes=[0, 1], class_counts=[60, 40])


def compute_score(name, inputs):
    return get_metric(name).aggregate_scores(compute_row_scores(inputs, [name])[name])


def generate_binary_inputs(seed, is_weighted):
    """Return `MetricInputs` for 100 rows whose probabilities have ties."""
    rng = np.random.default_rng(seed)
    y = np.r_[0, 1, rng.random(98) < 0.3].astype(int)
    probabilities = (rng.random(100) * 0.7 + 0.3 * y).round(1)
    weights = rng.uniform(0.1, 2, 100)
    outputs = np.c_[1 - probabilities, probabilities]
    return MetricInputs(y, outputs, BINARY_TARGET, weights / weights.mean() if is_weighted else None)


def test_config_schema_lists_exactly_the_builtin_metrics():
    assert list(BUILTIN_METRIC_NAMES) == list(METRICS)


@given(st.integers(0, 1000), st.booleans())
def test_binary_metrics_match_scikit_learn(seed, is_weighted):
    inputs = generate_binary_inputs(seed, is_weighted)
    probabilities = inputs.outputs[:, 1]
    for name, predictions in {
        "roc_auc": probabilities,
        "average_precision": probabilities,
        "f1": probabilities > 0.5,
        "accuracy": probabilities > 0.5,
        "balanced_accuracy": probabilities > 0.5,
    }.items():
        expected = getattr(sklearn_metrics, f"{name}_score")(inputs.y, predictions, sample_weight=inputs.weights)
        assert compute_score(name, inputs) == pytest.approx(expected), name


@given(st.integers(0, 10_000))
def test_multiclass_balanced_accuracy_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    y, outputs = np.r_[0, 1, 2, rng.choice(3, 50, p=[0.8, 0.1, 0.1])], rng.random((53, 3))
    target = Target(task="classification", columns=["y"], classes=[0, 1, 2], class_counts=[80, 10, 10])
    expected = sklearn_metrics.balanced_accuracy_score(y, outputs.argmax(1))
    assert compute_score("balanced_accuracy", MetricInputs(y, outputs, target)) == pytest.approx(expected)


@given(st.integers(0, 1000))
def test_tuned_threshold_maximizes_f1(seed):
    inputs = generate_binary_inputs(seed, is_weighted=False)
    # A column per threshold, so that one multi-label call scores them all.
    predictions = inputs.outputs[:, 1:] >= np.unique(inputs.outputs[:, 1])
    y = np.broadcast_to(inputs.y[:, None], predictions.shape)
    expected = sklearn_metrics.f1_score(y, predictions, average=None).max()
    tuned_inputs = MetricInputs(inputs.y, inputs.outputs, tune_decision_rule(inputs, "f1"))
    assert compute_score("f1", tuned_inputs) == pytest.approx(expected)


def test_weighted_regression_metrics_and_custom_metric_match_scikit_learn():
    y, errors, weights = np.random.default_rng(0).uniform(1, 2, (3, 200, 1))
    inputs = MetricInputs(y, y + errors / 9, Target(task="regression", columns=["y"]), weights[:, 0] / weights.mean())
    for name, function in {
        "rmse": sklearn_metrics.root_mean_squared_error,
        "mae": sklearn_metrics.mean_absolute_error,
        "r2": sklearn_metrics.r2_score,
    }.items():
        assert compute_score(name, inputs) == pytest.approx(function(y, inputs.outputs, sample_weight=weights[:, 0]))
    assert compute_score("sklearn.metrics.max_error", inputs) == pytest.approx(errors.max() / 9)


def test_ensemble_selection_weights_useful_candidates_without_selection_bias():
    rng, block_ids = np.random.default_rng(0), np.arange(200) % 5
    y = rng.normal(size=(200, 1))
    selection = select_ensemble(y + rng.normal(size=(3, 200, 1)) * [[[1]], [[1]], [[30]]], y, block_ids, "mse")
    np.testing.assert_allclose(selection.weights, [0.5, 0.5, 0], atol=0.11)

    # Among many random candidates, some combination fits these rows by chance.
    random_predictions = rng.normal(size=(100, 200, 1))
    selection = select_ensemble(random_predictions, y, block_ids, "mse")
    in_sample_error = ((average_predictions(random_predictions, selection.weights) - y) ** 2).mean()
    assert in_sample_error < 0.9 * (y**2).mean() < ((selection.held_out_predictions - y) ** 2).mean()


@pytest.mark.parametrize("name", [name for name, metric in METRICS.items() if metric.score_rows])
def test_metric_sign_ranks_correct_predictions_above_incorrect_ones(name):
    metric, target, y = METRICS[name], BINARY_TARGET, np.arange(2)
    if metric.is_applicable(regression_target := Target(task="regression", columns=["y"], mean=[0.5], std=[0.5])):
        target, y = regression_target, np.array([[0.0], [1.0]])
    outputs = target.expand_labels(y)
    correct_score = compute_score(name, MetricInputs(y, outputs, target))
    incorrect_score = compute_score(name, MetricInputs(y, 1 - outputs, target))
    assert metric.sign * correct_score > metric.sign * incorrect_score
