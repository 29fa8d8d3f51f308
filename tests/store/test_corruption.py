"""Detecting and repairing stored files that a power failure has corrupted."""

import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest

import pipeline
from benchmarks.damage import run_corruption_cases
from pipeline.config.compose import ConfigRequest
from pipeline.data.readers import arrays
from pipeline.errors import CorruptFileError, InputError
from pipeline.run import load_data
from pipeline.store.record_types import RunKey, SingleRunRecord
from pipeline.store.store import Store
from tests.support import (
    SWEEP_ARGUMENTS,
    assert_sweep_consistent,
    load_trial_records,
    prepare_config_and_dataset,
    run_cli,
)


def zero_middle_half(path):
    content = path.read_bytes()
    start, length = len(content) // 4, len(content) // 2
    path.write_bytes(content[:start] + bytes(length) + content[start + length :])


@pytest.mark.slow
def test_random_corruption_gives_unchanged_results_or_a_clear_error(tmp_path, stub_trainer):
    outcome_counts, _ = run_corruption_cases(tmp_path, case_count=10, seed=1, launcher_override="launcher=inline")
    assert sum(outcome_counts.values()) == 10


def test_corrupt_prepared_arrays_are_rebuilt_or_rejected(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.random.default_rng(0).normal(size=(300, 4)), y=np.arange(300) % 2)
    config, dataset = prepare_config_and_dataset(tmp_path, "data=npz", f"data.path={tmp_path}/t.npz")
    path, messages = max(dataset.directory.glob("x*.npy"), key=os.path.getsize), []
    original_content = path.read_bytes()
    zero_middle_half(path)
    load_data(config.data, Store(tmp_path), log_message=messages.append)
    assert path.read_bytes() == original_content
    assert messages == [f"{path} is corrupt or missing. Preparing the data again."]

    zero_middle_half(path)
    (tmp_path / "t.npz").unlink()
    with pytest.raises(CorruptFileError, match=f"{path.name} is corrupt.*t.npz does not exist"):
        load_data(config.data, Store(tmp_path))


@pytest.mark.slow
def test_corrupt_keras_model_is_rebuilt_by_retraining(copied_store, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(128).reshape(2, 8, 8) % 17)
    expected_stdout = run_cli("predict", "best", tmp_path / "x.npy", store=copied_store).stdout
    zero_middle_half(pipeline.load_model("best", f"store.dir={copied_store}").directory / "model.keras")
    result = run_cli("predict", "best", tmp_path / "x.npy", store=copied_store)
    assert result.stdout == expected_stdout
    assert "model.keras is corrupt or missing. Training" in result.stderr
    assert run_cli("predict", "best", tmp_path / "x.npy", store=copied_store).stderr == ""


def test_corrupt_record_raises_until_resume_quarantines_and_rebuilds_it(stub_sweep, copied_stub_store):
    store = copied_stub_store
    run_directory = pipeline.load_model("best", f"store.dir={store}").directory
    model_content = (run_directory / "model.keras").read_bytes()
    (run_directory / "record.json").write_bytes(b"")
    with pytest.raises(CorruptFileError, match=r"record\.json is corrupt.*command again"):
        pipeline.load_model("best", f"store.dir={store}")
    zero_middle_half(next(store.glob("work/*/journal.log")))
    zero_middle_half(store / "mlflow.db")

    result = run_cli(*SWEEP_ARGUMENTS, "launcher=inline", "--json", store=store)
    assert all(f"{filename} is corrupt" in result.stderr for filename in ("record.json", "journal.log", "mlflow.db"))
    assert next(store.glob("damaged/*/model.keras")).read_bytes() == model_content
    expected_hashes = [trial.weights_sha256 for trial in load_trial_records(stub_sweep.store)]
    assert [trial.weights_sha256 for trial in load_trial_records(store)] == expected_hashes
    assert_sweep_consistent(store, result.json, 12)


def test_data_file_modified_after_hashing_is_rejected(tmp_path, monkeypatch):
    def write_data(offset):
        np.savez(tmp_path / "t.npz", x=np.arange(200.0)[:, None] + offset, y=np.arange(200) % 2)

    def modify_and_read(*arguments, read_dataset=arrays.read_array_dataset):
        write_data(1)
        return read_dataset(*arguments)

    write_data(0)
    monkeypatch.setattr(arrays, "read_array_dataset", modify_and_read)
    with pytest.raises(InputError, match="changed while it was being read"):
        prepare_config_and_dataset(tmp_path, "data=npz", f"data.path={tmp_path}/t.npz")
    assert not list(tmp_path.glob("data/*/*.npy"))


def test_run_artifacts_are_fsynced_before_the_finished_record(tmp_path, monkeypatch):
    store, synced_paths = Store(tmp_path), []
    config = ConfigRequest.from_overrides([]).compose_config().to_run_config()
    record = SingleRunRecord(key=RunKey("run-1"), name="", experiment="", config=config)
    store.records.save(record)
    (store.paths.get_run_directory(record.key) / "model.keras").touch()
    monkeypatch.setattr(os, "fsync", lambda fd: synced_paths.append(Path(f"/proc/self/fd/{fd}").readlink()))
    record.mark_finished("complete")
    store.records.save(record)
    names = [path.name[-len("record.json") :] for path in synced_paths]  # without a temporary file's prefix
    assert names == ["model.keras", "main", "record.json", "main", "run-1", "records"]


def test_read_is_retried_on_a_stale_nfs_handle(stub_sweep, monkeypatch):
    pending_errors = [OSError(errno.ESTALE, "Stale file handle")] * 2

    def read_bytes_or_fail(path, read_bytes=Path.read_bytes):
        if pending_errors:
            raise pending_errors.pop()
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", read_bytes_or_fail)
    assert len(load_trial_records(stub_sweep.store)) == 12
    assert not pending_errors


def test_opening_a_store_for_training_upgrades_its_format_and_keeps_its_id(tmp_path):
    (tmp_path / "store.json").write_text('{"format": 1, "id": "abc"}')
    Store.open(tmp_path, create_missing=True)
    assert json.loads((tmp_path / "store.json").read_text()) == {"format": 3, "id": "abc"}


def test_corrupt_mlflow_artifact_is_uploaded_again(stub_sweep, copied_stub_store):
    run_id = stub_sweep.result.json["best"]["run_id"]
    artifact_path = copied_stub_store / "artifacts/experiment" / run_id / "artifacts/model.keras"
    original_content = artifact_path.read_bytes()
    zero_middle_half(artifact_path)
    run_cli("report", "best", store=copied_stub_store)
    assert artifact_path.read_bytes() == original_content
