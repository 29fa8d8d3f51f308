"""A crash-safe backend for Optuna's journal file, and the repair of a corrupt journal."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from optuna.storages.journal import BaseJournalBackend

from pipeline.errors import CorruptFileError
from pipeline.store.store import Store
from pipeline.system.locks import hold_lock


class JournalBackend(BaseJournalBackend):
    """The journal at `path`, in the format of Optuna's JournalFileBackend, but safe against a kill at any moment.

    With Optuna's backend, a partial last line makes the study unloadable after the next write, and the lock of a killed
    process blocks all others for 30 seconds.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.lock_path = path, path.with_suffix(".flock")
        self._read_line_count = self._read_offset = 0
        with hold_lock(self.lock_path):
            path.touch()

    def read_logs(self, log_number_from: int) -> Iterable[dict[str, Any]]:
        """Yield the complete entries from index `log_number_from`. Raise CorruptFileError at one that is not JSON."""
        if log_number_from < self._read_line_count:
            self._read_line_count = self._read_offset = 0
        with hold_lock(self.lock_path), self.path.open("rb") as file:
            file.seek(self._read_offset)
            *complete_lines, _partial_line = file.read().split(b"\n")
        for line in complete_lines:
            self._read_line_count, self._read_offset = self._read_line_count + 1, self._read_offset + len(line) + 1
            if self._read_line_count > log_number_from:
                try:
                    yield json.loads(line)
                except ValueError:
                    raise CorruptFileError(self.path, "Run the sweep's command again, which rebuilds it.") from None

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        """Append one line for each of `logs`, after removing any partial line that a killed writer left."""
        with hold_lock(self.lock_path), self.path.open("r+b") as file:
            size = file.seek(0, os.SEEK_END)
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                file.seek(0)
                file.truncate(file.seek(file.read().rfind(b"\n") + 1))
            file.write("".join(json.dumps(log, separators=(",", ":")) + "\n" for log in logs).encode())


def repair_journal(store: Store, parent_id: str) -> list[str]:
    """Truncate the sweep's journal at its first corrupt line, quarantine the original, and return messages, if any.

    Workers then report the lost trials to Optuna again from their records.
    """
    path = store.paths.get_journal_path(parent_id)
    if not path.exists():
        return []
    with hold_lock(JournalBackend(path).lock_path):
        content, valid_size = path.read_bytes(), 0
        for line in content.split(b"\n")[:-1]:
            try:
                json.loads(line)
            except ValueError:
                new_path = store.cleanup.quarantine_path(path)
                path.write_bytes(content[:valid_size])
                return [f"{path} is corrupt. It is kept as {new_path}, and rebuilt from the trials' records."]
            valid_size += len(line) + 1
    return []
