"""Repairing a run's corrupt files by training it again, which is deterministic."""

from collections.abc import Sequence

from pipeline.config.compose import ConfigRequest
from pipeline.config.overrides import Overrides
from pipeline.errors import CorruptFileError, DensesweepError, InputError
from pipeline.orchestration.job_scheduler import JobScheduler, open_scheduler
from pipeline.orchestration.session import Session, find_custom_code
from pipeline.store.record_types import RunKey, RunRecord
from pipeline.system.files import find_checksum_mismatches, hash_file, hash_json, remove_path, write_atomically


def repair_corrupt_runs(session: Session, records: Sequence[RunRecord], scheduler: JobScheduler | None = None) -> None:
    """Verify the files of `records` against their checksums, and rebuild those that do not match.

    A run with custom code is rebuilt only with a `scheduler`, whose command already trusts that code.
    Raises CorruptFileError if a file cannot be rebuilt, or if training gives other weights than before.
    """
    store = session.store
    for record in records:
        corrupt_paths = find_checksum_mismatches(store.paths.get_run_directory(record.key), record.checksums)
        if not corrupt_paths:
            continue
        path = corrupt_paths[0]
        remedy = f"Train the run again, as a new one: {session.tracking_target.format_command('rerun', record.key)}"
        if not store.is_writable or (find_custom_code(record.config) and not scheduler):
            raise CorruptFileError(path, remedy)
        session.display.log_message(f"{path} is corrupt or missing. Training {record.name} again to rebuild it.")
        try:
            request = ConfigRequest(Overrides(), scheduler.code_directories[0] if scheduler else None, [])
            with open_scheduler(session, request.compose_config(record.config), request) as repair_scheduler:
                is_rebuilt = _rebuild_run_files(repair_scheduler, record)
        except InputError as error:
            raise CorruptFileError(path, f"It cannot be rebuilt: {error}\n{remedy}") from None
        if not is_rebuilt:
            raise CorruptFileError(path, f"Training on this machine gives other weights than the original. {remedy}")


def _rebuild_run_files(scheduler: JobScheduler, record: RunRecord) -> bool:
    """Train a copy of `record` under a hidden key, and return whether it reproduces the weights.

    Only if it does are the corrupt files of `record` replaced with the copy's.
    """
    from pipeline.search.fitted_preprocessing import load_run_preprocessing

    store, temporary_id = scheduler.session.store, f".repair-{hash_json(str(record.key))[:12]}"
    prepared = scheduler.load_data(record.config.data, load_run_preprocessing(store, record), log_overview=False)
    queued_copy = record.model_copy(
        update={
            "key": RunKey(temporary_id),
            "config": record.config.model_copy(update={"data": prepared.data_config}),
            "state": "queued",
            "checksums": {},
            "epoch_end_times": [],
            "trial_keys": [],
        }
    )
    with store.locks.hold_command_lock(temporary_id, blocking=True):
        try:
            (retrained,) = scheduler.train_runs([queued_copy], prepared, "loss", "run")
            if retrained.state == "failed":
                raise DensesweepError(f"Training {record.name} again failed: {retrained.error}")
            if (retrained.weights_sha256, retrained.state) != (record.weights_sha256, record.state):
                return False
            for path in find_checksum_mismatches(store.paths.get_run_directory(record.key), record.checksums):
                with write_atomically(path, durable=True) as temporary_path:
                    (store.paths.get_run_directory(queued_copy.key) / path.name).copy(temporary_path)
                record.checksums[path.name] = hash_file(path)  # a saved model includes a timestamp
            store.records.save(record)
        finally:
            remove_path(store.paths.get_run_directory(temporary_id))
            store.paths.get_crash_log_path(queued_copy.key).unlink(missing_ok=True)
    return True
