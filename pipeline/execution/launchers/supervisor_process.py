"""The command's handle on a supervisor. Loading TensorFlow takes seconds, so an idle one is kept for the next call."""

import json
import os
import re
import select
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from pipeline.errors import DensesweepError

if TYPE_CHECKING:  # every command imports this module as it exits, also those that need no config
    from pipeline.config.schema import RuntimeConfig

# Environment variables with these prefixes can change floating-point results, except for the allowed ones.
_NUMERIC_PREFIXES = ("TF_", "XLA_", "KERAS_", "ONEDNN_", "DNNL_", "MKL_", "NVIDIA_TF32_")
_ALLOWED_PREFIXES = ("TF_CPP_", "TF_GPU_ALLOCATOR", "KERAS_HOME")
_POLL_INTERVAL_SECONDS = 0.25
_EXIT_TIMEOUT_SECONDS = 0.3
_LOG_TAIL_LINE_COUNT = 15


class SupervisorProcess:
    """A running execution/supervisor.py. `stop` ends it, as does dropping the last reference to this object."""

    def __init__(self, runtime: RuntimeConfig) -> None:
        self.runtime, self.is_busy = runtime, False
        self.log_file = tempfile.TemporaryFile()  # noqa: SIM115 - the libraries' stderr, shown only after a crash
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "pipeline.execution.supervisor", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log_file,
            env=build_worker_environment(runtime),
            bufsize=0,
        )
        self.stop = weakref.finalize(self, _stop_process, self.process, self.log_file)

    def send_request(self, request: object) -> None:
        """Write `request` as a line of JSON, unless the supervisor has died."""
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(request).encode() + b"\n")

    def execute_request(self, request: object, on_poll: Callable[[], object]) -> bool:
        """Send `request`, and call `on_poll` while waiting for the reply. Return False if the supervisor died first.

        Raise DensesweepError if the reply is an error message.
        """
        assert self.process.stdout
        self.is_busy = True
        self.send_request(request)
        # Its workers hold the pipe open for a moment after its death, so poll the process too.
        while (
            not select.select([self.process.stdout], [], [], _POLL_INTERVAL_SECONDS)[0] and self.process.poll() is None
        ):
            on_poll()
        if not (reply := self.process.stdout.readline()):
            return False
        if error_message := json.loads(reply):
            raise DensesweepError(error_message)
        self.is_busy = False
        return True

    def read_log_tail(self) -> str:
        """Return the last lines of the supervisor's stderr."""
        self.log_file.seek(0)
        return "\n".join(self.log_file.read().decode(errors="replace").splitlines()[-_LOG_TAIL_LINE_COUNT:])


class _IdleSupervisor(threading.local):
    """Per thread, since Linux ends a supervisor with the thread that started it."""

    supervisor: SupervisorProcess | None = None
    inherited_state: object = None


_idle = _IdleSupervisor()


def acquire_supervisor(runtime: RuntimeConfig) -> SupervisorProcess:
    """Return the idle supervisor if its directory and environment still suit `runtime`, or else a new one."""
    supervisor, _idle.supervisor = _idle.supervisor, None
    if supervisor and supervisor.process.poll() is None and _idle.inherited_state == _get_inherited_state(runtime):
        return supervisor
    return SupervisorProcess(runtime)


def release_supervisor(supervisor: SupervisorProcess) -> None:
    """End the workers of `supervisor`, which hold the user's code and data. Keep it idle, unless it failed mid-job."""
    if supervisor.is_busy:
        supervisor.stop()
        return
    supervisor.send_request(None)
    # Recorded now and not at its start, since libraries set environment variables as a call imports them.
    _idle.supervisor, _idle.inherited_state = supervisor, _get_inherited_state(supervisor.runtime)


def stop_idle_supervisor() -> None:
    if _idle.supervisor:
        _idle.supervisor.stop()
    _idle.supervisor = None


def build_worker_environment(runtime: RuntimeConfig, inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the environment `inherited` with each variable that affects numerical results taken from `runtime`."""
    environment = {
        name: value
        for name, value in inherited.items()
        if not name.startswith(_NUMERIC_PREFIXES) or name.startswith(_ALLOWED_PREFIXES)
    }
    if cuda_directory_flag := re.search(r"--xla_gpu_cuda_data_dir=\S+", inherited.get("XLA_FLAGS", "")):
        environment["XLA_FLAGS"] = cuda_directory_flag[0]
    return environment | {
        "KERAS_BACKEND": "tensorflow",
        "TF_ENABLE_ONEDNN_OPTS": str(int(runtime.onednn)),
        "OMP_NUM_THREADS": str(runtime.threads),
        "OPENBLAS_NUM_THREADS": "1",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # the order of nvidia-smi
        "CUDA_CACHE_MAXSIZE": str(2**32 - 1),  # a GPU newer than TensorFlow compiles its kernels, once if they fit
        "MPLBACKEND": "Agg",
        "JE_ARROW_MALLOC_CONF": "background_thread:false",  # forking is safe only in a process with one thread
    }


def _get_inherited_state(runtime: RuntimeConfig) -> object:
    """Return what a new supervisor would inherit: its parent, its working directory and its environment."""
    directory_stat = Path().stat()
    return os.getpid(), directory_stat.st_dev, directory_stat.st_ino, build_worker_environment(runtime)


def _stop_process(process: subprocess.Popen[bytes], log_file: IO[bytes]) -> None:
    """Close the supervisor's stdin, and kill it if it is slow to exit. That is safe, since all writes are atomic."""
    assert process.stdin and process.stdout
    process.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_TIMEOUT_SECONDS)
    process.kill()
    process.wait()
    process.stdout.close()
    log_file.close()
