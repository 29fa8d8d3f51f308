"""Syncing to MLflow in a background thread, so that a slow or unreachable server never blocks training or Ctrl-C."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipeline.errors import DensesweepError, get_user_message
from pipeline.store.record_types import RunKey
from pipeline.system.files import remove_path, write_text_atomically
from pipeline.tracking.tracking_target import TrackingTarget

_SYNC_INTERVAL_SECONDS = 0.7
_RETRY_INTERVAL_SECONDS = 3.0
_STALL_TIMEOUT_SECONDS = 20  # without an upload, after which `flush` leaves the rest to a later command


class Tracker:
    """Runs an `MlflowWriter` for `tracking_target` in a daemon thread, and reports its failures to `log_message`.

    If `offline`, or if the store is read-only, the thread never starts and syncing is left to a later command.
    """

    def __init__(
        self, tracking_target: TrackingTarget, log_message: Callable[[str], None], *, offline: bool = False
    ) -> None:
        self.tracking_target, self.log_message = tracking_target, log_message
        self.is_offline = offline or not tracking_target.is_writable
        self.error_message: str | None = None  # why the last sync failed; None if it succeeded
        self._writer: Any = None  # an MlflowWriter; the thread creates it, since importing MLflow takes seconds
        self._scheduled_parent_ids: set[str] = set()
        self._parent_ids_to_recreate: set[str] = set()
        self._requested_flush_count = self._completed_flush_count = 0
        self._condition, self._is_stopped = threading.Condition(), False
        self._thread = threading.Thread(target=self._run_sync_loop, daemon=True)

    def schedule_sync(self, parent_id: str, *, recreate_deleted: bool = False) -> None:
        """Keep the records of `parent_id` synced from now on. What this command cannot sync, a later one does.

        A parent that the user has deleted in MLflow stays deleted, unless `recreate_deleted`.
        """
        if recreate_deleted:
            self._parent_ids_to_recreate.add(parent_id)
        self._scheduled_parent_ids = self._scheduled_parent_ids | {parent_id}  # a copy: the thread may be iterating
        if self.tracking_target.is_writable:
            write_text_atomically(self.tracking_target.get_pending_marker_path(parent_id), "")
        self.start()

    def is_deleted_in_mlflow(self, parent_id: str) -> bool:
        """Return whether a sync by this tracker has found the run of `parent_id` deleted in MLflow."""
        return bool(self._writer) and parent_id in self._writer.deleted_parents

    def start(self) -> None:
        """Start the thread, unless it has been started or the tracker is offline."""
        if not self._thread.ident and not self.is_offline:
            self._thread.start()

    def stop(self) -> None:
        """Signal the thread to exit after its current sync, without waiting for it."""
        with self._condition:
            self._is_stopped = True
            self._condition.notify_all()

    def flush(self) -> bool:
        """Block until the records on disk are synced, and return True.

        Return False if the tracker is offline or stopped, the sync fails, or an external MLflow stalls.
        """
        if self.is_offline or self._is_stopped:
            return False
        if not (
            self._scheduled_parent_ids
            or self._thread.ident
            or self.tracking_target.list_pending_parents()
            or self.tracking_target.list_pending_deletions()
        ):
            return True
        self.start()
        with self._condition:
            self._requested_flush_count += 1
            self._condition.notify_all()
            previous_upload_count, deadline = None, time.monotonic() + _STALL_TIMEOUT_SECONDS
            while not self._condition.wait_for(lambda: not self._is_flush_pending(), 0.2):
                upload_count = self._writer and self._writer.upload_count
                if upload_count != previous_upload_count:
                    previous_upload_count, deadline = upload_count, time.monotonic() + _STALL_TIMEOUT_SECONDS
                elif self.tracking_target.external_uri and time.monotonic() > deadline:
                    self._report_error(f"no upload has completed for {_STALL_TIMEOUT_SECONDS} seconds")
                    return False
        return self.error_message is None

    def get_client(self) -> Any:
        """Flush, and return the MLflow client, for queries and the model registry.

        Raises DensesweepError if the store is read-only or the flush fails.
        """
        if self.is_offline:
            self.tracking_target.store.require_writable()
        self.start()
        if not self.flush():
            raise DensesweepError(f"MLflow at {self.tracking_target.redacted_uri} cannot be used: {self.error_message}")
        return self._writer.client

    def _is_flush_pending(self) -> bool:
        return self._requested_flush_count > self._completed_flush_count

    def _run_sync_loop(self) -> None:
        """Sync periodically until stopped. The sync after a flush request or a failure is a full one."""
        while not self._is_stopped:
            flush_count = self._requested_flush_count
            try:
                self._sync_store(flush_count > self._completed_flush_count or self.error_message is not None)
                if self.error_message:
                    self.log_message("MLflow is in sync again.")
                self.error_message = None
            except Exception as error:
                self._report_error(get_user_message(error) or self.tracking_target.summarize_error(error))
            with self._condition:
                self._completed_flush_count = flush_count
                self._condition.notify_all()
                interval_seconds = _RETRY_INTERVAL_SECONDS if self.error_message else _SYNC_INTERVAL_SECONDS
                self._condition.wait_for(lambda: self._is_stopped or self._is_flush_pending(), interval_seconds)

    def _sync_store(self, is_full_sync: bool) -> None:
        """Apply the queued deletions and sync every scheduled or pending parent. Then raise the first error, if any."""
        from pipeline.tracking.database import connect_client
        from pipeline.tracking.writer import MlflowWriter

        target = self.tracking_target
        with target.lock_writer():
            pending_deletions = target.list_pending_deletions()
            for sync_state_directory in pending_deletions.values():  # first, since the database may need the space
                for artifact_directory in target.list_artifact_directories(sync_state_directory):
                    remove_path(artifact_directory)
            self._writer = self._writer or MlflowWriter(target, connect_client(target, self.log_message))
            for parent_id, sync_state_directory in pending_deletions.items():  # before a new parent reuses that id
                self._delete_parent(parent_id, sync_state_directory)
            errors = []
            parent_ids = {*self._scheduled_parent_ids, *target.list_pending_parents()}
            for parent_id in sorted(parent_ids, key=self._load_start_time):  # a rerun names its original's run id
                try:
                    self._sync_parent(parent_id, is_full_sync)
                except Exception as error:  # one record that MLflow rejects must not block the others
                    errors.append(error)
            if errors:
                raise errors[0]

    def _sync_parent(self, parent_id: str, is_full_sync: bool) -> None:
        """Sync `parent_id`, and remove its pending marker once a full sync finds nothing left to do."""
        if parent_id in self._parent_ids_to_recreate:
            self._writer.reset_deleted_parent(parent_id)
            self._parent_ids_to_recreate.discard(parent_id)
        marker_path = self.tracking_target.get_pending_marker_path(parent_id)
        if not self._writer.sync_parent(parent_id, is_full_sync):
            marker_path.touch()
        elif is_full_sync:
            marker_path.unlink(missing_ok=True)

    def _delete_parent(self, parent_id: str, sync_state_directory: Path) -> None:
        """Delete the MLflow runs of `parent_id`. If permission is denied, log that and drop the queued deletion."""
        from mlflow.exceptions import MlflowException

        try:
            self._writer.delete_parent(parent_id, sync_state_directory)
        except MlflowException as error:
            if error.error_code != "PERMISSION_DENIED":
                raise
            remove_path(sync_state_directory)  # a retry would be denied too, and would block all other records
            self.log_message(
                f"MLflow at {self.tracking_target.redacted_uri} denies permission to delete runs, so they remain there."
            )

    def _load_start_time(self, parent_id: str) -> float:
        """Return the start of `parent_id` in Unix seconds, or 0 if its record is missing or corrupt."""
        record = self.tracking_target.store.records.load_if_intact(RunKey(parent_id))
        return record.started if record else 0

    def _report_error(self, error_message: str) -> None:
        """Store `error_message`, and log it unless the previous sync failed too."""
        if self.error_message is None:
            self.log_message(
                f"MLflow at {self.tracking_target.redacted_uri} is out of sync: {error_message}\n"
                "The records are safe in the store. This or a later command syncs them when MLflow is available."
            )
        self.error_message = error_message
