"""The `delete` command: removing a sweep or a single run from the store and from MLflow."""

from collections.abc import Callable
from contextlib import suppress

from pipeline.errors import CorruptFileError, DensesweepError, InputError
from pipeline.orchestration.data_usage import DataUsage
from pipeline.orchestration.orphaned_state import remove_orphaned_state
from pipeline.orchestration.removal import flush_pending_deletions, remove_paths, require_idle
from pipeline.orchestration.session import Session
from pipeline.store.record_types import Record, RunKey, TrialRecord
from pipeline.system.files import get_total_bytes
from pipeline.system.machine import format_bytes


def delete_run(session: Session, record: Record, confirm_deletion: Callable[[str], bool]) -> tuple[int, list[str]]:
    """Delete the sweep or single run `record`, and all data that no other run uses.

    `confirm_deletion` receives a description first, and InputError is raised if it returns False.
    Return the bytes freed, and a message for each reason that unused data was kept.
    """
    from pipeline.tracking.registry import require_unregistered

    store, tracking_target, parent_id = session.store, session.tracking_target, record.parent_id
    if record.key != RunKey(parent_id):
        raise InputError(f"{record.name} is part of a sweep, which can only be deleted whole. Name the sweep.")
    store.require_writable()
    require_idle(session, record)
    run_paths = [
        store.paths.get_run_directory(parent_id),
        store.paths.get_work_path(parent_id),
        *tracking_target.list_artifact_directories(tracking_target.sync_directory / parent_id),
    ]
    run_bytes = sum(map(get_total_bytes, run_paths))
    if not confirm_deletion(_describe_deletion(session, record, run_bytes)):
        raise InputError("Nothing was deleted. Add --yes to confirm.")
    with store.locks.hold_command_lock(parent_id) as is_acquired:
        if not is_acquired:
            raise DensesweepError(f"Another command has just started using {record.name}.")
        require_unregistered(tracking_target, parent_id, session.display.log_message)
        store.cleanup.move_to_tombstone(parent_id)
        remove_orphaned_state(tracking_target, parent_id)
        store.cleanup.remove_work_directory(parent_id)
    data_bytes, messages = _remove_unused_data(session)
    flush_pending_deletions(session)
    return run_bytes + data_bytes, messages


def _describe_deletion(session: Session, record: Record, run_bytes: int) -> str:
    """Return the confirmation prompt for deleting `record`, whose files take `run_bytes` without its data."""
    subject = f"the {record.kind} {record.name}"
    if record.kind == "sweep":
        subject += f" with its {len(session.store.records.list_keys(record.parent_id, TrialRecord))} trials"
    data_bytes = 0
    with suppress(CorruptFileError):  # `_remove_unused_data` then keeps the data, and reports why
        unused_paths = DataUsage.from_store(session.store, record.parent_id).list_unused_paths()
        data_bytes = sum(map(get_total_bytes, unused_paths))
    data_clause = ", and the store's copies of data that no other run uses" if data_bytes else ""
    return f"This deletes {subject}, here and in MLflow{data_clause}, and frees {format_bytes(run_bytes + data_bytes)}."


def _remove_unused_data(session: Session) -> tuple[int, list[str]]:
    """Remove the data that no run uses. Return the bytes freed, or 0 and a message if that is unsafe now."""
    store = session.store
    prefix = f"Unused data is kept until you run `{session.tracking_target.format_command('clean')}`, since"
    with store.locks.hold_usage_lock(exclusive=True) as is_acquired:
        if not is_acquired:
            return 0, [f"{prefix} another command is using the store."]
        try:
            return remove_paths(DataUsage.from_store(store).list_unused_paths()), []
        except CorruptFileError as error:
            return 0, [f"{prefix} {error}"]
