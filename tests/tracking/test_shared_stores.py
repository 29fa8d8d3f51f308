"""Stores and databases that other people use too: their schemas, edits and permissions, passwords, and deletion."""

import re
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
import requests

import pipeline
from tests.support import (
    SWEEP_ARGUMENTS,
    build_argv,
    count_finished_trials,
    create_mlflow_client,
    is_process_alive,
    list_child_pids,
    run_cli,
    start_cli_process,
    wait_for_exit,
    wait_until,
)
from tests.tracking.schema_versions import create_outdated_database

DESCRIPTION_TAG = "mlflow.note.content"


@pytest.fixture
def closed_address():
    """Return HOST:PORT of a loopback socket that is reserved for the test and accepts no connection."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved_socket.getsockname()[1]}"


@pytest.fixture
def read_only_store(copied_store):
    """Return a read-only copy of the store that TensorFlow trained."""
    mount_argv = ["mount", "--bind", "-o", "ro", copied_store, copied_store]
    if subprocess.run(mount_argv, capture_output=True, check=False).returncode:
        subprocess.run(["chmod", "-R", "a-w", copied_store], check=True)  # effective for every user but root
    yield copied_store
    subprocess.run(["umount", "--lazy", copied_store], capture_output=True, check=False)
    subprocess.run(["chmod", "-R", "u+w", copied_store], check=True)


def test_outdated_external_database_is_rejected_and_unchanged(store, tmp_path):
    database_path = tmp_path / "team.db"
    uri = f"sqlite:///{database_path}"
    schema_version, original_content = create_outdated_database(uri), database_path.read_bytes()
    for command in ("train", "ui"):
        stderr = run_cli(command, f"store.tracking_uri={uri}", store=store, expected_exit_code=2).stderr
        assert re.search(rf"schema version {schema_version}, and densesweep's MLflow 3\.\S+ needs \w+", stderr)
    assert database_path.read_bytes() == original_content


@pytest.mark.parametrize(
    "argument_template",
    [
        "store.tracking_uri=postgres:/me:hunter2@{address}/mlflow",
        "store.tracking_uri=me:hunter2@{address}/mlflow",
        "store.tracking_uri=http://me:hunter2/x@{address}",
        "store.tracking_uri=http://me:hunter2#x@{address}",
        "store.tracking_uri=http://me:hunter2",
        "store.tracking_uri=postgresql://me:x@hunter2@{address}/mlflow",
        "store.tracking_uri=postgresql://me:hunter2",
        "store.tracking_url=http://me:my hunter2@{address}",
        "--tracking=me:hunter2@{address}",
        "http//me:hunter2@{address}",
        "data.path=htps:/me:hunter2@{address}/t.npz",
    ],
)
def test_malformed_uri_is_rejected_without_printing_its_password(store, closed_address, argument_template):
    argument = argument_template.format(address=closed_address)
    assert "hunter2" not in run_cli("train", "data=npz", argument, store=store, expected_exit_code=2).stderr


def test_databricks_uri_is_rejected_before_store_is_created(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    assert "not supported" in run_cli("sweep", store=store, expected_exit_code=2).stderr
    assert not store.exists()


def test_sync_preserves_user_edits_of_descriptions(stub_sweep, copied_stub_store):
    client = create_mlflow_client(copied_stub_store)
    sweep_run_id, winner_run_id = stub_sweep.result.json["run_id"], stub_sweep.result.json["best"]["run_id"]

    def get_tag(run_id, key):
        return client.get_run(run_id).data.tags[key]

    client.set_tag(sweep_run_id, DESCRIPTION_TAG, f"For the paper.\n\n{get_tag(sweep_run_id, DESCRIPTION_TAG)}")
    client.set_tag(winner_run_id, DESCRIPTION_TAG, "All my own words.")
    winner_number = int(get_tag(winner_run_id, "trial.number"))
    next(copied_stub_store.glob(f"records/*/trial-{winner_number:05}/layers.png")).unlink()  # so that it is resynced
    result = run_cli(*SWEEP_ARGUMENTS, "sweep.trials=13", "launcher=inline", "--json", store=copied_stub_store)
    state_counts, sweep_description = result.json["trials"], get_tag(sweep_run_id, DESCRIPTION_TAG)
    assert sweep_description.startswith("For the paper.\n\n[Report]")
    assert f"{state_counts['complete']} complete, {state_counts['pruned']} pruned" in sweep_description
    assert get_tag(winner_run_id, DESCRIPTION_TAG) == "All my own words."


def test_sweep_deleted_in_mlflow_is_not_recreated_by_report_or_plot(stub_sweep, copied_stub_store):
    client = create_mlflow_client(copied_stub_store)
    client.delete_run(stub_sweep.result.json["run_id"])
    for command in ("report", "plot"):
        run_cli(command, "best", store=copied_stub_store)
    assert not client.search_runs(["1"], "tags.`densesweep.kind` = 'sweep'")


@pytest.mark.slow
def test_read_only_store_supports_list_predict_and_export_but_not_sweep(read_only_store, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((2, 8, 8)))
    assert run_cli("list", store=read_only_store).stderr == ""
    assert run_cli("predict", "best", tmp_path / "x.npy", store=read_only_store).stderr == ""
    run_cli("export", "best", "--to", tmp_path / "model", store=read_only_store)
    assert "cannot be written" in run_cli(*SWEEP_ARGUMENTS, store=read_only_store, expected_exit_code=2).stderr


@pytest.mark.slow
def test_ui_of_read_only_store_requires_token_and_exits_with_its_parent(completed_sweep, read_only_store):
    winner_run_id = completed_sweep.result.json["best"]["run_id"]
    process = start_cli_process("ui", "--port=0", store=read_only_store)
    try:
        login_url = process.stdout.readline().partition(":")[2].strip()
        base_url, token = re.match(r"(.*)/\?token=([\w-]{32})#", login_url).groups()
        artifact_url = f"{base_url}/get-artifact?path=summary.txt&run_id={winner_run_id}"
        for url in (base_url, artifact_url, f"{base_url}/?token=wrong", f"{base_url}/health"):
            assert requests.get(url).status_code == 401
        assert requests.post(f"{base_url}/api/2.0/mlflow/runs/delete", json={}).status_code == 401
        with requests.Session() as session:
            assert session.get(login_url).ok
            assert "parameters" in session.get(artifact_url).text
        assert requests.get(artifact_url, headers={"Authorization": f"Bearer {token}"}).ok
        (server_pid,) = list_child_pids(process.pid)
        assert token not in Path(f"/proc/{server_pid}/cmdline").read_text()
    finally:
        process.kill()
        process.communicate()
    wait_until(lambda: not is_process_alive(server_pid))


@pytest.mark.slow
def test_running_local_sweep_blocks_delete_and_clean_until_cancelled(stub_trainer, store):
    process = start_cli_process(*SWEEP_ARGUMENTS, "sweep.trials=5000", store=store)
    try:
        wait_until(lambda: count_finished_trials(store))
        assert "is in use" in run_cli("delete", "best", "--yes", store=store, expected_exit_code=1).stderr
        assert "is in use" in run_cli("clean", store=store, expected_exit_code=1).stderr
        assert "Stopped" in run_cli("cancel", "best", store=store).stdout
        assert "was cancelled" in wait_for_exit(process, 1).stderr
    finally:
        process.kill()


def test_delete_without_confirmation_deletes_nothing(copied_stub_store):
    argv = build_argv("delete", "best", store=copied_stub_store)
    process = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    assert process.returncode == 2
    assert "with its 12 trials" in process.stdout
    assert count_finished_trials(copied_stub_store) == 12


def test_delete_rejects_single_trial_of_sweep(stub_sweep, copied_stub_store):
    winner_run_id = stub_sweep.result.json["best"]["run_id"]
    result = run_cli("delete", winner_run_id, "--yes", store=copied_stub_store, expected_exit_code=2)
    assert "part of a sweep" in result.stderr


def test_delete_removes_sweep_from_store_and_mlflow_once_unregistered(copied_stub_store):
    store, client = copied_stub_store, create_mlflow_client(copied_stub_store)
    pipeline.export("best", f"store.dir={store}", register="live")
    assert "registered model live" in run_cli("delete", "best", "--yes", store=store, expected_exit_code=1).stderr

    client.delete_registered_model("live")
    assert re.search(r"freed \d+\.\d MB", run_cli("delete", "best", "--yes", store=store).stdout)
    assert not client.search_runs(["1"])
    assert not [*store.glob("records/*"), *store.glob("artifacts/experiment/*"), *store.glob("work/sweep*")]


def test_clean_removes_prepared_arrays_unless_their_source_is_missing(copied_stub_store, tmp_path):
    data_path, overrides = tmp_path / "t.npz", (f"store.dir={copied_stub_store}", "launcher=inline")
    np.savez(data_path, x=np.arange(200.0)[:, None], y=np.arange(200) % 2)
    run = pipeline.train("data=npz", f"data.path={data_path}", "train.stop_epoch=1", *overrides, quiet=True)
    data_path.unlink()
    assert "t.npz is missing" in run_cli("clean", store=copied_stub_store).stdout
    assert [path.name[:3] for path in copied_stub_store.glob("data/*/")] == ["npz"]
    for run_name in (run.run_id, "best"):
        assert pipeline.rerun(run_name, *overrides, quiet=True).identical
