"""Removing the state of a sweep or run that has no records: after `delete`, or after a kill during one."""

from pipeline.system.files import remove_path
from pipeline.tracking.tracking_target import TrackingTarget


def remove_orphaned_state(tracking_target: TrackingTarget, parent_id: str) -> None:
    """Remove the journal, checkpoints and sync states of `parent_id` unless it has records. Hold its command lock.

    This is idempotent and needs no disk space. A new sweep or run calls it first, so that it inherits nothing.
    """
    store = tracking_target.store
    if store.paths.get_run_directory(parent_id).exists():
        return
    tombstone_path = store.paths.get_tombstone_path(parent_id)
    if tombstone_path.exists():  # records that were removed in any other way keep their runs in MLflow
        tracking_target.queue_deletion(parent_id)
    tracking_target.delete_sync_states(parent_id)
    store.cleanup.clear_work_directory(parent_id)
    remove_path(tombstone_path)
