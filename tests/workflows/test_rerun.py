"""`rerun` and `refit` of a single run."""

import json
import shutil

import numpy as np
import pytest
import yaml

import pipeline
from pipeline.config import compose
from pipeline.data.readers.builtin_datasets import load_bundled_dataset
from pipeline.errors import InputError
from tests.support import USER_CONF_DIRECTORY, create_mlflow_client, list_child_runs, run_cli, run_cli_subprocess


def get_winner_directory(store, sweep):
    """Return the run directory of the winner of the `CompletedSweep` `sweep`, in `store`, which may be a copy."""
    tags = create_mlflow_client(sweep.store).get_run(sweep.result.json["best"]["run_id"]).data.tags
    return next(store.glob(f"records/*/trial-{int(tags['trial.number']):05}"))


def test_pruned_trial_reruns_identically_after_the_defaults_have_changed(
    completed_sweep, copied_store, monkeypatch, tmp_path
):
    conf_directory = shutil.copytree(compose.CONF_DIRECTORY, tmp_path / "conf")
    for path, old_text, new_text in (
        (conf_directory / "config.yaml", "average_weights: true", "average_weights: false"),
        (conf_directory / "optimizer/adam.yaml", "beta_1: 0.9", "beta_1: 0.5"),
    ):
        assert old_text in path.read_text()
        path.write_text(path.read_text().replace(old_text, new_text))
    monkeypatch.setattr(compose, "CONF_DIRECTORY", conf_directory)
    client = create_mlflow_client(copied_store)
    trial_runs = list_child_runs(client, completed_sweep.result.json["run_id"])
    pruned = next(run for run in trial_runs if run.data.tags["trial.state"] == "pruned")
    result = pipeline.rerun(pruned.info.run_id[:8], f"store.dir={copied_store}", "launcher=inline", quiet=True)
    assert (result.identical, result.changes) == (True, [])
    assert result.weights_sha256 == pruned.data.tags["weights_sha256"]
    assert result.epochs == int(pruned.data.params["train.halt_epoch"]) < int(pruned.data.params["train.stop_epoch"])
    tags = client.get_run(result.run_id).data.tags
    assert tags["rerun_of"] == pruned.info.run_id
    assert "trial.number" not in tags


@pytest.mark.slow
def test_manifest_alone_reruns_identically_in_a_new_store_under_other_environment_variables(
    completed_sweep, store, tmp_path
):
    manifest_path = shutil.copy(get_winner_directory(completed_sweep.store, completed_sweep) / "config.yaml", tmp_path)
    environment = {"TF_ENABLE_ONEDNN_OPTS": "0", "OMP_NUM_THREADS": "2"}
    result = run_cli_subprocess("rerun", manifest_path, "--json", store=store, env=environment).json
    assert result["identical"] is True
    assert result["metrics"] == completed_sweep.result.json["best"]["metrics"]


def test_edited_manifest_is_reported_with_its_differences_and_changes(stub_sweep, copied_stub_store):
    manifest_path = get_winner_directory(copied_stub_store, stub_sweep) / "config.yaml"
    manifest = yaml.safe_load(manifest_path.read_text())
    manifest["optimizer"]["learning_rate"] *= 1.5
    manifest["outcome"]["environment"]["tensorflow"] = "1.15"
    manifest_path.write_text(yaml.safe_dump(manifest))
    stdout = run_cli("rerun", "best", "launcher=inline", store=copied_stub_store, expected_exit_code=1).stdout
    for expected_text in ("different:", "curves differ", "final/test_loss was", "tensorflow was 1.15"):
        assert expected_text in stdout


