"""The store's own MLflow database, and the client calls that write to it."""

import collections
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient

from pipeline.config.compose import ConfigRequest
from pipeline.store.record_types import RunKey
from pipeline.tracking.database import connect_client
from pipeline.tracking.tracking_target import TrackingTarget
from pipeline.tracking.writer import MlflowWriter
from tests.support import load_trial_records


def connect_to_store(store_directory):
    store_config = ConfigRequest.from_overrides([f"store.dir={store_directory}"]).compose_store_config()
    tracking_target = TrackingTarget.from_config(store_config, create_missing=True)
    return tracking_target, connect_client(tracking_target, print)


def test_template_database_names_no_store_and_is_recreated_if_corrupt(tmp_path, monkeypatch):
    monkeypatch.setenv("DENSESWEEP_CACHE", str(tmp_path / "cache"))
    connect_to_store(tmp_path / "first")
    (template_path,) = (tmp_path / "cache").rglob("*.db")
    assert str(tmp_path).encode() not in template_path.read_bytes()
    template_path.write_bytes(template_path.read_bytes()[:5000])
    for name in ("second", "third"):
        tracking_target, client = connect_to_store(tmp_path / name)
        assert client.get_experiment("0").artifact_location == f"{tracking_target.artifact_directory.as_uri()}/0"
    assert template_path.stat().st_size > 5000


@pytest.mark.parametrize("copy_name", ["ma réserve 100%", "a%20b #1?"])
def test_artifacts_of_copied_store_are_not_written_to_original(tmp_path, copy_name):
    for name in ("first.txt", "second.txt"):
        (tmp_path / name).write_text(name)
    _, client = connect_to_store(tmp_path / "original")
    run_id = client.create_run("0").info.run_id
    client.log_artifact(run_id, str(tmp_path / "first.txt"))
    _, client = connect_to_store(shutil.copytree(tmp_path / "original", tmp_path / copy_name))
    client.log_artifact(run_id, str(tmp_path / "second.txt"))
    artifact_path = Path("artifacts/0", run_id, "artifacts/second.txt")
    assert (tmp_path / copy_name / artifact_path).read_text() == "second.txt"
    assert not (tmp_path / "original" / artifact_path).exists()


def test_finished_trial_is_synced_in_one_batch_and_only_once(copied_stub_store, monkeypatch):
    trial = load_trial_records(copied_stub_store)[0]
    tracking_target, client = connect_to_store(copied_stub_store)
    client.delete_run(tracking_target.get_run_id(trial.key))
    (tracking_target.sync_directory / f"{trial.key}.json").unlink()
    sweep_run_id = tracking_target.get_run_id(RunKey(trial.parent_id))
    call_counts = collections.Counter()

    def count_calls(method_name):
        method = getattr(MlflowClient, method_name)

        def call_method(self, identifier, *arguments, **options):
            if identifier != sweep_run_id:
                call_counts[method_name] += 1
            return method(self, identifier, *arguments, **options)

        monkeypatch.setattr(MlflowClient, method_name, call_method)

    for method_name in ("create_run", "get_run", "log_batch", "set_terminated"):
        count_calls(method_name)
    monkeypatch.setattr("pipeline.tracking.rank_tags.update_rank_tags", lambda *_: None)
    writer = MlflowWriter(tracking_target, client)
    for _ in range(2):
        assert writer.sync_parent(trial.parent_id, is_full_sync=True)
    assert call_counts == {"create_run": 1, "log_batch": 1, "set_terminated": 1}
