"""A worker: claim a run, train it and persist it, until the job has none left. It never connects to MLflow."""

import errno
import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from io import FileIO

from pipeline.data.dataset import Dataset
from pipeline.errors import redact_credentials
from pipeline.execution.job import Job
from pipeline.execution.watchdog import TRIAL_TIMEOUT_REASON
from pipeline.run import execute_run, persist_run
from pipeline.search.ranking import Ranking
from pipeline.search.study import SweepStudy
from pipeline.search.sweep_spec import SweepSpec
from pipeline.stages.plot import plot_run
from pipeline.stages.prepare import get_prepared_directory
from pipeline.store.record_types import RunKey, RunRecord
from pipeline.store.store import Store
from pipeline.system.files import remove_path
from pipeline.training import auto_config
from pipeline.training.backend import load_backend
from pipeline.training.trial_callback import TrialCallback

_MAX_CRASH_COUNT = 2  # of one run's workers, at which the run is marked as failed
_MAX_ERROR_SUMMARY_LENGTH = 400  # characters


class Worker:
    """Does its part of one job, in the current process."""

    def __init__(
        self,
        job: Job,
        device: str,
        track_run: Callable[[RunRecord, FileIO], AbstractContextManager[None]],
        send_heartbeat: Callable[[], None],
    ) -> None:
        """`device` is cpu or gpu. Each run trains within `track_run(record, lease)`, with a heartbeat per epoch."""
        self.job, self.store, self.device = job, Store(job.store_directory), device
        self.track_run, self.send_heartbeat = track_run, send_heartbeat

    def run_job(self) -> None:
        """Train the job's runs that no other worker holds, then its trials, and then convert its models to ONNX."""
        for key in self.job.run_keys:
            with self._try_lease(key) as lease:
                if lease and (record := self.store.records.load(key, RunRecord)):
                    self.attempt_run(record, lease, None)
        if self.job.should_run_trials:
            self._run_trials()
            self._finalize_top_trials()
        for key in self.job.conversion_keys:
            self._convert_to_onnx(key)

    def attempt_run(self, record: RunRecord, lease: FileIO, trial_callback: TrialCallback | None) -> None:
        """Bring `record`, whose `lease` the caller holds, to a terminal state and persist it.

        A run that has timed out or has crashed its worker twice is marked as failed without training.
        """
        if record.is_finished:
            return
        crash_causes = self.store.records.read_crash_log(record.key)
        if TRIAL_TIMEOUT_REASON in crash_causes:
            limit = "its fraction of sweep.timeout" if record.kind == "baseline" else TRIAL_TIMEOUT_REASON
            record.mark_finished("failed", f"The {record.kind} took longer than {limit}.")
        elif len(crash_causes) >= _MAX_CRASH_COUNT:
            hint = " It may need more memory than there is." if "SIGKILL" in crash_causes else ""
            record.mark_finished("failed", f"The run killed its worker twice ({', '.join(crash_causes)}).{hint}")
        with self.track_run(record, lease):
            if not record.is_finished:
                self._train_run(record, trial_callback)
            persist_run(record, self.store)
        self.store.paths.get_checkpoint_path(record.key).unlink(missing_ok=True)
        remove_path(self.store.get_member_store(record.key).root)

    @contextmanager
    def _try_lease(self, key: RunKey) -> Iterator[FileIO | None]:
        """Hold and yield the lease of the run `key`, or yield None if another worker has it."""
        with ExitStack() as stack:
            with self.store.locks.hold_claim_lock(self.job.parent_id):
                lease = stack.enter_context(self.store.locks.hold_lease(key))
            yield lease

    def _run_trials(self) -> None:
        """Claim and train trials until the study has none left to start."""
        study = SweepStudy(self.store, SweepSpec.from_store(self.store, self.job.parent_id))
        # Without heartbeats, the watchdog would take waiting for an earlier trial to be a hang.
        for trial in study.iterate_claimed_trials(on_wait=self.send_heartbeat):
            if trial.should_replay_failure:
                trial.record.mark_finished("failed", "It failed in the sweep that this is a rerun of.")
                persist_run(trial.record, self.store)
            self.attempt_run(trial.record, trial.lease, trial)
            trial.report_result()

    def _finalize_top_trials(self) -> None:
        """Plot the current top trials and convert a certain winner, while other workers finish the last trials.

        The command does whatever the final ranking still lacks.
        """
        ranking = Ranking.from_store(self.store, self.job.parent_id)
        is_final = ranking.spec.ensemble_size == 1 and all(trial.is_finished for trial in ranking.trials)
        if ranking.best_trial and is_final:
            self._convert_to_onnx(ranking.best_trial.key)
        for trial in ranking.top_trials:
            with self._try_lease(trial.key) as lease:
                if lease:
                    plot_run(trial, self.store.paths.get_run_directory(trial.key), all_plots=True)

    def _convert_to_onnx(self, key: RunKey) -> None:
        with self.store.locks.hold_conversion_lock(key):
            load_backend().convert_run(self.store.paths.get_run_directory(key))

    def _train_run(self, record: RunRecord, trial_callback: TrialCallback | None) -> None:
        """Run stages 3 to 5 for `record` on this device. Any error but a full disk marks the run as failed."""
        dataset = Dataset.from_directory(get_prepared_directory(record.config.data, self.store))
        config = record.config.model_copy(update={"runtime": self.job.runtime})
        record.config = auto_config.resolve_for_device(config, dataset.info, self.device)
        if record.state == "queued":
            record.state, record.started = "running", time.time()
        record.stage_seconds = dict(self.job.stage_seconds)
        persist_run(record, self.store)
        try:
            interval_seconds = self.job.checkpoint_interval_seconds
            state = execute_run(record, dataset, self.store, interval_seconds, trial_callback, self.send_heartbeat)
        except Exception as error:
            traceback_text = traceback.format_exc()
            # A full disk is not the run's fault. Libraries wrap that error in their own, so look for its text.
            for error_number in (errno.ENOSPC, errno.EDQUOT):
                if os.strerror(error_number) in traceback_text:
                    raise OSError(error_number, os.strerror(error_number)) from error
            summary = " ".join(f"{type(error).__name__}: {error}".split())[:_MAX_ERROR_SUMMARY_LENGTH]
            record.mark_finished("failed", redact_credentials(f"{summary}\n\n{traceback_text}"))
        else:
            record.mark_finished(state)
