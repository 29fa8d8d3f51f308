"""Deleting a parent from a store, finding what interrupted commands left behind, and quarantining corrupt files."""

import re
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import CorruptFileError
from pipeline.store.leases import COMMAND_LOCK_FILENAME
from pipeline.store.paths import RECORD_FILENAME, TOMBSTONE_PREFIX, StorePaths
from pipeline.store.records import StoreRecords
from pipeline.system.files import fsync_paths, remove_path

# Only paths with these names are removed, since store.dir may also hold a user's own files.
_PARENT_ID_PATTERN = re.compile(r"(sweep|run|fetched)-[0-9a-f]{10,}(-\d+)?")
_TEMPORARY_NAME_PATTERN = re.compile(r"\.([0-9a-f]{32}|([0-9a-f]{8}\.|joined\.|deleted-|repair-).+)")
_TEMPORARY_GLOBS = ("data/.*", "inputs/.*", "records/.*", "records/[!.]*/*/.*", "work/[!.]*/.*")


@dataclass(frozen=True)
class StoreCleanup:
    """The operations that take files out of a store."""

    paths: StorePaths
    records: StoreRecords

    def list_temporary_paths(self) -> list[Path]:
        """Return the hidden temporary files and directories of interrupted writes."""
        candidates = (path for pattern in _TEMPORARY_GLOBS for path in self.paths.root.glob(pattern))
        return [path for path in candidates if _TEMPORARY_NAME_PATTERN.fullmatch(path.name)]

    def move_to_tombstone(self, parent_id: str) -> None:
        """Take the records of `parent_id` out of the store by one rename, which is atomic and works on a full disk."""
        tombstone_path = self.paths.get_tombstone_path(parent_id)
        remove_path(tombstone_path)
        self.paths.get_run_directory(parent_id).rename(tombstone_path)
        fsync_paths(tombstone_path.parent)

    def list_orphaned_parents(self) -> list[str]:
        """Return the parent ids that have a tombstone or a work directory, but no records."""
        tombstones = self.paths.records_directory.glob(f"{TOMBSTONE_PREFIX}*")
        deleted_ids = {path.name.removeprefix(TOMBSTONE_PREFIX) for path in tombstones}
        work_ids = {path.name for path in self.paths.root.glob("work/*/") if _PARENT_ID_PATTERN.fullmatch(path.name)}
        return sorted((deleted_ids | work_ids) - {*self.records.list_parent_ids()})

    def clear_work_directory(self, parent_id: str) -> None:
        """Empty the work directory of `parent_id`, except for the command lock, which the caller holds."""
        for path in list(self.paths.get_work_path(parent_id).iterdir()):
            if path.name != COMMAND_LOCK_FILENAME:
                remove_path(path)

    def remove_work_directory(self, parent_id: str) -> None:
        """Unlink the command lock of `parent_id` and its directory, as the caller's last step under that lock."""
        (self.paths.get_work_path(parent_id) / COMMAND_LOCK_FILENAME).unlink()
        with suppress(OSError):  # a waiting command may have recreated the lock
            self.paths.get_work_path(parent_id).rmdir()

    def quarantine_path(self, path: Path) -> Path:
        """Move the corrupt file or directory `path` into the quarantine directory, and return its new path."""
        self.paths.quarantine_directory.mkdir(exist_ok=True)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}-{path.name}"
        return path.rename(self.paths.quarantine_directory / name)

    def quarantine_corrupt_runs(self, parent_id: str) -> list[str]:
        """Quarantine each run of `parent_id` whose record is corrupt, so that it is retrained. Return the messages."""
        messages = []
        for key in self.records.list_keys(parent_id):
            try:
                self.records.load(key)
            except CorruptFileError:
                directory = self.paths.get_run_directory(key)
                new_path = self.quarantine_path(directory)
                messages.append(
                    f"{directory / RECORD_FILENAME} is corrupt. Its directory is kept as {new_path}, and is rebuilt."
                )
        return messages
