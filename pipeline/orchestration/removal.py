"""The steps that `delete` and `clean` share."""

from pathlib import Path

from pipeline.errors import DensesweepError
from pipeline.execution.launchers.registry import list_remote_jobs
from pipeline.orchestration.session import Session
from pipeline.store.record_types import Record, RunKey
from pipeline.system.files import get_total_bytes, remove_path


def require_idle(session: Session, record: Record) -> None:
    """Raise DensesweepError if a command, a worker or a remote job is using the sweep or single run `record`."""
    if session.store.locks.is_in_use(record.parent_id) or list_remote_jobs(session.store, record.parent_id):
        cancel_command = session.tracking_target.format_command("cancel", RunKey(record.parent_id))
        raise DensesweepError(f"{record.name} is in use. Wait, or stop it: {cancel_command}")


def remove_paths(paths: list[Path]) -> int:
    """Remove the files and directories in `paths`, and return the bytes freed."""
    freed_bytes = sum(map(get_total_bytes, paths))
    for path in paths:
        remove_path(path)
    return freed_bytes


def flush_pending_deletions(session: Session) -> None:
    """Apply the queued deletions to MLflow. Call it last: on a full disk, MLflow's database needs the freed space."""
    if session.tracking_target.list_pending_deletions():
        session.tracker.flush()
