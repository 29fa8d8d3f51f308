"""What protects a run and its data from `delete` and `clean`: a worker's lease, and a record's content hashes."""

from pipeline.config.compose import ConfigRequest
from pipeline.store.record_types import RunKey, SingleRunRecord
from pipeline.store.store import Store
from tests.support import run_cli


def save_table_run(store, **data_keys):
    """Save and return the record of a complete run on a table, with `data_keys` replaced in its config."""
    request = ConfigRequest.from_overrides(["data=table", "data.path=train.csv", "data.target=y"])
    config = request.compose_config().to_run_config().replace_keys(data={"sha256": "a" * 64} | data_keys)
    record = SingleRunRecord(key=RunKey("run-a"), name="run-a", experiment="", config=config, state="complete")
    store.records.save(record)
    return record


def test_delete_is_rejected_while_a_worker_holds_a_lease_without_the_command_lock(tmp_path):
    store = Store.open(tmp_path, create_missing=True)
    key = save_table_run(store).key
    with store.locks.hold_lease(key):
        assert "is in use" in run_cli("delete", key, "--yes", store=tmp_path, expected_exit_code=1).stderr
    assert store.records.load(key)


def test_clean_keeps_an_input_that_is_referenced_only_as_a_test_set(tmp_path):
    store = Store.open(tmp_path, create_missing=True)
    test_path, unreferenced_path = (store.paths.get_input_path(digit * 64, "rows.csv") for digit in "bc")
    for path in (test_path, unreferenced_path):
        path.parent.mkdir(parents=True)
        path.touch()
    save_table_run(store, test_path=str(test_path), test_sha256="b" * 64)
    run_cli("clean", store=tmp_path)
    assert (test_path.exists(), unreferenced_path.exists()) == (True, False)
