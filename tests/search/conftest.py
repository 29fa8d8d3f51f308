import time
from types import SimpleNamespace

import pytest


@pytest.fixture
def clock(monkeypatch):
    """Replace `time.monotonic` with `boot_offset + elapsed_seconds` of the returned object, which tests modify."""
    clock = SimpleNamespace(elapsed_seconds=0.0, boot_offset=1000.0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.boot_offset + clock.elapsed_seconds)
    return clock
