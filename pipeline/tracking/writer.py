"""Syncing the store's records to MLflow.

A sync is idempotent. It may be killed or disconnected at any line, so it queries what MLflow has before it resends.
"""

import filecmp
import itertools
import os
import time
from contextlib import suppress
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from pipeline.evaluation.metric_keys import SELECTED_EPOCH_KEY
from pipeline.search.ranking import Ranking
from pipeline.store.paths import RECORD_FILENAME
from pipeline.store.record_types import EnsembleRecord, FinalistRecord, Record, RunKey, RunRecord, TrialRecord
from pipeline.system.files import find_checksum_mismatches, remove_path
from pipeline.tracking import rank_tags, run_data, saved_views
from pipeline.tracking.mlflow_private import EXPERIMENT_KIND_TAGS, count_metric_points
from pipeline.tracking.tracking_target import SyncState, TrackingTarget, read_sync_states

_STATUS_BY_STATE = {
    "running": "RUNNING",
    "complete": "FINISHED",
    "pruned": "FINISHED",
    "diverged": "FAILED",
    "failed": "FAILED",
}
_FIRST_SYNC_DELAY_SECONDS = 2  # a trial that finishes within this time is synced once, in one batch
_SUMMARY_INTERVAL_FACTOR = 20  # a sweep's summary reads all its trials, so it is limited to 1/20 of the time


