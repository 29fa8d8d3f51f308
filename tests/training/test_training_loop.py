"""The training stage: early stopping, divergence, calibration, and the reference accuracy of the experiments."""

import numpy as np
import pandas as pd
import pytest

from pipeline.evaluation.diagnosis import diagnose_fit
from pipeline.training.auto_config import get_refit_overrides
from tests.support import require_shared_file
from tests.training.support import execute_test_run, write_table


def test_early_stopping_selects_the_best_epoch(module_store):
    overrides = ("optimizer.learning_rate=0.03", "train.stop_epoch=200", "train.patience=3", "train.keep=best")
    record = execute_test_run(module_store, *overrides).record
    best_epoch = int(np.argmin(record.curves["val/loss"]))
    assert (record.metrics["final/epoch"], record.epochs) == (best_epoch, best_epoch + 3)
    assert record.get_score("val", "loss") == min(record.curves["val/loss"])


def test_train_fraction_limits_the_training_rows(module_store):
    run_directory = execute_test_run(module_store, "train.fraction=0.2", "train.stop_epoch=1").directory
    assert "9 steps per epoch: 259 training rows" in (run_directory / "summary.txt").read_text()


def test_exploding_loss_ends_the_run_as_diverged(module_store):
    record = execute_test_run(module_store, "optimizer=sgd", "optimizer.learning_rate=1e6").record
    assert (record.state, record.epochs, record.metrics) == ("diverged", 1, {})


def test_calibration_corrects_an_overfitted_network_and_its_refit(tmp_path):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(500, 10))).add_prefix("x").assign(y=generator.random(500) > 0.5)
    overrides = (*write_table(tmp_path, frame), "train.keep=last")
    uncalibrated, calibrated = (
        execute_test_run(tmp_path, *overrides, f"train.calibrate={is_enabled}").record for is_enabled in (False, True)
    )
    assert uncalibrated.get_score("test", "loss") > 0.8
    logit_factor = get_refit_overrides(calibrated.config, calibrated.metrics)["calibrate"]
    refit = execute_test_run(tmp_path, *overrides, "data.val_fraction=0", f"train.calibrate={logit_factor}").record
    for record in (calibrated, refit):
        assert record.get_score("test", "loss") == pytest.approx(np.log(2), abs=0.06)


def test_digits_tanh_reaches_its_reference_accuracy(module_store):
    runs = [execute_test_run(module_store, "experiment=digits_tanh", f"seed={seed}") for seed in range(5)]
    assert np.median([run.record.get_score("test", "accuracy") for run in runs]) >= 0.953
    record, run_directory, _ = runs[0]
    assert record.curves["test/accuracy"][0] < 0.25
    assert not [name for name in (*record.curves, *record.metrics) if "val" in name]
    summary = (run_directory / "summary.txt").read_text()
    assert "2,410 parameters" in summary
    assert "45 steps per epoch: 1,438 training rows" in summary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "min_accuracy", "parameter_count_text", "overfit_epochs"),
    [
        (["experiment=mnist_sigmoid"], 0.9655, "401,920", [None]),
        (["experiment=mnist_deep"], 0.975, "200,960", range(3, 9)),
        (["experiment=mnist_deep", "model.loss=mse", "train.stop_epoch=3"], 0.96, "200,960", [None]),
    ],
    ids=["sigmoid", "deep", "deep_mse"],
)
def test_mnist_experiment_reaches_its_reference_accuracy(
    module_store, overrides, min_accuracy, parameter_count_text, overfit_epochs
):
    data_path = require_shared_file("mnist.npz")
    record, run_directory, _ = execute_test_run(module_store, *overrides, f"data.path={data_path}")
    assert record.get_score("test", "accuracy") >= min_accuracy
    assert parameter_count_text in (run_directory / "summary.txt").read_text()
    assert diagnose_fit(record.curves).overfit_epoch in overfit_epochs
    if overfit_epochs == [None] and record.epochs == 20:
        assert record.get_score("test", "loss") <= 0.123
        assert diagnose_fit(record.curves).is_gap_widening
