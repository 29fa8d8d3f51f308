"""Scoring: its peak memory with many classes, and the probabilities that a metric receives."""

import tracemalloc

import numpy as np
import pytest
from sklearn.metrics import brier_score_loss, roc_auc_score

from pipeline.errors import InputError
from pipeline.serving.predictor import Predictor
from pipeline.system import machine
from pipeline.training import compiled_trainer
from pipeline.training.trainer_cache import get_compiled_trainer
from tests.support import prepare_config_and_dataset
from tests.training.support import execute_test_run, write_arrays


def write_many_classes(directory, row_count, class_count):
    """Write a data set that is imbalanced enough to get class weights, and return the overrides that select it."""
    x = np.random.default_rng(0).normal(size=(row_count, 4))
    y = np.r_[np.arange(row_count - 200) % class_count, np.zeros(200, int)]
    return *write_arrays(directory, x, y), "data.task=classification"


@pytest.mark.slow
def test_peak_memory_is_below_two_prediction_matrices(tmp_path):
    row_count, class_count = 20_000, 2000
    overrides = [*write_many_classes(tmp_path, row_count, class_count), "model.width=4", "train.stop_epoch=1"]
    tracemalloc.start()
    try:
        record, _, dataset = execute_test_run(tmp_path, *overrides, "train.batch_size=512")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert record.state == "complete"
    assert dataset.load_array("y").shape == (row_count,)
    assert peak_bytes < 2 * 4 * row_count * class_count


def test_predictions_that_exceed_memory_are_rejected_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "get_memory_limit", lambda: 100_000_000)
    with pytest.raises(InputError, match="2,000 outputs"):
        prepare_config_and_dataset(tmp_path, *write_many_classes(tmp_path, 20_000, 2000))


@pytest.mark.parametrize(("fold_count", "is_out_of_fold"), [(1, False), (2, False), (2, True)])
def test_chunk_size_does_not_change_predictions(tmp_path, monkeypatch, fold_count, is_out_of_fold):
    overrides = (*write_many_classes(tmp_path, 5000, 3), f"data.folds={fold_count}")
    config, dataset = prepare_config_and_dataset(tmp_path, *overrides)
    trainer = get_compiled_trainer(config, dataset)
    arguments = trainer.get_weights(), dataset.splits["train"], dataset.load_fold_indices() if is_out_of_fold else None
    expected = trainer.predict_with_losses(*arguments)
    monkeypatch.setattr(compiled_trainer, "_MAX_CHUNK_LOGITS", 1)
    np.testing.assert_equal(trainer.predict_with_losses(*arguments), expected)


@pytest.mark.parametrize(
    ("class_priors", "metric_name", "compute_expected"),
    [
        ([0.9, 0.1], "sklearn.metrics.brier_score_loss", lambda y, p: brier_score_loss(y, p[:, 1])),
        ([0.8, 0.15, 0.05], "roc_auc", lambda y, p: roc_auc_score(y, p, multi_class="ovr")),
    ],
)
def test_metric_receives_the_probabilities_that_predict_returns(tmp_path, class_priors, metric_name, compute_expected):
    generator = np.random.default_rng(0)
    y = generator.choice(len(class_priors), 1500, p=class_priors)
    x = generator.normal(size=(1500, 3)) + 0.5 * np.eye(3)[y]
    overrides = [*write_arrays(tmp_path, x, y), "data.task=classification", f"train.metric={metric_name}"]
    record, run_directory, dataset = execute_test_run(tmp_path, *overrides, "train.stop_epoch=3")
    assert dataset.info.target.uses_class_weights
    for split in ("val", "test"):
        row_indices = dataset.splits[split]
        probabilities = Predictor(run_directory).predict(x[row_indices]).filter(like="probability").to_numpy()
        expected = compute_expected(y[row_indices], probabilities)
        assert record.get_score(split, metric_name) == pytest.approx(expected, rel=1e-4)
    assert record.curves[f"val/{metric_name}"][-1] == pytest.approx(record.get_score("val", metric_name), rel=1e-4)