class MlflowWriter:
    """Syncs the records of `tracking_target.store` through `client`. Callers hold `tracking_target.lock_writer()`."""

    def __init__(self, tracking_target: TrackingTarget, client: MlflowClient) -> None:
        self.tracking_target, self.store, self.client = tracking_target, tracking_target.store, client
        self.deleted_parents: set[str] = set()  # ids of the parents that the user has deleted in MLflow
        self.upload_count = 0
        self._experiment_ids: dict[str, str] = {}  # by `Record.experiment`
        self._synced_keys: set[RunKey] = set()  # finished and synced, so skipped except in a full sync
        self._verified_keys: set[RunKey] = set()  # runs whose artifacts this writer has uploaded or compared
        self._summarized_sweep_keys: set[RunKey] = set()  # sweeps whose summary is newer than all their runs' uploads
        self._next_summary_time = 0.0
        self._start_time = time.time()

    def sync_parent(self, parent_id: str, is_full_sync: bool) -> bool:
        """Sync `parent_id` and its runs, and return whether all are finished and synced, or deleted in MLflow.

        Unless `is_full_sync`, runs that were synced as finished are skipped, and a sweep's summary is rate-limited.
        """
        parent_key = RunKey(parent_id)
        if self._is_parent_deleted(parent_id):
            self.deleted_parents.add(parent_id)
            return True
        if not (self.tracking_target.read_sync_state(parent_key) or SyncState()).run_id:
            self._sync_run(parent_key)
        # Finalists follow the trials, whose run ids they name. The sweep is last, since its description links to them.
        child_keys = [
            key
            for record_type in (TrialRecord, FinalistRecord, EnsembleRecord)
            for key in self.store.records.list_keys(parent_id, record_type)
        ]
        previous_upload_count = self.upload_count
        for key in child_keys:
            if is_full_sync or key not in self._synced_keys:
                self._sync_and_mark_run(key)
        if self.upload_count != previous_upload_count:
            self._summarized_sweep_keys.discard(parent_key)
        if is_full_sync or not child_keys or time.monotonic() > self._next_summary_time:
            start_time = time.monotonic()
            self._sync_and_mark_run(parent_key)
            self._next_summary_time = start_time + _SUMMARY_INTERVAL_FACTOR * (time.monotonic() - start_time)
        return self._synced_keys.issuperset([parent_key, *child_keys])

    def reset_deleted_parent(self, parent_id: str) -> None:
        """If `parent_id` was deleted in MLflow, delete its remaining runs so that the next sync recreates them all."""
        if self._is_parent_deleted(parent_id):
            self._delete_runs(self.tracking_target.sync_directory / parent_id)
            self._synced_keys -= set(self.store.records.list_keys(parent_id))
            self._experiment_ids.clear()

    def delete_parent(self, parent_id: str, sync_state_directory: Path) -> None:
        """Delete the saved views and MLflow runs of `parent_id`, and then its `sync_state_directory`."""
        experiment_ids = {sync_state.experiment_id for sync_state in read_sync_states(sync_state_directory)}
        for experiment_id in experiment_ids - {None}:
            for tag_key in saved_views.list_view_tag_keys(parent_id):
                with suppress(MlflowException):  # it has no view, or its experiment is deleted too
                    self.client.delete_experiment_tag(experiment_id, tag_key)
        self._delete_runs(sync_state_directory)

    def _delete_runs(self, sync_state_directory: Path) -> None:
        """Delete the MLflow runs that `sync_state_directory` names, and then the directory."""
        for sync_state in read_sync_states(sync_state_directory):
            if sync_state.run_id and self._fetch_active_run(sync_state.run_id):
                self.client.delete_run(sync_state.run_id)
        remove_path(sync_state_directory)

    def _is_parent_deleted(self, parent_id: str) -> bool:
        """Return whether `parent_id` had an MLflow run that has since been deleted there."""
        sync_state = self.tracking_target.read_sync_state(RunKey(parent_id))
        return bool(sync_state and sync_state.run_id and not self._fetch_active_run(sync_state.run_id))

    def _fetch_active_run(self, run_id: str) -> Run | None:
        """Return the MLflow run `run_id`, or None if it is deleted or does not exist."""
        try:
            run = self.client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None

    def _sync_and_mark_run(self, key: RunKey) -> None:
        """Sync the record `key`, and note in `_synced_keys` whether later syncs can skip it."""
        if self._sync_run(key):
            self._synced_keys.add(key)
        else:
            self._synced_keys.discard(key)

    def _sync_run(self, key: RunKey) -> bool:
        """Upload what MLflow lacks of the record `key`. Return whether it is finished and synced, or deleted there."""
        run_directory = self.store.paths.get_run_directory(key)
        file_stats, record = _read_file_stats(run_directory), self.store.records.load_if_intact(key)
        if not record or record.state == "queued":
            return False
        status, is_sweep = self._get_run_status(record), record.kind == "sweep"
        sync_state = self.tracking_target.read_sync_state(key)
        is_new_trial = record.kind == "trial" and time.time() < record.started + _FIRST_SYNC_DELAY_SECONDS
        if not sync_state and status == "RUNNING" and is_new_trial:
            return False
        if sync_state and sync_state.run_id and key not in self._verified_keys:
            sync_state.files = {
                name: file_stat
                for name, file_stat in sync_state.files.items()
                if self._is_artifact_intact(sync_state, run_directory / name)
            }
        self._verified_keys.add(key)
        is_summary_stale = is_sweep and key not in self._summarized_sweep_keys
        if sync_state and (sync_state.files, sync_state.status) == (file_stats, status) and not is_summary_stale:
            return record.is_finished

        run = None
        if sync_state and sync_state.run_id and not (run := self._fetch_active_run(sync_state.run_id)):
            return True  # the user has deleted it
        if isinstance(record, RunRecord) and find_checksum_mismatches(run_directory, record.checksums):
            return False  # MLflow's copy may be the intact one
        if not sync_state or not run:
            sync_state, run = self._find_or_create_run(record, may_exist=bool(sync_state))
        self._log_run_data(record, run, sync_state)
        self._upload_artifacts(record, sync_state, file_stats)
        # After an interrupted first sync, the status in MLflow is unknown.
        is_status_unknown = sync_state.status is None and bool(run.data.metrics or run.data.params)
        if status != (sync_state.status or "RUNNING") or is_status_unknown:
            self.client.set_terminated(sync_state.run_id, status, record.end_time and int(record.end_time * 1000))
        self.tracking_target.write_sync_state(
            key, sync_state.model_copy(update={"files": file_stats, "status": status})
        )
        self.upload_count += 1
        return record.is_finished

    def _get_run_status(self, record: Record) -> str:
        """Return MLflow's status for `record`, which is KILLED if it is unfinished and no process is running it."""
        if not record.is_finished:
            locks = self.store.locks
            if not locks.is_in_use(record.parent_id) if record.kind == "sweep" else locks.is_lease_free(record.key):
                return "KILLED"
        return _STATUS_BY_STATE[record.state]

    def _log_run_data(self, record: Record, run: Run, sync_state: SyncState) -> None:
        """Log the metrics, params and tags of `record` that `run` lacks, in one batch, and a sweep's summary."""
        point_counts = count_metric_points(run)
        if isinstance(record, RunRecord) and SELECTED_EPOCH_KEY not in point_counts:
            # Any metrics other than the learning curves are those of a failed attempt, which a retry replaces.
            point_counts = {name: count for name, count in point_counts.items() if name in record.curves}
        ranking = Ranking.from_store(self.store, record.parent_id) if record.kind == "sweep" else None
        params = [param for param in run_data.build_params(record, ranking) if param.key not in run.data.params]
        tags = run_data.build_tags(record, self.tracking_target, ranking, run.data.tags)
        metrics = run_data.build_metrics(record, point_counts)
        self.client.log_batch(sync_state.run_id, metrics, params, tags, synchronous=True)
        if ranking:
            self._update_sweep_summary(ranking, str(sync_state.experiment_id), record.started)
            self._summarized_sweep_keys.add(record.key)

    def _update_sweep_summary(self, ranking: Ranking, experiment_id: str, start_time: float) -> None:
        """Write a sweep's three saved views, dated `start_time` in Unix seconds, and the ranks of its runs."""
        for tag_key, tag_value in (
            saved_views.build_trials_view(ranking, self.tracking_target, start_time),
            saved_views.build_sweeps_view(ranking, start_time),
            saved_views.build_follow_up_view(ranking, self.tracking_target, start_time),
        ):
            self.client.set_experiment_tag(experiment_id, tag_key, tag_value)
        rank_tags.update_rank_tags(self.client, self.tracking_target, ranking, experiment_id)

    def _upload_artifacts(self, record: Record, sync_state: SyncState, file_stats: dict[str, tuple[int, int]]) -> None:
        """Upload the entries of the run directory whose `file_stats` differ from those in `sync_state`.

        The record's own file, which changes with every epoch, is uploaded only when the run has finished.
        """
        if self._get_artifact_directory(sync_state).parent.is_symlink():
            return  # it links into a read-only store: see `TrackingTarget.create_writable_mirror`
        run_directory = self.store.paths.get_run_directory(record.key)
        for name, file_stat in file_stats.items():
            if file_stat != sync_state.files.get(name) and (record.is_finished or name != RECORD_FILENAME):
                if (run_directory / name).is_dir():
                    self.client.log_artifacts(sync_state.run_id, str(run_directory / name), name)
                else:  # MLflow writes a local artifact atomically
                    self.client.log_artifact(sync_state.run_id, str(run_directory / name))

    def _get_artifact_directory(self, sync_state: SyncState) -> Path:
        """Return the directory in the store to which MLflow copies the artifacts of the run of `sync_state`."""
        return self.tracking_target.artifact_directory / "experiment" / str(sync_state.run_id) / "artifacts"

    def _is_artifact_intact(self, sync_state: SyncState, source_path: Path) -> bool:
        """Return whether MLflow's copy of the file or directory `source_path` equals it. An external one is trusted."""
        if self.tracking_target.external_uri or source_path.name == RECORD_FILENAME:
            return True
        artifact_path = self._get_artifact_directory(sync_state) / source_path.name
        source_files = (path for path in [source_path, *source_path.rglob("*")] if path.is_file())
        file_pairs = [(path, artifact_path / path.relative_to(source_path)) for path in source_files]
        return all(copy.is_file() and filecmp.cmp(source, copy, shallow=False) for source, copy in file_pairs)

    def _find_or_create_run(self, record: Record, may_exist: bool) -> tuple[SyncState, Run]:
        """Return a new sync state and the MLflow run of a `record` whose run id is unknown.

        `may_exist` means that a creation was requested, whose response may have been lost.
        """
        tags = run_data.build_identity_tags(record, self.tracking_target)
        experiment_id = self._get_or_create_experiment(record)
        run, start_time_ms = None, int(record.started * 1000)
        if may_exist or record.started < self._start_time:  # an older record's sync state may have been lost
            # A deleted record may have had the same key, but not the same start time.
            tag_filter = f"tags.`{run_data.RECORD_KEY_TAG}` = '{tags[run_data.RECORD_KEY_TAG]}'"
            runs = self.client.search_runs([experiment_id], f"{tag_filter} AND attributes.start_time = {start_time_ms}")
            run = next(iter(runs), None)
        if not run:
            self.tracking_target.write_sync_state(record.key, SyncState())
            run = self.client.create_run(
                experiment_id, start_time_ms, tags, record.name[: run_data.MAX_RUN_NAME_LENGTH]
            )
        sync_state = SyncState(run_id=run.info.run_id, experiment_id=experiment_id)
        self.tracking_target.write_sync_state(record.key, sync_state)
        return sync_state, run

    def _get_or_create_experiment(self, record: Record) -> str:
        """Return the experiment id of the parent of `record` or, if it has none yet, that of its data set.

        A deleted experiment keeps its name reserved, so its successors are named "NAME (2)", "NAME (3)" and so on.
        """
        parent_state = self.tracking_target.read_sync_state(RunKey(record.parent_id))
        if parent_state and parent_state.experiment_id:
            return parent_state.experiment_id
        for number in itertools.count(1):
            if record.experiment in self._experiment_ids:
                break
            name = record.experiment + (f" ({number})" if number > 1 else "")
            experiment = self.client.get_experiment_by_name(name)
            if not experiment:
                local_uri = f"{self.tracking_target.artifact_directory.as_uri()}/experiment"
                artifact_uri = None if self.tracking_target.is_server else local_uri
                experiment_id = self.client.create_experiment(name, artifact_uri, EXPERIMENT_KIND_TAGS)
                self._experiment_ids[record.experiment] = experiment_id
            elif experiment.lifecycle_stage == "active":
                self._experiment_ids[record.experiment] = experiment.experiment_id
        return self._experiment_ids[record.experiment]


def _read_file_stats(directory: Path) -> dict[str, tuple[int, int]]:
    """Return the size in bytes and the mtime in nanoseconds of each non-hidden entry of `directory`, by name."""
    file_stats = {}
    for entry in os.scandir(directory) if directory.is_dir() else ():
        if entry.name[0] != ".":
            with suppress(OSError):  # another host has just replaced it, so the next sync finds it
                file_stats[entry.name] = (entry.stat().st_size, entry.stat().st_mtime_ns)
    return file_stats
