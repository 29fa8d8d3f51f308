"""The interface of a launcher."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from pipeline.config.schema import RuntimeConfig
from pipeline.execution.job import Job
from pipeline.store.store import Store

type CompletionCallback = Callable[[Job, list[Path]], None]  # receives the job and the code directories


@dataclass(frozen=True)
class LaunchContext:
    """What every launcher needs from the command that creates it."""

    runtime: RuntimeConfig
    code_directories: list[Path]  # where workers import the user's models and metrics from
    log_message: Callable[[str], None] = print
    on_complete: CompletionCallback | None = None  # called within a remote job that finds no more work


class Launcher(Protocol):
    """Runs the workers of a job. A subclass inherits the defaults of a launcher with no remote jobs."""

    # Whether jobs wait in a queue, run on other hosts and outlive the command.
    is_remote: ClassVar[bool] = False

    def __init__(self, launcher_config: Any, context: LaunchContext) -> None:
        """Take the config section `launcher`, in the type that belongs to this launcher."""

    def run_job(self, job: Job, is_finished: Callable[[], bool]) -> None:
        """Submit workers for `job`, and return when they have exited. Poll `is_finished` meanwhile, which may raise."""

    def count_workers(self, job: Job) -> int:
        """Return how many workers `run_job` would start for `job`."""

    def close(self) -> None:
        """Release this process's resources. Remote jobs keep running."""
        return

    @staticmethod
    def list_jobs(store: Store, parent_id: str) -> list[str]:
        """Return the ids of the queued and running remote jobs of the sweep or run `parent_id`."""
        return []

    @staticmethod
    def cancel_jobs(store: Store, parent_id: str) -> int:
        """Cancel the remote jobs of `parent_id`, and return their count."""
        return 0
