"""Workers on this machine, forked by a supervisor process."""

import functools
from collections.abc import Callable

from pipeline.config.schema import LocalLauncherConfig
from pipeline.errors import DensesweepError
from pipeline.execution.job import Job
from pipeline.execution.launchers.protocol import LaunchContext, Launcher
from pipeline.execution.launchers.supervisor_process import SupervisorProcess, acquire_supervisor, release_supervisor
from pipeline.execution.placement import assign_worker_devices, list_candidate_gpus
from pipeline.system import machine

_MAX_ATTEMPTS = 5  # per job, while signals keep killing the supervisor


class LocalLauncher(Launcher):
    """Starts its supervisor at once, so that TensorFlow loads while the command prepares the data."""

    def __init__(
        self, launcher_config: LocalLauncherConfig, context: LaunchContext, core_count: int | None = None
    ) -> None:
        """`core_count` limits `launcher.workers=auto`. By default it is that of this process."""
        self._config, self._code_directories = launcher_config, context.code_directories
        self._core_count = core_count or machine.get_cpu_count()
        self._log_once = functools.cache(context.log_message)
        self.supervisor = acquire_supervisor(context.runtime)

    def count_workers(self, job: Job) -> int:
        return len(self._assign_devices(job))

    def run_job(self, job: Job, is_finished: Callable[[], bool]) -> None:
        request = [job.model_dump(mode="json"), self._assign_devices(job), list(map(str, self._code_directories))]
        for attempt in range(_MAX_ATTEMPTS):
            if attempt:
                self.supervisor = SupervisorProcess(self.supervisor.runtime)
            if self.supervisor.execute_request(request, is_finished):
                return
            if (exit_code := self.supervisor.process.wait()) >= 0:
                break
        raise DensesweepError(
            f"The workers' supervisor ended with status {exit_code}:\n{self.supervisor.read_log_tail()}"
        )

    def close(self) -> None:
        release_supervisor(self.supervisor)

    def _assign_devices(self, job: Job) -> list[str | None]:
        gpus = list_candidate_gpus(job, self._config.gpus, self._log_once)
        return assign_worker_devices(job, self._config.workers, self._config.gpus, self._core_count, gpus)
