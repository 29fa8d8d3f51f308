"""The default sweep of a table: its starting points, an ensemble as its winner, and the gradient boosting baseline."""

import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score, log_loss

import pipeline
from pipeline.config.compose import CONF_DIRECTORY, ConfigRequest
from pipeline.errors import InputError
from tests.support import assert_sweep_consistent, create_mlflow_client, load_trial_records, run_cli

DIGITS = load_digits(as_frame=True).frame.sample(frac=1, random_state=0)
FRAME = DIGITS.iloc[:, 16:48].assign(y=DIGITS["target"].isin([3, 8]))
TRAIN_ROWS, TEST_ROWS = FRAME[:1200], FRAME[1200:]
SMALL_MODEL_OVERRIDES = ("model.width=32", "train.stop_epoch=20", "data.folds=3")


def write_tables(directory):
    """Write a training and a test table to `directory`, and return the overrides of a small sweep on them."""
    train_path, test_path = directory / "t.csv", directory / "test.csv"
    TRAIN_ROWS.to_csv(train_path, index=False)
    TEST_ROWS.to_csv(test_path, index=False)
    return (
        "data=table",
        f"data.path={train_path}",
        f"data.test_path={test_path}",
        "data.target=y",
        *SMALL_MODEL_OVERRIDES,
    )


def test_table_defaults_apply_unless_a_model_or_sweep_is_selected():
    def compose_defaults(*overrides):
        config = ConfigRequest.from_overrides(["data=table", *overrides]).compose_config()
        return config.data.embed, config.optimizer.name

    assert compose_defaults() == (True, "muon")
    assert compose_defaults("model=table") == compose_defaults("data.val_fraction=0") == (True, "muon")
    assert compose_defaults("optimizer=sgd") == (True, "sgd")
    assert compose_defaults("model=dense") == compose_defaults("sweep=wide") == (False, "adam")


@pytest.mark.slow
def test_winning_ensemble_is_tracked_predicts_exports_and_reruns(tmp_path, store):
    import mlflow.pyfunc

    overrides, store_override = (*write_tables(tmp_path), "sweep.trials=4", "launcher=inline"), f"store.dir={store}"
    stdout = run_cli("sweep", *overrides, store=store).stdout
    assert all(text in stdout for text in ("The best trial is", "The winner is an ensemble of trials"))
    result = pipeline.sweep(*overrides, store_override, quiet=True)
    starting_points = yaml.safe_load((CONF_DIRECTORY / "sweep/table.yaml").read_text())["start"]
    dropout_rates = [trial.params["model.dropout"] for trial in load_trial_records(store)]
    assert dropout_rates == [point["model.dropout"] for point in starting_points[:4]]
    assert sum(result.ensemble.values()) == pytest.approx(1, abs=1e-4)
    assert result.best.metrics["final/val_loss"] < result.trials["final/val_loss"].min()
    assert_sweep_consistent(store, {"trials": result.counts, "run_id": result.run_id}, 4)
    assert create_mlflow_client(store).get_run(result.best.run_id).data.tags["ensemble_of"] == result.run_id
    assert all(text in result.report.read_text() for text in ("An ensemble wins", "Gradient boosting"))

    predictions = pipeline.load_model("best", store_override).predict(TEST_ROWS)
    test_loss = result.best.metrics["final/test_loss"]
    assert log_loss(TEST_ROWS["y"], predictions["probability_True"]) == pytest.approx(test_loss, 1e-4)
    members = {
        number: pipeline.load_model(result.trials["run_id"][number], store_override) for number in result.ensemble
    }
    weighted_mean = sum(
        weight * members[number].predict(TEST_ROWS)["probability_True"] for number, weight in result.ensemble.items()
    )
    np.testing.assert_allclose(weighted_mean, predictions["probability_True"], atol=1e-5)
    exported = mlflow.pyfunc.load_model(pipeline.export("best", store_override, to=tmp_path / "model"))
    pd.testing.assert_frame_equal(exported.predict(TEST_ROWS), predictions, atol=1e-6)

    manifest_path = shutil.copy(pipeline.load_model("best", store_override).directory / "config.yaml", tmp_path)
    assert pipeline.rerun(manifest_path, f"store.dir={tmp_path}/other", "launcher=inline", quiet=True).identical

    refit = pipeline.rerun("best", store_override, "launcher=inline", "data.val_fraction=0", quiet=True)
    assert refit.metrics["final/test_loss"] == pytest.approx(test_loss, rel=0.35)


@pytest.mark.slow
def test_objective_may_be_f1_or_a_custom_metric(tmp_path, store, stub_trainer):
    store_override = f"store.dir={store}"
    overrides = (*write_tables(tmp_path), "sweep.trials=2", "sweep.ensemble=1", "launcher=inline", store_override)
    winner = pipeline.sweep(*overrides, "sweep.metric=f1", quiet=True).best
    predictions = pipeline.load_model("best", store_override).predict(TEST_ROWS)
    assert winner.metrics["final/test_f1"] == pytest.approx(f1_score(TEST_ROWS["y"], predictions["prediction"]))

    (tmp_path / "business.py").write_text(
        "def profit(targets, probabilities):\n    return ((3 * targets - 1) * (probabilities > 0.3)).mean()\n"
    )
    result = pipeline.sweep(*overrides, "sweep.metric=business.profit", config_dir=tmp_path, quiet=True)
    assert result.best.metrics["final/val_business.profit"] == result.trials["final/val_business.profit"].max()
    with pytest.raises(InputError, match="--trust-code"):
        pipeline.rerun("best", store_override)
    with pytest.raises(InputError, match="cannot be imported"):
        pipeline.sweep(*overrides, "sweep.metric=business.loss", config_dir=tmp_path)


@pytest.mark.slow
def test_summary_reports_when_gradient_boosting_beats_the_winner(tmp_path, store, stub_trainer):
    linear_overrides = ("sweep.trials=1", "model.depth=0", "model.embedding=0", "launcher=inline")
    stdout = run_cli("sweep", *write_tables(tmp_path), *linear_overrides, store=store).stdout
    assert "Gradient boosting on the same folds is better" in stdout
