"""The `sweep` command end to end: its output, what it logs to MLflow, extending it, and its time budget."""

import io
import json
import os
import pty
import shlex
import shutil
import subprocess
import time

import numpy as np
import pandas as pd
import pytest
import yaml

import pipeline
from pipeline.data.readers.builtin_datasets import load_bundled_dataset
from pipeline.search.study import SweepStudy
from pipeline.search.sweep_spec import SweepSpec
from pipeline.store.record_types import RunKey, format_state_counts
from pipeline.store.store import Store
from tests.stub_backend import EPOCH_SECONDS_VARIABLE
from tests.support import (
    SWEEP_ARGUMENTS,
    assert_sweep_consistent,
    build_argv,
    create_mlflow_client,
    list_child_runs,
    load_trial_records,
    run_cli,
    wait_until,
)


def test_sweep_prints_json_on_stdout_and_plain_progress_on_stderr(completed_sweep):
    store, result, stderr = completed_sweep.store, completed_sweep.result.json, completed_sweep.result.stderr
    assert result.keys() == {"sweep", "run_id", "epochs", "report", "config", "trials", "best"}
    assert result["best"].keys() == {"run_id", "params", "metrics", "model_uri"}
    assert result["trials"]["pruned"] > 0
    assert result["epochs"] == sum(len(trial.curves["val/loss"]) - 1 for trial in load_trial_records(store))
    assert result["best"]["metrics"]["final/test_accuracy"] > 0.95
    assert all(line.startswith(("Data: ", "Starting", "[")) for line in stderr.splitlines()), stderr
    assert "\x1b" not in stderr
    assert_sweep_consistent(store, result, 12)


def test_mlflow_has_the_documented_params_metrics_tags_and_artifacts(completed_sweep):
    client, winner = create_mlflow_client(completed_sweep.store), completed_sweep.result.json["best"]

    def list_artifact_names(run_id):
        return {artifact.path for artifact in client.list_artifacts(run_id)}

    run = client.get_run(winner["run_id"])
    assert client.get_experiment(run.info.experiment_id).name == "digits"
    trial_number, activation = run.data.tags["trial.number"], winner["params"]["model.activation"]
    assert run.info.run_name.startswith(f"★ winner: #{trial_number} {activation} width=")
    assert run.data.params.items() >= {key: str(value) for key, value in winner["params"].items()}.items()
    assert run.data.params["train.batch_size"] == "32"
    assert run.data.metrics.items() >= winner["metrics"].items()
    curve_keys = {f"{split}/{name}" for split in ("train", "val") for name in ("loss", "accuracy")}
    final_keys = {f"final/{split}_{name}" for split in ("train", "val", "test") for name in ("loss", "accuracy")}
    stage_keys = {f"seconds/{stage}" for stage in ("download", "prepare", "train", "evaluate", "plot")}
    assert run.data.metrics.keys() >= {"final/epoch", *curve_keys, *final_keys, *stage_keys}
    for trial_run in list_child_runs(client, completed_sweep.result.json["run_id"]):
        names, state = list_artifact_names(trial_run.info.run_id), trial_run.data.tags["trial.state"]
        assert names >= {"config.yaml", "environment.json"}
        assert (" pruned: " in trial_run.info.run_name) == (state == "pruned")
        assert len(trial_run.data.tags["weights_sha256"]) == 64
        assert (state == "complete") == (names >= {"model.keras", "curves.png", "summary.txt", "evaluation.json"})
    assert list_artifact_names(winner["run_id"]) >= {"confusion.png", "mistakes.png", "layers.png"}


def test_finished_sweep_prints_its_summary_and_the_suggested_command_extends_it(stub_sweep, copied_stub_store):
    original, client = stub_sweep.result.json, create_mlflow_client(copied_stub_store)
    repeated = run_cli(*SWEEP_ARGUMENTS, "launcher=inline", store=copied_stub_store)
    assert "already has its 12 trials" in repeated.stderr
    for expected_text in ("Top five", "training", "validation", "test", " ui ", f"rerun {original['best']['run_id']}"):
        assert expected_text in repeated.stdout
    assert len(client.get_metric_history(original["run_id"], "final/test_loss")) == 1

    _, *suggested_arguments = shlex.split(repeated.stdout.rpartition("Search further:")[2])
    extended = run_cli(*suggested_arguments, "--json").json
    assert extended["run_id"] == original["run_id"]
    assert_sweep_consistent(copied_stub_store, extended, 24)
    runs, winner_id = list_child_runs(client, extended["run_id"]), extended["best"]["run_id"]
    ranks = sorted((run.data.tags["trial.rank"], run.info.run_id) for run in runs if "trial.rank" in run.data.tags)
    assert [rank for rank, _ in ranks] == list("12345")
    assert ranks[0][1] == winner_id
    assert [run.info.run_id for run in runs if "winner" in run.info.run_name] == [winner_id]
    sweep_data = client.get_run(extended["run_id"]).data
    assert f"Trials: {format_state_counts(extended['trials'])}" in sweep_data.tags["mlflow.note.content"]
    assert sweep_data.metrics.items() >= extended["best"]["metrics"].items()


