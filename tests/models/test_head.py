"""Output heads and losses: class and sample weights, target units, the log link and prediction limits."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

from pipeline.config.schema import ModelConfig
from pipeline.models.head import OutputHead
from pipeline.serving.predictor import Predictor
from pipeline.serving.target import Target
from tests.support import load_split_array
from tests.training.support import execute_test_run, write_synthetic_arrays, write_table


def measure_loss_weights(target, head, labels):
    """Return the weight of each of `labels`: its cross-entropy at a probability of 0.5, divided by log(2)."""
    model_config, y = (
        ModelConfig(head=head, loss="cross_entropy", label_smoothing=0.0),
        target.encode_values(np.array(labels)),
    )
    losses = OutputHead(model_config, target).compute_losses(tf.constant(y), tf.zeros(target.expand_labels(y).shape))
    return losses.numpy() / np.log(2)


def test_class_weights_equalize_the_total_loss_of_each_class():
    target = Target(
        task="classification", columns=["y"], classes=[0, 1], class_counts=[90, 10], uses_class_weights=True
    )
    assert measure_loss_weights(target, "softmax", [0, 1]) * [90, 10] == pytest.approx([50, 50])


def test_class_weights_equalize_positives_and_negatives_of_a_label():
    target = Target(task="multilabel", columns=["y"], mean=[0.1], uses_class_weights=True)
    assert measure_loss_weights(target, "sigmoid", [[0], [1]]) * [90, 10] == pytest.approx([50, 50])


@pytest.mark.parametrize(
    ("compute_targets", "overrides", "expected_head", "metric_name", "min_score"),
    [
        (lambda x: x[:, 0] > 0, [], "sigmoid", "accuracy", 0.9),
        (lambda x: x > 0, [], "sigmoid", "accuracy", 0.9),
        (lambda x: x.argmax(1), ["model.loss=mse"], "softmax", "accuracy", 0.9),
        (lambda x: 5e4 + 1e3 * x[:, :2], [], "linear", "r2", 0.95),
        (lambda x: np.tanh(x[:, 0]), ["model.head=tanh"], "tanh", "r2", 0.95),
        (
            lambda x: 1 / (1 + np.exp(x[:, 0])),
            ["model.head=sigmoid", "model.loss=cross_entropy"],
            "sigmoid",
            "r2",
            0.95,
        ),
    ],
    ids=["binary", "multilabel", "multiclass", "unbounded", "bounded", "probability"],
)
def test_head_learns_its_type_of_target(tmp_path, compute_targets, overrides, expected_head, metric_name, min_score):
    overrides = [*write_synthetic_arrays(tmp_path, compute_targets), *overrides]
    record = execute_test_run(tmp_path, *overrides, "optimizer.learning_rate=0.01", "train.stop_epoch=15").record
    assert record.config.model.head == expected_head
    assert record.get_score("test", metric_name) > min_score


def test_regression_is_scored_and_saved_in_target_units(tmp_path):
    data_overrides = write_synthetic_arrays(tmp_path, lambda x: 5e4 + 1e3 * x[:, 0])
    record, run_directory, dataset = execute_test_run(tmp_path, *data_overrides, "train.stop_epoch=3")
    predictions = keras.saving.load_model(run_directory / "model.keras")(load_split_array(dataset, "x", "test"))
    y = load_split_array(dataset, "y", "test")
    assert y.mean() > 4e4
    for name, compute_score in {"rmse": root_mean_squared_error, "mae": mean_absolute_error, "r2": r2_score}.items():
        assert record.get_score("test", name) == pytest.approx(compute_score(y, predictions), rel=1e-3)


@pytest.mark.parametrize(("loss", "expected_ratio"), [("auto", np.exp(0.5)), ("mae", 1.0)], ids=["mean", "median"])
def test_log_link_gives_positive_predictions_that_are_unbiased_for_the_loss(tmp_path, loss, expected_ratio):
    x, noise = np.random.default_rng(0).normal(size=(2, 4000))
    frame = pd.DataFrame({"x": x, "y": np.exp(x / 2 + noise)})
    _, run_directory, dataset = execute_test_run(tmp_path, *write_table(tmp_path, frame), f"model.loss={loss}")
    assert dataset.info.target.log_scale
    predictions = Predictor(run_directory).predict(frame.assign(x=[-30, *x[1:]]))["prediction"]
    assert predictions.min() > 0
    assert (predictions / np.exp(x / 2)).median() == pytest.approx(expected_ratio, rel=0.12)


@pytest.mark.parametrize("loss", ["mse", "huber", "poisson"])
def test_non_negative_target_gets_no_negative_prediction(tmp_path, loss):
    generator = np.random.default_rng(0)
    x = generator.uniform(0, 10, 600)
    table_overrides = write_table(tmp_path, pd.DataFrame({"x": x, "y": np.abs(x + generator.normal(0, 0.5, 600))}))
    record, run_directory, _ = execute_test_run(
        tmp_path, *table_overrides, f"model.loss={loss}", "data.scale=standardize"
    )
    assert record.get_score("test", "r2") > 0.9
    assert Predictor(run_directory).predict(pd.DataFrame({"x": [-5, -50]}))["prediction"].min() >= 0


def test_sample_weights_apply_to_training_and_to_scores(tmp_path):
    generator = np.random.default_rng(0)
    is_heavy = generator.random(1500) > 0.5
    frame = pd.DataFrame({"x": generator.normal(size=1500), "w": np.where(is_heavy, 9, 1), "y": 10.0 * is_heavy})
    overrides = (*write_table(tmp_path, frame), "data.weight=w", "data.task=regression")
    record, run_directory, _ = execute_test_run(tmp_path, *overrides)
    assert Predictor(run_directory).predict(frame[["x"]])["prediction"].mean() == pytest.approx(9, abs=0.4)
    assert record.get_score("test", "rmse") == pytest.approx(3, abs=0.4)
