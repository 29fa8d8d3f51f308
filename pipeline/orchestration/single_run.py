"""Training one run outside a sweep, which `train`, `rerun` and `refit` share."""

import itertools
from contextlib import ExitStack
from typing import TYPE_CHECKING

from pipeline.config.compose import ConfigRequest
from pipeline.config.schema import RootConfig, RunConfig
from pipeline.config.tree import flatten_tree
from pipeline.errors import DensesweepError
from pipeline.evaluation.metrics import get_primary_metric
from pipeline.orchestration.job_scheduler import open_scheduler
from pipeline.orchestration.orphaned_state import remove_orphaned_state
from pipeline.orchestration.results import RunResult
from pipeline.orchestration.session import Session
from pipeline.store.record_types import Record, RunKey, RunRecord, SingleRunRecord, get_experiment_name
from pipeline.system.files import hash_json

if TYPE_CHECKING:
    from pipeline.serving.features import Preprocessing

_RUN_NAME_KEYS = ("model.activation", "model.width", "optimizer.learning_rate")


def schedule_single_run(
    session: Session,
    config: RootConfig,
    request: ConfigRequest,
    original: Record | None = None,
    preprocessing: Preprocessing | None = None,
) -> RunRecord:
    """Train `config` as a single run, or resume an interrupted one, and return its finished record.

    `original` is the run that this is a rerun of. `preprocessing` is reused if given, and fitted otherwise.
    Raises DensesweepError if the run fails, but returns a run that diverged.
    """
    with open_scheduler(session, config, request) as scheduler, ExitStack() as locks:
        from pipeline.training import auto_config

        prepared, store = scheduler.load_data(config.data, preprocessing), session.store
        data_info = prepared.dataset.info
        run_config = config.to_run_config().model_copy(update={"data": prepared.data_config})
        run_config = auto_config.resolve_auto_values(run_config, data_info)
        auto_config.require_model_memory(run_config, data_info)
        config_hash = hash_json([run_config.model_dump(exclude_defaults=True), original and str(original.key)])
        # Take the first id for this config that is neither finished nor locked: a new one, or an interrupted run's.
        for suffix in itertools.count(1):
            parent_id = f"run-{config_hash[:10]}-{suffix}"
            if (existing := store.records.load_if_intact(RunKey(parent_id))) and existing.is_finished:
                continue
            if locks.enter_context(store.locks.hold_command_lock(parent_id)):
                break
        remove_orphaned_state(session.tracking_target, parent_id)
        for message in store.cleanup.quarantine_corrupt_runs(parent_id):
            session.display.log_message(message)
        record = SingleRunRecord(
            key=RunKey(parent_id),
            name=f"rerun of {original.name}" if original else _format_run_name(run_config, request),
            experiment=get_experiment_name(run_config.data),
            config=run_config,
            rerun_of=original.key if original else None,
        )
        session.tracker.schedule_sync(parent_id, recreate_deleted=True)
        (finished_run,) = scheduler.train_runs([record], prepared, get_primary_metric(data_info.target), "run")
    session.tracker.flush()
    if finished_run.state == "failed":
        raise DensesweepError(f"The run failed: {finished_run.error}")
    return finished_run


def _format_run_name(config: RunConfig, request: ConfigRequest) -> str:
    """Return the name of the selected experiment, or "train", followed by the main hyperparameters."""
    from pipeline.search.sweep_spec import format_point

    values = flatten_tree(config.model_dump())
    prefix = request.overrides.groups.get("experiment", "train")
    return f"{prefix} {format_point({key: values[key] for key in _RUN_NAME_KEYS if key in values})}"


def build_run_result(session: Session, record: RunRecord) -> RunResult:
    """Return the public API's view of the finished run `record`."""
    run_id = session.tracking_target.get_run_id(record.key)
    return RunResult(
        run_id=run_id,
        state=record.state,
        epochs=record.epochs,
        weights_sha256=record.weights_sha256,
        metrics=record.metrics,
        findings=record.findings,
        folder=session.store.paths.get_run_directory(record.key),
        rerun_command=session.tracking_target.format_command("rerun", run_id),
    )
