"""A worker's forked process, as its supervisor starts, monitors and kills it."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from multiprocessing.connection import Connection

import psutil

from pipeline.errors import get_user_message
from pipeline.execution.job import Job
from pipeline.execution.watchdog import Watchdog
from pipeline.store.record_types import RunKey, RunRecord
from pipeline.store.store import Store
from pipeline.system.locks import LockRetainer
from pipeline.system.machine import set_parent_death_signal

_EXTERNAL_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)  # preemption, a closed terminal, a time limit
_FORK_CONTEXT = multiprocessing.get_context("fork")


class WorkerProcess:
    """Receives jobs on `pipe` and replies to each with an error message or None. It keeps its traced graphs."""

    def __init__(self, thread_count: int, gpu_id: str | None) -> None:
        """Fork a worker with `thread_count` threads, on the GPU `gpu_id` or, if that is None, on the CPU."""
        self.gpu_id = gpu_id
        # Shared memory, in which the worker describes the run that it is training.
        self._run_key, self._run_kind = _FORK_CONTEXT.RawArray("c", 200), _FORK_CONTEXT.RawArray("c", 20)
        self._heartbeat_count = _FORK_CONTEXT.RawValue("q")  # one per epoch, and one for the untrained network's score
        self._watchdog: Watchdog | None = None
        self._monitored_key, self._cpu_seconds = b"", 0.0
        self._kill_reason: str | None = None
        # If the worker dies, its lease stays held until the crash is logged, or another worker would retry too early.
        self._lease_retainer = LockRetainer()
        self.pipe, worker_pipe = _FORK_CONTEXT.Pipe()
        self._process = _FORK_CONTEXT.Process(target=self._serve_jobs, args=(os.getpid(), thread_count, worker_pipe))
        self._process.start()
        worker_pipe.close()

    def send_job(self, job: Job) -> None:
        self._watchdog = None
        with suppress(ConnectionError):  # the worker has died, which reading `pipe` will show
            self.pipe.send(job)

    def kill_if_hung(self, job: Job, interval_seconds: float) -> None:
        """Kill the worker if it hangs or exceeds a timeout of `job`. The last check was `interval_seconds` ago."""
        key, heartbeat_count = self._run_key.value, self._heartbeat_count.value
        if not self._watchdog or key != self._monitored_key or heartbeat_count < self._watchdog.epoch_count:
            timeout_seconds = job.timeouts_by_kind.get(self._run_kind.value.decode())
            self._watchdog, self._monitored_key = Watchdog(job.stall_timeout_seconds, timeout_seconds), key
            interval_seconds = 0
        previous_cpu_seconds = self._cpu_seconds
        with suppress(psutil.Error):  # the worker has just died
            process = psutil.Process(self._process.pid)
            # XLA runs CUDA's assembler in a child process. Listing children reads all of /proc, so only do it at need.
            children = process.children(recursive=True) if heartbeat_count == self._watchdog.epoch_count else []
            self._cpu_seconds = sum(sum(member.cpu_times()[:4]) for member in [process, *children])
        cpu_seconds = self._cpu_seconds - previous_cpu_seconds
        if reason := self._watchdog.check_progress(interval_seconds, cpu_seconds, heartbeat_count):
            self._kill_reason = reason
            self._process.kill()

    def log_crash(self, store: Store) -> bool:
        """Append this dead worker's exit to the crash log of its run in `store`, and return True.

        Return False, and log nothing, if it had no run or was ended by a signal that the run cannot have caused.
        """
        self._process.join()
        if not self._run_key.value or -(self._process.exitcode or 0) in _EXTERNAL_SIGNALS:
            return False
        with store.paths.get_crash_log_path(RunKey.from_string(self._run_key.value.decode())).open("a") as file:
            print(self.describe_exit(), file=file)
        return True

    def describe_exit(self) -> str:
        """Return the watchdog's reason for killing the worker, or else its signal's name or its exit status."""
        exit_code = self._process.exitcode or 0
        return self._kill_reason or (signal.Signals(-exit_code).name if exit_code < 0 else f"exit status {exit_code}")

    def close(self) -> None:
        """Kill the worker, and release its pipe and its lease."""
        self._process.kill()
        self._process.join()
        self.pipe.close()
        self._lease_retainer.close()

    def _serve_jobs(self, supervisor_pid: int, thread_count: int, pipe: Connection) -> None:
        """In the forked process, run each job from `pipe` until one raises."""
        from pipeline.execution.worker import Worker
        from pipeline.training.backend import load_backend

        set_parent_death_signal(supervisor_pid)
        backend, device = load_backend(), "cpu" if self.gpu_id is None else "gpu"
        try:
            with backend.configure_device(thread_count, self.gpu_id):
                while True:
                    Worker(pipe.recv(), device, self._track_run, self._send_heartbeat).run_job()
                    backend.release_tensors()
                    pipe.send(None)
        except Exception as error:
            pipe.send(get_user_message(error) or f"A worker failed:\n{traceback.format_exc()}")

    @contextmanager
    def _track_run(self, record: RunRecord, lease: FileIO) -> Iterator[None]:
        """Show the supervisor that `record` is training. After an error it stays shown, for `log_crash`."""
        self._lease_retainer.retain(lease)
        self._run_kind.value, self._heartbeat_count.value = record.kind.encode(), 0
        self._run_key.value = str(record.key).encode()
        yield
        self._run_kind.value, self._heartbeat_count.value, self._run_key.value = b"", 0, b""
        self._lease_retainer.release()

    def _send_heartbeat(self) -> None:
        self._heartbeat_count.value += 1