@pytest.mark.parametrize("edited_copy", ["record", "MLflow"])
def test_edited_results_are_reported_as_different(stub_sweep, copied_stub_store, edited_copy):
    if edited_copy == "record":
        record_path = get_winner_directory(copied_stub_store, stub_sweep) / "record.json"
        record = json.loads(record_path.read_text())
        record["curves"]["val/loss"][1] += 1e-9
        record_path.write_text(json.dumps(record))
    else:
        run_id = stub_sweep.result.json["best"]["run_id"]
        create_mlflow_client(copied_stub_store).set_tag(run_id, "weights_sha256", "0" * 64)
    result = pipeline.rerun("best", f"store.dir={copied_stub_store}", "launcher=inline", quiet=True)
    assert not result.identical
    assert edited_copy in result.differences[0]


def test_changed_data_is_rejected_and_moved_data_is_accepted(store, tmp_path, stub_trainer):
    x, data_path = np.random.default_rng(0).normal(size=(200, 3)), tmp_path / "original.npz"
    location = (f"store.dir={store}", "launcher=inline")
    np.savez(data_path, x=x, y=x.argmax(1))
    run_id = pipeline.train("data=npz", f"data.path={data_path}", "train.keep=best", *location, quiet=True).run_id
    moved_path = shutil.copy(data_path, tmp_path / "moved.npz")
    np.savez(data_path, x=x + 1e-9, y=x.argmax(1))
    with pytest.raises(InputError, match="The data has changed"):
        pipeline.rerun(run_id, *location, quiet=True)
    assert pipeline.rerun(run_id, f"data.path={moved_path}", *location, quiet=True).identical


def test_rerun_with_zero_val_fraction_trains_on_the_validation_rows_too(copied_stub_store):
    result = run_cli("rerun", "best", "data.val_fraction=0", "launcher=inline", "--json", store=copied_stub_store).json
    assert result["identical"] is False
    assert "final/val_loss" not in result["metrics"]
    assert "1,438 training rows" in next(copied_stub_store.glob("records/run-*/main/summary.txt")).read_text()


def test_refit_after_clean_keeps_the_fold_count_of_moved_data(store, tmp_path, stub_trainer):
    x, data_path = np.random.default_rng(0).normal(size=(100, 3)), tmp_path / "original.npz"
    location = (f"store.dir={store}", "launcher=inline")
    np.savez(data_path, x=x, y=x.argmax(1))
    run = pipeline.train("data=npz", f"data.path={data_path}", "train.stop_epoch=1", *location, quiet=True)
    run_cli("clean", store=store)
    moved_path = data_path.rename(tmp_path / "moved.npz")
    refit = pipeline.refit(run.run_id, f"data.path={moved_path}", *location, quiet=True)
    assert all("5 networks" in (result.folder / "summary.txt").read_text() for result in (run, refit))


@pytest.mark.slow
def test_custom_convolutional_model_is_swept_and_needs_trust_code_to_run_again(store):
    store_override, options = f"store.dir={store}", {"config_dir": USER_CONF_DIRECTORY, "quiet": True}
    overrides = ["model=conv", "model.filters=2,8", "train.stop_epoch=4", "optimizer.learning_rate=0.01"]
    result = pipeline.sweep(*overrides, "sweep.trials=3", "launcher.workers=1", store_override, **options)
    assert result.best.params.keys() == {"model.filters", "model.activation"}
    assert result.best.metrics["final/test_accuracy"] > 0.9
    for command in (["rerun", "best"], ["confirm", "best"], ["worker", "best"], ["predict", "best", "x.npy"]):
        assert "--trust-code" in run_cli(*command, store=store, expected_exit_code=2).stderr
    assert pipeline.rerun("best", store_override, trust_code=True, **options).identical

    digits = load_bundled_dataset("digits")
    predictions = pipeline.load_model("best", store_override, trust_code=True).predict(digits["x_test"])
    assert (predictions["prediction"] == digits["y_test"]).mean() == result.best.metrics["final/test_accuracy"]
    with pytest.raises(InputError, match="Did you mean filters"):
        pipeline.train("model=conv", "model.filter=3", store_override, **options)
