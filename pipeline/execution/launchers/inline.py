"""One worker in the calling process, for debuggers, profilers and tests."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from unittest.mock import patch

from pipeline.config.custom_code import build_subprocess_environment, unload_user_code_on_exit
from pipeline.config.schema import INLINE_TIMEOUT_MESSAGE, InlineLauncherConfig
from pipeline.errors import InputError
from pipeline.execution.job import Job
from pipeline.execution.launchers.protocol import LaunchContext, Launcher
from pipeline.execution.launchers.supervisor_process import build_worker_environment
from pipeline.execution.placement import assign_worker_devices, list_candidate_gpus
from pipeline.system.imports import KERAS_OPTIONAL_MODULES, unhide_modules

_POLL_INTERVAL_SECONDS = 0.25


class _PollInterrupt(BaseException):
    """Carries an error of the command, such as a cancellation, past the handler that marks a run as failed."""


class InlineLauncher(Launcher):
    """Trains without a supervisor, so no watchdog stops a run that hangs, and a crash ends the command."""

    def __init__(self, launcher_config: InlineLauncherConfig, context: LaunchContext) -> None:
        self._gpu_count, self._context = launcher_config.gpus, context
        self._exit_stack = ExitStack()
        self._exit_stack.enter_context(unload_user_code_on_exit(context.code_directories))

    def close(self) -> None:
        self._exit_stack.close()

    def count_workers(self, job: Job) -> int:
        return 1

    def run_job(self, job: Job, is_finished: Callable[[], bool]) -> None:
        from threadpoolctl import threadpool_limits

        from pipeline.execution.worker import Worker
        from pipeline.training.backend import load_backend

        if job.timeouts_by_kind.get("trial"):  # of a stored sweep, which the config check does not see
            raise InputError(INLINE_TIMEOUT_MESSAGE)
        gpus = list_candidate_gpus(job, self._gpu_count, self._context.log_message)
        (gpu_id,) = assign_worker_devices(job, 1, self._gpu_count, job.runtime.threads, gpus)
        unhide_modules(*KERAS_OPTIONAL_MODULES)  # the boosting baseline and a user's code may import them
        next_poll_time = 0.0

        def poll_command() -> None:
            nonlocal next_poll_time
            if time.monotonic() >= next_poll_time:
                try:
                    is_finished()
                except Exception as error:
                    raise _PollInterrupt(error) from None
                next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS

        # The environment and the BLAS thread count of a local worker, on which the weights' bits depend.
        environment = build_subprocess_environment(self._context.code_directories)
        environment = build_worker_environment(job.runtime, environment)
        with patch.dict(os.environ, environment), threadpool_limits(1, "blas"):
            backend = load_backend()
            try:
                with backend.configure_device(job.runtime.threads, gpu_id):
                    Worker(job, "cpu" if gpu_id is None else "gpu", lambda *_: nullcontext(), poll_command).run_job()
            except _PollInterrupt as interrupt:
                raise interrupt.args[0] from None
            finally:
                backend.release_tensors()
