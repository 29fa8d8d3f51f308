"""Job scheduling for a command: queueing runs, launching workers, and waiting for them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.config.compose import ConfigRequest
from pipeline.config.schema import DataConfig, RootConfig, RunConfig
from pipeline.errors import DensesweepError
from pipeline.execution.job import Job
from pipeline.execution.launchers.protocol import CompletionCallback, LaunchContext, Launcher
from pipeline.execution.launchers.registry import get_launcher_type
from pipeline.orchestration.progress import ProgressDisplay
from pipeline.orchestration.session import Session
from pipeline.store.record_types import RunKey, RunRecord

if TYPE_CHECKING:
    from pipeline.run import PreparedData
    from pipeline.serving.features import Preprocessing

_POLL_INTERVAL_SECONDS = 0.25


@dataclass(frozen=True)
class JobScheduler:
    """Trains runs on the workers of one launcher. Create it with `open_scheduler`."""

    session: Session
    config: RootConfig
    launcher: Launcher
    code_directories: list[Path]  # where workers import custom models and metrics from

    def load_data(
        self, data_config: DataConfig, preprocessing: Preprocessing | None = None, *, log_overview: bool = True
    ) -> PreparedData:
        """Download and prepare the data of `data_config`. `preprocessing` is reused if given, and fitted otherwise."""
        from pipeline.data.overview import format_data_overview
        from pipeline.run import load_data

        prepared = load_data(data_config, self.session.store, preprocessing, self.session.display.log_message)
        if log_overview:
            self.session.display.log_message(format_data_overview(prepared.dataset.info, verbose=False))
        return prepared

    def build_job(
        self,
        parent_id: str,
        prepared: PreparedData,
        configs: Sequence[RunConfig],
        *,
        max_worker_count: int,
        run_keys: Sequence[RunKey] = (),
        should_run_trials: bool = False,
        timeouts_by_kind: dict[str, float | None] | None = None,
    ) -> Job:
        """Return a job whose memory estimates fit `prepared` and the largest model in `configs`.

        The keyword arguments are the fields of `Job` with the same names.
        """
        from pipeline.training import auto_config

        parameter_count = max(auto_config.count_parameters(config, prepared.dataset.info) for config in configs)
        return Job(
            store_directory=self.session.store.root,
            parent_id=parent_id,
            runtime=self.config.runtime,
            run_keys=list(run_keys),
            should_run_trials=should_run_trials,
            max_worker_count=max_worker_count,
            data_bytes=prepared.dataset.size_bytes,
            network_bytes=parameter_count * auto_config.BYTES_PER_PARAMETER,
            scoring_bytes=prepared.dataset.info.scoring_memory_bytes,
            checkpoint_interval_seconds=self.config.store.checkpoint_seconds,
            stall_timeout_seconds=self.config.sweep.stall_seconds,
            timeouts_by_kind=timeouts_by_kind or {},
            stage_seconds=prepared.stage_seconds,
        )

    def enqueue_runs(self, records: Sequence[RunRecord]) -> list[RunKey]:
        """Save `records` as queued, and return the keys of those that still have to be trained.

        A run that is already stored resumes, unless it failed, in which case it restarts.
        """
        store = self.session.store
        for record in records:
            existing = store.records.load(record.key)
            if existing and existing.state == "failed":
                store.paths.get_crash_log_path(record.key).unlink(missing_ok=True)
            if not existing or existing.state == "failed":
                store.records.save(record)
        return store.records.filter_unfinished_keys([record.key for record in records])

    def has_claimable_runs(self, run_keys: list[RunKey]) -> bool:
        """Return whether any run in `run_keys` is unfinished and not leased to a worker."""
        store = self.session.store
        return any(map(store.locks.is_lease_free, store.records.filter_unfinished_keys(run_keys)))

    def require_not_cancelled(self, parent_id: str) -> None:
        """Raise DensesweepError if a `cancel` command is waiting for `parent_id` to stop."""
        if self.session.store.locks.is_cancel_requested(parent_id):
            raise DensesweepError("It was cancelled. Finished work is kept, and the same command resumes it.")

    def run_job(
        self, job: Job, is_finished: Callable[[], bool], needs_workers: Callable[[], bool], on_poll: Callable[[], None]
    ) -> None:
        """Launch workers for `job` whenever `needs_workers`, until `is_finished`. Call `on_poll` periodically.

        This also waits for runs that another command's workers hold. Raises DensesweepError on cancellation.
        """

        def poll_job() -> bool:
            on_poll()
            self.require_not_cancelled(job.parent_id)
            return is_finished()

        while not poll_job():
            if needs_workers():
                self.launcher.run_job(job, poll_job)
            else:
                time.sleep(_POLL_INTERVAL_SECONDS)

    def train_runs(
        self, records: Sequence[RunRecord], prepared: PreparedData, metric: str, label: str, *, quiet: bool = False
    ) -> list[RunRecord]:
        """Train `records`, which share one parent, and return their stored records in order, failed ones included.

        The progress display shows `label` and the validation score of `metric`.
        """
        store, pending_keys = self.session.store, self.enqueue_runs(records)
        all_keys, configs = [record.key for record in records], [record.config for record in records]
        job = self.build_job(
            records[0].parent_id, prepared, configs, run_keys=pending_keys, max_worker_count=len(pending_keys)
        )
        display = ProgressDisplay(quiet=True) if quiet else self.session.display
        with display.track_progress(store, lambda: all_keys, len(records), metric, label) as refresh_progress:
            self.run_job(
                job,
                is_finished=lambda: not store.records.filter_unfinished_keys(pending_keys),
                needs_workers=lambda: self.has_claimable_runs(pending_keys),
                on_poll=refresh_progress,
            )
        return [record for key in all_keys if (record := store.records.load(key, RunRecord))]


@contextmanager
def open_scheduler(
    session: Session, config: RootConfig, request: ConfigRequest, on_complete: CompletionCallback | None = None
) -> Iterator[JobScheduler]:
    """Start the launcher in `config` and yield its scheduler. Meanwhile `clean` and `delete` cannot remove data.

    A remote job calls `on_complete` when it finds no more work.
    """
    session.store.initialize_for_training()
    context = LaunchContext(config.runtime, request.code_directories, session.display.log_message, on_complete)
    launcher = get_launcher_type(config.launcher.name)(config.launcher, context)
    with closing(launcher), session.store.locks.hold_usage_lock():
        yield JobScheduler(session, config, launcher, request.code_directories)
