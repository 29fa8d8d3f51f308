"""Hang detection: telling a worker that makes no progress from one that is merely slow."""

from dataclasses import dataclass

TRIAL_TIMEOUT_REASON = "sweep.trial_timeout"  # also stored in crash logs
_MIN_BUSY_CPU_FRACTION = 0.01  # of one core; a blocked process still uses a little
_CPU_CLOCK_TICK_SECONDS = 0.01
# A worker hangs once it has been idle, or busy within one epoch, for this many times its longest epoch.
_IDLE_EPOCH_FACTOR, _BUSY_EPOCH_FACTOR = 20, 100
_BUSY_STALL_FACTOR = 10  # times the stall timeout, which a busy worker always gets


@dataclass
class Watchdog:
    """Monitors one run. The caller supplies the elapsed time, so that a suspended job or machine does not count."""

    stall_timeout_seconds: float  # the shortest time without CPU use that counts as a hang
    timeout_seconds: float | None = None  # for the whole run
    epoch_count: int = 0
    elapsed_seconds: float = 0
    current_epoch_seconds: float = 0
    idle_seconds: float = 0
    longest_epoch_seconds: float = 0

    def check_progress(self, interval_seconds: float, cpu_seconds: float, epoch_count: int) -> str | None:
        """Return why the worker must be killed, or None if it may continue.

        In the last `interval_seconds` it used `cpu_seconds` of CPU time, and has reached `epoch_count` heartbeats.
        """
        self.elapsed_seconds += interval_seconds
        self.current_epoch_seconds += interval_seconds
        is_busy = cpu_seconds > _MIN_BUSY_CPU_FRACTION * interval_seconds + _CPU_CLOCK_TICK_SECONDS
        self.idle_seconds = 0 if is_busy else self.idle_seconds + interval_seconds
        if epoch_count != self.epoch_count:
            mean_epoch_seconds = self.current_epoch_seconds / (epoch_count - self.epoch_count)
            self.longest_epoch_seconds = max(self.longest_epoch_seconds, mean_epoch_seconds)
            self.epoch_count, self.current_epoch_seconds, self.idle_seconds = epoch_count, 0, 0
        if self.timeout_seconds and self.elapsed_seconds > self.timeout_seconds:
            return TRIAL_TIMEOUT_REASON
        idle_limit = max(self.stall_timeout_seconds, _IDLE_EPOCH_FACTOR * self.longest_epoch_seconds)
        busy_limit = max(
            _BUSY_STALL_FACTOR * self.stall_timeout_seconds, _BUSY_EPOCH_FACTOR * self.longest_epoch_seconds
        )
        # Until a trained epoch has shown how long one takes, a busy worker may just have much to do.
        if self.idle_seconds > idle_limit or (epoch_count > 1 and self.current_epoch_seconds > busy_limit):
            return f"no progress for {self.current_epoch_seconds:.0f} s"
        return None
