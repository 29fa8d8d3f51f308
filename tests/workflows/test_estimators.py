"""The scikit-learn estimators: feature selection, the decision threshold, and pickles from an earlier release."""

import json
import pickle
import subprocess
import sys
import tarfile

import numpy as np
import pandas as pd
import pytest

import pipeline
from tests.support import REPOSITORY_ROOT

OVERRIDES = {"data.folds": 1, "launcher": "inline", "train.batch_size": 16, "model.width": 32}
# Nothing of `pipeline` is imported before the pickle is loaded, as in a user's program.
UNPICKLE_SCRIPT = """
import json, pickle, sys
from pathlib import Path

directory = Path(sys.argv[1])
estimator = pickle.loads((directory / "estimator.pickle").read_bytes())

from tests.workflows.test_estimators import summarize_estimator

print(json.dumps(summarize_estimator(estimator, directory / "inputs.csv")))
(directory / "repickled.pickle").write_bytes(pickle.dumps(estimator))
"""


def generate_regression_data():
    """Return 240 rows of a sequential feature and a random feature, and a target that depends on the first."""
    generator = np.random.default_rng(0)
    x = np.column_stack([np.arange(240), generator.normal(size=240)])
    return x, x[:, 0] / 60 + generator.normal(0, 0.4, 240)


def summarize_estimator(estimator, inputs_path):
    """Return, as JSON data, the predictions of `estimator` for the CSV file `inputs_path`, and its sweep's result."""
    inputs, result = pd.read_csv(inputs_path), estimator.result_
    trial = result.confirmation.winner.trial
    return {
        "labels": estimator.predict(inputs).tolist(),
        "probabilities": estimator.predict_proba(inputs)[:, 1].tolist(),
        "best": [result.best.number, result.best.run_id, result.best.metrics["final/epoch"]],
        "verdict": result.confirmation.verdict,
        "trial": [type(trial).__name__, trial.key.parent_id, trial.key.name, trial.epochs, trial.parameter_count],
        "config": trial.config.model_dump(mode="json"),
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The model does not use")
def test_sequential_array_column_is_used_as_feature(store):
    x, y = generate_regression_data()
    estimator = pipeline.SweepRegressor(1, refit=False, settings=OVERRIDES, store__dir=store)
    assert estimator.fit(x, y).score(x, y) > 0.8


def test_warning_names_each_excluded_frame_column(stub_trainer, store):
    x, y = generate_regression_data()
    frame = pd.DataFrame(x, columns=["step", " Net  size "]).assign(site=1, note=x[:, 1] ** 2)
    estimator = pipeline.SweepRegressor(1, refit=False, settings=OVERRIDES, store__dir=store, data__drop=["note"])
    with pytest.warns(UserWarning, match=r"column\(s\) step, site of X"):
        estimator.fit(frame, y)


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "fold_count"), [("f1", 1), ("f1", 2), ("auto", 1)])
def test_predict_uses_tuned_threshold_only_for_threshold_metric(stub_trainer, store, metric, fold_count):
    x, _ = generate_regression_data()
    labels = np.where(x[:, 1] + np.random.default_rng(1).normal(0, 1.5, 240) > 1.8, "rare", "common")
    overrides = OVERRIDES | {"sweep.metric": metric, "data.folds": fold_count, "store.dir": store}
    estimator = pickle.loads(pickle.dumps(pipeline.SweepClassifier(1, settings=overrides).fit(x, labels)))
    threshold = pipeline.load_model(estimator.run_id_, f"store.dir={store}").target.threshold
    assert (threshold is not None) == (metric == "f1")
    is_rare = estimator.predict_proba(x)[:, 1] > (threshold or 0.5)
    np.testing.assert_array_equal(estimator.predict(x), np.where(is_rare, "rare", "common"))
    assert metric != "f1" or (is_rare != estimator.predict_proba(x).argmax(1)).any()


def test_format_2_pickle_loads_predicts_and_can_be_pickled_again(tmp_path):
    with tarfile.open(REPOSITORY_ROOT / "tests/stores/format-2-estimator.tar.xz") as archive:
        archive.extractall(tmp_path)
    argv = [sys.executable, "-c", UNPICKLE_SCRIPT, tmp_path]
    summary = json.loads(subprocess.run(argv, cwd=REPOSITORY_ROOT, stdout=subprocess.PIPE, check=True).stdout)

    expected = pd.read_csv(tmp_path / "expected.csv")
    assert summary["labels"] == list(expected["label"])
    np.testing.assert_allclose(summary["probabilities"], expected["probability"], atol=1e-6)
    assert summary["best"] == [1, "e34f1b05af66417a80e2e7526a3677ef", 11]
    assert summary["verdict"].startswith("On 2 ")
    assert "trial 1 " in summary["verdict"]
    assert summary["trial"] == ["TrialRecord", "sweep-b086de7b3251", "trial-00001", 30, 1231]
    config = summary["config"]
    assert config["optimizer"] == {"name": "muon", "learning_rate": 0.03, "weight_decay": 0.7, "momentum": 0.9}
    assert (config["model"]["width"], config["data"]["reader"]) == (8, 2)
    assert (config["data"]["formats"], config["train"]["threshold"]) == ({}, None)  # keys that the pickle lacks

    repickled = pickle.loads((tmp_path / "repickled.pickle").read_bytes())
    assert summarize_estimator(repickled, tmp_path / "inputs.csv") == summary
