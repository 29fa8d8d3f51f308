"""`delete` and `clean`: under kills, on a full disk, and with data that Python calls have copied into the store."""

import functools
import itertools
import os
import shutil
import subprocess
from contextlib import suppress

import numpy as np
import pytest

import pipeline
from pipeline.orchestration.in_memory_inputs import open_request
from pipeline.orchestration.orphaned_state import remove_orphaned_state
from pipeline.run import load_data
from pipeline.store.record_types import RunKey, SingleRunRecord, SweepRecord
from pipeline.store.store import Store
from pipeline.system.files import write_text_atomically
from pipeline.tracking.tracker import Tracker
from pipeline.tracking.tracking_target import SyncState, TrackingTarget
from tests.search.support import build_sweep_spec, simulate_sweep
from tests.support import SWEEP_ARGUMENTS, assert_sweep_consistent, create_mlflow_client, load_trial_records, run_cli


class SimulatedKill(BaseException):
    """Ends a command without running its `except Exception` handlers."""


def kill_at_step(monkeypatch, step_index):
    """Raise SimulatedKill instead of the rename or removal with index `step_index`, and of each later one."""
    counter = itertools.count()

    def call_unless_killed(function, *arguments, **options):
        if next(counter) >= step_index:
            raise SimulatedKill
        return function(*arguments, **options)

    for name in ("rename", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, functools.partial(call_unless_killed, getattr(os, name)))


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())


def test_delete_is_atomic_under_a_kill_at_any_step(tmp_path, monkeypatch):
    original = Store.open(tmp_path / "original", create_missing=True)
    spec = build_sweep_spec(original.root, "sweep.trials=2", "train.stop_epoch=1")
    spec.write_to_store(original)
    sweep = SweepRecord(key=RunKey(spec.parent_id), name=spec.name, experiment="", config=spec.base_config)
    for record in (sweep, *simulate_sweep(original.root, spec, lambda _: 1)):
        original.records.save(record)
        write_text_atomically(original.paths.get_crash_log_path(record.key), "SIGKILL\n")
        for uri in (None, "http://127.0.0.1:1"):
            TrackingTarget(original, uri).write_sync_state(record.key, SyncState(run_id=record.key.name))
    monkeypatch.setattr(Tracker, "flush", lambda _: False)  # as if MLflow were down

    for step_index in itertools.count():
        store = Store(shutil.copytree(original.root, tmp_path / str(step_index)))
        is_complete = False
        with monkeypatch.context() as scoped_patch, suppress(SimulatedKill):
            kill_at_step(scoped_patch, step_index)
            is_complete = bool(run_cli("delete", spec.name, "--yes", store=store.root))
        if store.records.list_parent_ids():
            assert set(list_files(store.root)) >= set(list_files(original.root))
            continue
        with store.locks.hold_command_lock(spec.parent_id):  # as when a new sweep starts
            remove_orphaned_state(TrackingTarget(store, None), spec.parent_id)
        assert list_files(store.paths.get_work_path(spec.parent_id)) == ["command.lock"]
        assert not [*store.root.glob("records/*"), *store.root.glob(f"published/*/{spec.parent_id}")]
        assert list(TrackingTarget(store, None).list_pending_deletions()) == [spec.parent_id]
        if is_complete:
            break
    assert step_index > 10


@pytest.mark.parametrize(
    "tombstone_name", [".deleted-{parent_id}", ".deleted-1799999999000000000"], ids=["format 3", "format 2"]
)
def test_new_sweep_inherits_nothing_from_an_interrupted_delete(stub_sweep, copied_stub_store, tombstone_name):
    store, deleted_run_id = Store(copied_stub_store), stub_sweep.result.json["run_id"]
    (parent_id,) = store.records.list_parent_ids()
    tombstone_path = store.paths.get_run_directory(tombstone_name.format(parent_id=parent_id))
    store.paths.get_run_directory(parent_id).rename(tombstone_path)
    result = run_cli(*SWEEP_ARGUMENTS, "launcher=inline", "sweep.trials=1", "--json", store=store.root).json
    assert_sweep_consistent(store.root, result, 1)
    assert result["run_id"] != deleted_run_id
    if "parent_id" in tombstone_name:  # format 2 had deleted MLflow's runs by then
        assert create_mlflow_client(store.root).get_run(deleted_run_id).info.lifecycle_stage == "deleted"


def test_clean_completes_an_interrupted_delete(copied_stub_store):
    store = Store(copied_stub_store)
    store.cleanup.move_to_tombstone(*store.records.list_parent_ids())
    run_cli("clean", store=store.root)
    assert not create_mlflow_client(store.root).search_runs(["1"])
    patterns = ("records/*", "work/*/", "data/*", "artifacts/experiment/*", "published/local/*sweep*")
    assert not [path for pattern in patterns for path in store.root.glob(pattern)]


