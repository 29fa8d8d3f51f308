"""Reading, listing and durably writing a store's records."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from pydantic import ValidationError

from pipeline.errors import CorruptFileError
from pipeline.store.paths import RECORD_FILENAME, SWEEP_ID_PREFIX, StorePaths
from pipeline.store.record_types import Record, RunKey, RunRecord, SweepRecord, TrialRecord, parse_record
from pipeline.system.escaping import format_command
from pipeline.system.files import fsync_paths, read_bytes_with_retry, write_text_atomically

_RESULT_FILENAMES = ("evaluation.json", "report.html")  # written after the record, so they prove that it existed


@dataclass(frozen=True)
class StoreRecords:
    """The record.json files of a store."""

    paths: StorePaths

    def list_parent_ids(self) -> list[str]:
        """Return the id of every sweep and every single run."""
        return _list_visible_names(self.paths.records_directory)

    def list_keys(self, parent_id: str, record_type: type[Record] = Record) -> list[RunKey]:
        """Return the keys of the children of `record_type`. By default, return the parent's key and all children's."""
        prefix = "" if record_type is Record else record_type.model_fields["kind"].default
        names = _list_visible_names(self.paths.get_run_directory(parent_id))
        return [RunKey(parent_id, name) for name in names if name.startswith(prefix)]

    def load[T: Record = Record](self, key: RunKey, record_type: type[T] | None = None) -> T | None:
        """Return the record at `key`, or None if there is none or it is not of `record_type`.

        Raise CorruptFileError if the record is unreadable, or is missing although the run has results.
        """
        directory = self.paths.get_run_directory(key)
        # Check the results first, since a worker may write both them and the record between the two checks.
        has_results = any((directory / filename).exists() for filename in _RESULT_FILENAMES)
        try:
            record = parse_record(read_bytes_with_retry(directory / RECORD_FILENAME))
            return cast(T, record) if isinstance(record, record_type or Record) else None
        except FileNotFoundError:
            if not has_results:
                return None
        except ValidationError:
            pass
        if key.parent_id.startswith(SWEEP_ID_PREFIX):
            remedy = "Run the sweep's command again, which rebuilds it."
        else:
            remedy = f"To train the run again: {format_command('rerun', directory / 'config.yaml')}"
        raise CorruptFileError(directory / RECORD_FILENAME, remedy)

    def load_if_intact[T: Record = Record](self, key: RunKey, record_type: type[T] | None = None) -> T | None:
        """Return what `load` returns, or None if the record at `key` is corrupt."""
        try:
            return self.load(key, record_type)
        except CorruptFileError:
            return None

    def load_top_level(self) -> list[Record]:
        """Return the record of every sweep and every single run."""
        return [record for parent_id in self.list_parent_ids() if (record := self.load(RunKey(parent_id)))]

    def load_sweeps(self) -> list[SweepRecord]:
        keys = [RunKey(parent_id) for parent_id in self.list_parent_ids() if parent_id.startswith(SWEEP_ID_PREFIX)]
        return [record for key in keys if (record := self.load(key, SweepRecord))]

    def load_children[T: RunRecord](self, parent_id: str, record_type: type[T]) -> list[T]:
        """Return the records of `record_type` under `parent_id`, sorted by key."""
        return [record for key in self.list_keys(parent_id, record_type) if (record := self.load(key, record_type))]

    def load_trials(self, parent_id: str) -> list[TrialRecord]:
        """Return the trials of the sweep `parent_id`, sorted by number."""
        return self.load_children(parent_id, TrialRecord)

    def filter_unfinished_keys(self, keys: list[RunKey]) -> list[RunKey]:
        """Return those `keys` whose record is missing, queued or running."""
        return [key for key in keys if not ((record := self.load(key)) and record.is_finished)]

    def read_crash_log(self, key: RunKey) -> list[str]:
        """Return the cause of each worker death during the run `key`."""
        path = self.paths.get_crash_log_path(key)
        return path.read_text("utf-8", "replace").splitlines() if path.exists() else []

    def save(self, record: Record) -> None:
        """Write `record` atomically. A finished record marks the run as done, so its files are fsynced before it."""
        directory = self.paths.get_run_directory(record.key)
        is_durable = record.is_finished or record.kind == "sweep"
        if is_durable and directory.exists():
            artifacts = (path for path in directory.iterdir() if path.name[0] != "." and path.name != RECORD_FILENAME)
            fsync_paths(*artifacts, directory)
        write_text_atomically(directory / RECORD_FILENAME, record.model_dump_json(), durable=is_durable)
        if is_durable:
            fsync_paths(directory.parent, directory.parent.parent)


def _list_visible_names(directory: Path) -> list[str]:
    return sorted(name for name in os.listdir(directory) if name[0] != ".") if directory.is_dir() else []  # noqa: PTH208
