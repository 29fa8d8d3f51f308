"""The remaining time of `sweep.timeout`, shared by processes whose clocks are not synchronized."""

import time
from pathlib import Path

from pipeline.system.files import read_bytes_with_retry, write_text_atomically

_SAVE_INTERVAL_SECONDS = 0.2


class Countdown:
    """Each process counts on its monotonic clock, and the file at `path` holds the seconds last known to remain.

    That value is an upper bound on any host, also after a reboot. A process adopts it whenever it gives an earlier
    deadline, so one that read a stale value corrects itself. Time in which no process is counting is not charged.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._deadline: float | None = None

    def start(self, seconds: float) -> None:
        """Set the deadline to `seconds` from now, and write that to the file."""
        self._deadline = time.monotonic() + seconds
        self._save_remaining(seconds)

    def sync_deadline(self, *, save_interval: float = _SAVE_INTERVAL_SECONDS) -> float | None:
        """Return the deadline on this process's monotonic clock, or None before `start`.

        The file is rewritten if it is stale by more than `save_interval` seconds.
        """
        try:
            stored_seconds = float(read_bytes_with_retry(self.path))
        except FileNotFoundError, ValueError:  # not started, or truncated by a power failure
            return self._deadline
        now = time.monotonic()
        if self._deadline is None or now + stored_seconds < self._deadline:
            self._deadline = now + stored_seconds
        if (remaining_seconds := max(0, self._deadline - now)) < stored_seconds - save_interval:
            self._save_remaining(remaining_seconds)
        return self._deadline

    def _save_remaining(self, seconds: float) -> None:
        write_text_atomically(self.path, repr(seconds))
