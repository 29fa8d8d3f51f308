"""The leases and other file locks that coordinate a store's commands and workers."""

from dataclasses import dataclass

from pipeline.store.paths import StorePaths
from pipeline.store.record_types import RunKey
from pipeline.system.locks import LockContext, hold_lock, is_locked

COMMAND_LOCK_FILENAME = "command.lock"
_CANCEL_LOCK_FILENAME = "cancel.lock"


@dataclass(frozen=True)
class StoreLocks:
    """Each `hold_` method returns a context manager, which yields None if a non-blocking lock is already held."""

    paths: StorePaths

    def hold_lease(self, key: RunKey) -> LockContext:
        """Lease the run `key` for training, without blocking. Call it only under `hold_claim_lock`."""
        return hold_lock(self.paths.get_work_path(f"{key}.lease"), blocking=False)

    def is_lease_free(self, key: RunKey) -> bool:
        """Return whether no live worker is training the run `key`."""
        return not is_locked(self.paths.get_work_path(f"{key}.lease"))

    def hold_conversion_lock(self, key: RunKey) -> LockContext:
        """Lock the run `key` while it is converted to ONNX."""
        return hold_lock(self.paths.get_work_path(f"{key}.converting"))

    def hold_claim_lock(self, parent_id: str) -> LockContext:
        """Lock `parent_id` while a worker selects its next run."""
        return hold_lock(self.paths.get_work_path(parent_id) / "claim.lock")

    def hold_command_lock(self, parent_id: str, *, blocking: bool = False) -> LockContext:
        """Lock `parent_id` for the one command that drives it. Block only if `blocking`."""
        return hold_lock(self.paths.get_work_path(parent_id) / COMMAND_LOCK_FILENAME, blocking=blocking)

    def hold_cancel_lock(self, parent_id: str) -> LockContext:
        """Request that all commands on `parent_id` stop, for as long as the lock is held."""
        return hold_lock(self.paths.get_work_path(parent_id) / _CANCEL_LOCK_FILENAME)

    def is_cancel_requested(self, parent_id: str) -> bool:
        return is_locked(self.paths.get_work_path(parent_id) / _CANCEL_LOCK_FILENAME)

    def hold_usage_lock(self, *, exclusive: bool = False) -> LockContext:
        """Lock the store's data: shared to train or to store inputs, `exclusive` and non-blocking to remove data."""
        return hold_lock(self.paths.get_work_path("use.lock"), blocking=not exclusive, shared=not exclusive)

    def is_in_use(self, parent_id: str) -> bool:
        """Return whether a command or a worker holds a lock on `parent_id` or one of its runs."""
        work_directory = self.paths.get_work_path(parent_id)
        return any(map(is_locked, [work_directory / COMMAND_LOCK_FILENAME, *work_directory.glob("*.lease")]))
