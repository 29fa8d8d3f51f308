"""Hang detection for a worker whose CPU use varies within an epoch."""

from pipeline.execution.watchdog import Watchdog


def test_cpu_use_resets_the_idle_time():
    watchdog = Watchdog(stall_timeout_seconds=60)
    for _ in range(3):  # 150 idle seconds in total, but at most 50 consecutive ones
        assert watchdog.check_progress(50, cpu_seconds=0, epoch_count=0) is None
        assert watchdog.check_progress(1, cpu_seconds=1, epoch_count=0) is None
    assert "no progress" in watchdog.check_progress(61, cpu_seconds=0, epoch_count=0)