@pytest.fixture
def small_disk(tmp_path):
    """Return the mount point of a file system with 40 MB and 2000 inodes."""
    (mount_point := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=40m,nr_inodes=2000", "none", mount_point]
    if subprocess.run(command, capture_output=True, check=False).returncode:
        pytest.skip("mounting a small file system needs root")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def fill_disk(directory, resource):
    """Exhaust the `resource`, blocks or inodes, of the file system of `directory`."""
    with pytest.raises(OSError, match="No space left"), (directory / "filler").open("ab", buffering=0) as file:
        for index in itertools.count():
            (directory / str(index)).touch() if resource == "inodes" else file.write(bytes(2**16))


@pytest.mark.parametrize("resource", ["blocks", "inodes"])
def test_clean_and_delete_work_on_a_full_disk_in_a_moved_store_of_format_2(stub_sweep, small_disk, resource):
    store = shutil.copytree(stub_sweep.store, small_disk / "runs")
    (store / "store.json").write_text('{"format": 2, "id": "abc"}')
    fill_disk(small_disk, resource)
    run_cli("clean", "store.tracking_uri=http://127.0.0.1:1", store=store)
    assert not list(store.glob("data/*/"))

    fill_disk(small_disk, resource)
    assert run_cli("delete", "best", "--yes", store=store).stderr == ""
    assert not load_trial_records(store)
    assert not create_mlflow_client(store).search_runs(["1"])


def score_constant(targets, predictions):
    return 0


def store_run(store, name, seed, **overrides):
    """Store what a Python call does before training. Return the relative paths of its input and prepared arrays."""
    x = np.random.default_rng(seed).normal(size=(60, 2))
    with open_request([{"store.dir": store, **overrides}], x, x[:, 0] > 0) as request:
        config = request.compose_config().to_run_config()
        prepared = load_data(config.data, Store(store))
    config = config.model_copy(update={"data": prepared.data_config})
    Store(store).records.save(SingleRunRecord(key=RunKey(name), name=name, experiment="", config=config))
    return os.path.relpath(prepared.data_config.path, store), os.path.relpath(prepared.dataset.directory, store)


def test_delete_removes_only_unreferenced_data_and_code_from_a_moved_store(tmp_path, monkeypatch):
    monkeypatch.setattr(score_constant, "__module__", "__main__")  # as in a notebook
    store = tmp_path / "runs"
    shared_paths = store_run(store, "run-a", 0)
    assert store_run(store, "run-b", 0, **{"train.metric": score_constant}) == shared_paths
    unshared_paths = store_run(store, "run-c", 1)
    (store / "code/helpers.py").touch()
    store = store.rename(tmp_path / "moved")

    run_cli("delete", "run-a/main", "--yes", store=store)
    assert all((store / path).exists() for path in (*shared_paths, *unshared_paths))
    assert len(list_files(store / "code")) == 2
    run_cli("delete", "run-b/main", "--yes", store=store)
    assert [(store / path).exists() for path in (*shared_paths, *unshared_paths)] == [False, False, True, True]
    assert list_files(store / "code") == ["helpers.py"]
    run_cli("clean", store=store)
    assert [(store / path).exists() for path in unshared_paths] == [True, False]


def test_input_without_a_record_is_kept_until_its_call_returns(store, monkeypatch):
    def delete_and_clean(request, quiet):
        assert "another command is using" in run_cli("delete", "run-a/main", "--yes", store=store).stdout
        assert "Another command is using" in run_cli("clean", store=store, expected_exit_code=1).stderr
        assert len(list_files(store / "inputs")) == 2

    store_run(store, "run-a", 0)
    monkeypatch.setattr("pipeline.api.train_single_run", delete_and_clean)
    pipeline.train({"store.dir": store}, data=np.eye(4), target=np.arange(4))
    run_cli("clean", store=store)
    assert not [*store.glob("inputs/*"), *store.glob("data/*")]


def test_user_files_in_the_store_directories_are_kept(store):
    store_run(store, "run-a", 0)
    paths = [store / name for name in ("data/raw/t.csv", "data/.gitignore", "inputs/raw/t.csv", "work/notes/.git/HEAD")]
    for path in paths:
        write_text_atomically(path, "")
    run_cli("delete", "run-a/main", "--yes", store=store)
    run_cli("clean", store=store)
    assert all(path.exists() for path in paths)


def test_delete_keeps_all_data_while_another_record_is_corrupt(store):
    paths = store_run(store, "run-a", 0)
    store_run(store, "run-b", 0)
    (store / "records/run-b/main/record.json").write_text("")
    assert "record.json is corrupt" in run_cli("delete", "run-a/main", "--yes", store=store).stdout
    assert all((store / path).exists() for path in paths)