@pytest.mark.slow
def test_sweep_on_one_worker_is_deterministic_and_independent_of_the_test_labels(completed_sweep, store, tmp_path):
    def summarize_trials(store_directory):
        trials = load_trial_records(store_directory)
        return [(trial.params, trial.state, trial.curves, trial.weights_sha256) for trial in trials]

    arrays = load_bundled_dataset("digits")
    np.savez(tmp_path / "digits.npz", **arrays | {"y_test": np.roll(arrays["y_test"], 1)})
    data_overrides = ("data=npz", "data.scale=pixels", f"data.path={tmp_path}/digits.npz")
    result = pipeline.sweep(*SWEEP_ARGUMENTS[1:], *data_overrides, "launcher=inline", f"store.dir={store}", quiet=True)
    assert summarize_trials(store) == summarize_trials(completed_sweep.store)
    assert result.best.params == completed_sweep.result.json["best"]["params"]
    assert result.best.metrics["final/test_accuracy"] < 0.3
    assert result.trials.loc[result.best.number, "model.width"] == result.best.params["model.width"]


@pytest.mark.slow
def test_grid_over_seeds_from_a_config_file_gives_a_row_per_configuration(store, tmp_path, stub_trainer):
    def read_trial_table(*flags):
        return pd.read_csv(io.StringIO(run_cli("trials", "best", *flags, store=store).stdout))

    config_path = tmp_path / "paper.yaml"
    config_path.write_text(
        "data: {folds: 1}\noptimizer: {learning_rate: 1e-2}\ntrain: {stop_epoch: 2}\nsweep: {sampler: grid}\n"
    )
    grid = ("model.width=8,16", "model.activation=relu,tanh", "seed=0,1,2")
    result = run_cli("sweep", "--config", config_path, *grid, "launcher=inline", "--json", store=store).json
    trials, means = read_trial_table(), read_trial_table("--over-seeds")
    assert list(trials["state"]) == ["complete"] * 12
    expected = trials.groupby(["model.activation", "model.width"])["final/val_loss"].agg(["mean", "std", "count"])
    expected = expected.sort_values("mean").reset_index()
    columns = ["model.activation", "model.width", "final/val_loss_mean", "final/val_loss_std", "count"]
    pd.testing.assert_frame_equal(means[columns], expected.set_axis(columns, axis=1))
    assert result["best"]["params"] == dict(means.loc[0, columns[:2]]) | {"seed": 0}
    assert f"{expected['mean'][0]:.4g} ± {expected['std'][0]:.4g}" in (store / result["report"]).read_text()


@pytest.mark.slow
def test_deadline_outlives_its_command_and_is_renewed_once_the_sweep_has_finished(copied_stub_store):
    store = Store(copied_stub_store)
    (parent_id,) = store.records.list_parent_ids()
    study = SweepStudy(store, SweepSpec.from_store(store, parent_id))
    study.set_budget(14, timeout=0.5)
    time.sleep(0.6)  # a longer delay changes nothing
    assert study.can_start_trial()  # the countdown starts with a trial
    with study.claim_trial() as trial:
        wait_until(study.is_timed_out)
        study.set_budget(14, timeout=0.5, is_resuming=True)  # as a command does that attaches to running jobs
        assert not study.can_start_trial()
        trial.record.mark_finished("failed", "for this test")
        store.records.save(trial.record)
        trial.report_result()
    store.records.save(store.records.load(RunKey(parent_id)).model_copy(update={"state": "running"}))
    other_directory = shutil.copytree(store.root, store.root.with_name("other"))
    for directory, max_count, min_count in ((store.root, 14, 13), (store.root, 14, 14), (other_directory, 15, 14)):
        overrides = (f"sweep.trials={max_count}", "sweep.timeout=0.5", "launcher=inline")
        result = run_cli(*SWEEP_ARGUMENTS, *overrides, "--json", store=directory)
        assert min_count <= sum(result.json["trials"].values()) <= max_count
        assert ("ran out of time with 13 trials" in result.stderr) == (min_count == 13)


@pytest.mark.slow
def test_timeout_ends_a_sweep_with_live_progress_bars_on_a_terminal(store, stub_trainer):
    controller_fd, terminal_fd = pty.openpty()
    argv = build_argv("sweep", "data.folds=1", "sweep.timeout=4", "launcher=inline", "--json", store=store)
    environment = os.environ | {"TERM": "xterm", EPOCH_SECONDS_VARIABLE: "0.01"}
    process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=terminal_fd, env=environment)
    os.close(terminal_fd)
    terminal_output = b""
    with os.fdopen(controller_fd, "rb", buffering=0) as controller, pytest.raises(OSError, match="Input/output"):
        while True:
            terminal_output += controller.read(4096)
    result = json.loads(process.communicate()[0])
    assert b"/?" in terminal_output  # only the time budget limits the number of trials
    assert b"\x1b[" in terminal_output
    assert b" at epoch" not in terminal_output
    assert_sweep_consistent(store, result, len(load_trial_records(store)))


def test_list_shows_sweeps_and_trials(stub_sweep):
    assert stub_sweep.result.json["sweep"] in run_cli("list", store=stub_sweep.store).stdout
    assert len(run_cli("list", "best", "--json", store=stub_sweep.store).json["runs"]) == 12


def test_store_or_manifest_with_a_newer_format_is_rejected_with_its_path(copied_stub_store, tmp_path):
    store, manifest_path = copied_stub_store, tmp_path / "config.yaml"
    manifest = yaml.safe_load(next(store.glob("records/*/trial-00000/config.yaml")).read_text())
    manifest_path.write_text(yaml.safe_dump(manifest | {"format": 4}))
    assert "config.yaml has format 4" in run_cli("rerun", manifest_path, store=store, expected_exit_code=2).stderr
    (store / "store.json").write_text('{"format": 4}')
    assert f"{store} has format 4" in run_cli("list", store=store, expected_exit_code=2).stderr
