"""`launcher=inline`, which trains in the calling process."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import pipeline
from pipeline.errors import DensesweepError, InputError
from pipeline.search.study import SweepStudy
from pipeline.search.sweep_spec import SweepSpec
from pipeline.store.store import Store
from pipeline.workflows.cancel import cancel_run
from tests.stub_backend import EPOCH_SECONDS_VARIABLE
from tests.support import load_trial_records, run_cli, run_cli_subprocess, wait_until

SHORT_RUN_OVERRIDES = ("data.folds=1", "train.stop_epoch=2")
PID_RECORDING_MODEL_SOURCE = """
import os
from pathlib import Path


def build_model(input_shape, outputs):
    import keras

    Path({pid_path!r}).write_text(str(os.getpid()))
    return keras.Sequential([keras.Input(input_shape), keras.layers.Flatten(), keras.layers.Dense(outputs)])
"""


@pytest.mark.slow
def test_weights_in_a_fresh_process_equal_those_of_the_local_launcher(store):
    arguments = ("train", *SHORT_RUN_OVERRIDES, "model.dropout=0.1", "--json")
    expected = run_cli(*arguments, "launcher=local", store=store).json
    actual = run_cli_subprocess(*arguments, "launcher=inline", store=store).json
    assert actual["run_id"] != expected["run_id"]
    assert len(actual["weights_sha256"]) == 64
    assert (actual["weights_sha256"], actual["metrics"]) == (expected["weights_sha256"], expected["metrics"])


@pytest.mark.slow
def test_custom_model_is_built_in_the_calling_process(store, tmp_path):
    pid_path = tmp_path / "pid"
    (tmp_path / "pid_model.py").write_text(PID_RECORDING_MODEL_SOURCE.format(pid_path=str(pid_path)))
    overrides = ("model._target_=pid_model.build_model", *SHORT_RUN_OVERRIDES, "launcher=inline", f"store.dir={store}")
    assert pipeline.train(*overrides, config_dir=tmp_path, quiet=True).state == "complete"
    assert pid_path.read_text() == str(os.getpid())


def test_environment_variables_are_restored_after_training(store, stub_trainer, monkeypatch):
    import mlflow  # noqa: F401 - importing it sets variables of its own

    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")  # which a worker overrides
    expected = dict(os.environ)
    pipeline.train(*SHORT_RUN_OVERRIDES, "launcher=inline", f"store.dir={store}", quiet=True)
    assert dict(os.environ) == expected


def test_cancel_interrupts_a_trial_without_marking_it_failed(store, stub_trainer, monkeypatch):
    def cancel_running_trial():
        (trial,) = wait_until(lambda: [trial for trial in load_trial_records(store) if trial.curves])
        return cancel_run(Store(store), trial.parent_id)

    monkeypatch.setenv(EPOCH_SECONDS_VARIABLE, "0.01")
    overrides = ("data.folds=1", "sweep.trials=1", "train.stop_epoch=100000", "train.patience=null")
    with ThreadPoolExecutor(1) as executor:
        cancellation = executor.submit(cancel_running_trial)
        with pytest.raises(DensesweepError, match="was cancelled"):
            pipeline.sweep(*overrides, "launcher=inline", f"store.dir={store}", quiet=True)
    assert cancellation.result() == (True, 0)
    assert [(trial.state, trial.error) for trial in load_trial_records(store)] == [("running", None)]
    assert "DENSESWEEP_CODE_DIRS" not in os.environ


def test_trial_timeout_is_rejected(store, stub_trainer):
    with pytest.raises(InputError, match=r"sweep\.trial_timeout needs launcher=local"):
        pipeline.sweep("data.folds=1", "sweep.trial_timeout=60", "launcher=inline", f"store.dir={store}", quiet=True)
    assert not store.exists()


def test_metric_that_is_edited_between_calls_is_imported_again(store, stub_trainer, tmp_path):
    for score in (1, 22):
        (tmp_path / "edited_metric.py").write_text(f"def score(y_true, y_pred):\n    return {score}\n")
        overrides = ("train.metric=edited_metric.score", *SHORT_RUN_OVERRIDES, "launcher=inline", f"store.dir={store}")
        result = pipeline.train(*overrides, config_dir=tmp_path, quiet=True)
        assert result.metrics["final/test_edited_metric.score"] == pytest.approx(score)


def test_worker_is_rejected_for_a_stored_sweep_with_a_trial_timeout(store, stub_trainer):
    run_cli("sweep", *SHORT_RUN_OVERRIDES, "sweep.trials=1", "sweep.trial_timeout=600", store=store)
    (parent_id,) = Store(store).records.list_parent_ids()
    SweepStudy(Store(store), SweepSpec.from_store(Store(store), parent_id)).set_budget(2)
    stderr = run_cli("worker", "best", "launcher=inline", store=store, expected_exit_code=2).stderr
    assert "sweep.trial_timeout needs launcher=local" in stderr
