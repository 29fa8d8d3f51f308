"""A sweep's steps up to its last trial: building its spec, warm start, resuming, baselines, and running the trials."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from pydantic import JsonValue

from pipeline.config import custom_code
from pipeline.config.compose import ConfigRequest
from pipeline.config.schema import SweepConfig
from pipeline.config.search_space import SearchSpace
from pipeline.data.overview import OVERVIEW_FILENAME, format_data_overview
from pipeline.errors import InputError
from pipeline.execution.job import Job
from pipeline.execution.watchdog import TRIAL_TIMEOUT_REASON
from pipeline.models import boosting_baseline
from pipeline.orchestration.job_scheduler import JobScheduler
from pipeline.orchestration.orphaned_state import remove_orphaned_state
from pipeline.orchestration.repair import repair_corrupt_runs
from pipeline.orchestration.run_lookup import find_sweep
from pipeline.orchestration.session import Session
from pipeline.orchestration.sweep_winner import open_sweep_data, write_sweep_report
from pipeline.report.html_report import describe_baseline_failures
from pipeline.run import PreparedData, persist_run
from pipeline.search.fitted_preprocessing import find_resumed_sweep_spec
from pipeline.search.journal import repair_journal
from pipeline.search.ranking import Ranking
from pipeline.search.sampling import require_feasible_point
from pipeline.search.study import SweepStudy
from pipeline.search.sweep_spec import SweepSpec
from pipeline.search.time_budget import compute_baseline_timeout
from pipeline.store.paths import build_baseline_key
from pipeline.store.record_types import (
    BaselineRecord,
    EnsembleRecord,
    RunKey,
    SweepRecord,
    TrialRecord,
    get_experiment_name,
)
from pipeline.system.files import write_text_atomically
from pipeline.training import auto_config

_REPORT_INTERVAL_SECONDS = 30  # between rewrites of a running sweep's report
_LINEAR_BASELINE_STEPS = 1200


def prepare_sweep(
    scheduler: JobScheduler, space: SearchSpace, request: ConfigRequest
) -> tuple[SweepSpec, PreparedData]:
    """Prepare the data, and return it with the sweep's spec, named after a stored sweep with the same identity."""
    config, store = scheduler.config, scheduler.session.store
    data_config, preprocessing, metric_sha256 = config.data, None, None
    if "." in config.sweep.metric:
        metric_sha256 = custom_code.require_importable_function(
            "sweep.metric", config.sweep.metric, request.code_directories
        )
    if stored_spec := find_resumed_sweep_spec(store, config.sweep.name, data_config):
        current_paths = data_config.model_dump(include={"path", "test_path"})
        data_config = stored_spec.base_config.data.model_copy(update=current_paths)
        preprocessing, metric_sha256 = stored_spec.data_info, stored_spec.metric_sha256 and metric_sha256
    prepared = scheduler.load_data(data_config, preprocessing)
    sweep_config = _apply_warm_start(config.sweep, prepared, scheduler.session)
    config = config.model_copy(update={"data": prepared.data_config, "sweep": sweep_config})
    spec = SweepSpec.from_config(config, space, prepared.dataset.info, request.redacted_arguments, metric_sha256)
    require_feasible_point(spec)
    return spec.adopt_stored_name(store), prepared


def _apply_warm_start(sweep_config: SweepConfig, prepared: PreparedData, session: Session) -> SweepConfig:
    """Return `sweep_config` with the top trials' hyperparameters of the sweep `start_from` prepended to `start`."""
    if not sweep_config.start_from:
        return sweep_config
    if sweep_config.sampler != "tpe":
        raise InputError(f"sweep.start_from needs sweep.sampler=tpe, not {sweep_config.sampler}.")
    ranking = Ranking.from_store(session.store, find_sweep(session, sweep_config.start_from).parent_id)
    source_spec = ranking.spec
    # Once a sweep with `start_from=best` exists, `best` resolves to that sweep itself, which resumes unchanged.
    if source_spec.sweep_config.start_from == sweep_config.start_from and source_spec.has_same_data(
        prepared.data_config
    ):
        return sweep_config.model_copy(update={"start": source_spec.sweep_config.start})
    if not ranking.top_trials:
        raise InputError(f"sweep.start_from: {source_spec.name} has no complete trial.")
    top_points = [{key: value for key, value in trial.params.items() if key != "seed"} for trial in ranking.top_trials]
    other_points = [
        point for point in sweep_config.start if not any(top_point.items() <= point.items() for top_point in top_points)
    ]
    return sweep_config.model_copy(update={"start": top_points + other_points})


def repair_sweep(scheduler: JobScheduler, spec: SweepSpec) -> None:
    """Write `spec` to the store, and rebuild or quarantine whatever is corrupt in an earlier attempt at this sweep.

    Raises InputError if the store has a different sweep under the same name.
    """
    session, store, parent_id = scheduler.session, scheduler.session.store, spec.parent_id
    remove_orphaned_state(session.tracking_target, parent_id)
    spec.require_same_identity(store)
    for message in [*store.cleanup.quarantine_corrupt_runs(parent_id), *repair_journal(store, parent_id)]:
        session.display.log_message(message)
    spec.write_to_store(store)
    records = [
        *store.records.load_trials(parent_id),
        *store.records.load_children(parent_id, BaselineRecord),
        *store.records.load_children(parent_id, EnsembleRecord),
    ]
    repair_corrupt_runs(session, records, scheduler)


def start_or_resume_sweep(scheduler: JobScheduler, spec: SweepSpec) -> SweepStudy:
    """Set the budget of `spec` on its study, save the sweep's record as the latest one, and return the study."""
    session, sweep_config = scheduler.session, spec.sweep_config
    store, study = session.store, SweepStudy(session.store, spec)
    sweep = store.records.load(RunKey(spec.parent_id), SweepRecord) or SweepRecord(
        key=RunKey(spec.parent_id),
        name=spec.name,
        experiment=get_experiment_name(spec.base_config.data),
        config=spec.base_config,
        state="running",
        rerun_of=spec.rerun_of,
    )
    start_time = None if scheduler.launcher.is_remote else session.start_time  # time in a queue does not count
    # A sweep that failed despite a complete trial lacks only its ensemble, and needs no new time budget for that.
    lacks_ensemble = sweep.state == "failed" and bool(Ranking.from_store(store, spec.parent_id).best_trial)
    study.set_budget(
        sweep_config.trials, sweep_config.timeout, start_time, is_resuming=not sweep.is_finished or lacks_ensemble
    )
    if study.is_finished():
        reason = "ran out of time with" if study.is_timed_out() else "already has its"
        session.display.log_message(f"The sweep {spec.name} {reason} {len(study.get_trials())} trials.")
    else:
        sweep.state, sweep.winner, sweep.end_time, sweep.error = "running", None, None, None
        verb = "Resuming" if study.get_trials() else "Starting"
        session.display.log_message(
            f"{verb} the sweep {spec.name}: {spec.budget_description}, by validation {spec.metric}."
        )
    # `best` names the sweep that was resumed last, also if the wall clock has been set back since the previous one.
    sweeps = (
        store.records.load_if_intact(RunKey(parent_id), SweepRecord) for parent_id in store.records.list_parent_ids()
    )
    sweep.resume_time = max([time.time(), *(record.resume_time + 0.001 for record in sweeps if record)])
    write_text_atomically(
        store.paths.get_run_directory(sweep.key) / OVERVIEW_FILENAME, format_data_overview(spec.data_info, verbose=True)
    )
    persist_run(sweep, store)
    session.tracker.schedule_sync(spec.parent_id, recreate_deleted=True)
    return study


def run_trials(scheduler: JobScheduler, study: SweepStudy, prepared: PreparedData) -> None:
    """Train the baselines, any trials whose records were lost, and new trials, until `study` is finished."""
    session, store, spec = scheduler.session, study.store, study.spec
    lost_trials = study.rebuild_lost_records()
    # Under `sweep.timeout`, a baseline that has timed out would only use up its part of the budget again.
    baselines = [
        baseline
        for baseline in _build_baselines(spec)
        if not (spec.sweep_config.timeout and TRIAL_TIMEOUT_REASON in store.records.read_crash_log(baseline.key))
    ]
    run_keys = scheduler.enqueue_runs([*lost_trials, *baselines])
    trials = study.get_trials()
    remaining_count = max(spec.sweep_config.trials, len(trials)) - sum(trial.state.is_finished() for trial in trials)
    job = _build_search_job(scheduler, spec, prepared, max(1, remaining_count), run_keys)
    study.widen_window(scheduler.launcher.count_workers(job))
    next_report_time = time.monotonic() + _REPORT_INTERVAL_SECONDS
    with _track_trial_progress(session, spec) as refresh_progress:

        def poll_sweep() -> None:
            nonlocal next_report_time
            refresh_progress()
            if (start_time := time.monotonic()) > next_report_time:
                write_sweep_report(session, Ranking.from_store(store, spec.parent_id))
                # Waiting 20 times as long as the report took limits it to 5% of one core.
                end_time = time.monotonic()
                next_report_time = end_time + 20 * (end_time - start_time) + _REPORT_INTERVAL_SECONDS

        scheduler.run_job(
            job,
            is_finished=lambda: study.is_finished() and not store.records.filter_unfinished_keys(run_keys),
            needs_workers=lambda: study.has_claimable_trials() or scheduler.has_claimable_runs(run_keys),
            on_poll=poll_sweep,
        )
    for message in describe_baseline_failures(store, spec.parent_id):
        session.display.log_message(message)
    _log_early_stop(session, study)


def _log_early_stop(session: Session, study: SweepStudy) -> None:
    """Log why `study` has fewer than `sweep.trials` trials, if its search space or `sweep.patience` is exhausted."""
    sweep_config, trial_count = study.spec.sweep_config, len(study.get_trials())
    if trial_count >= sweep_config.trials:
        return
    if study.point_selector.is_exhausted():
        session.display.log_message(
            f"The search ended after {trial_count} trial(s): the space is exhausted, since every combination of "
            "hyperparameters in it has been tried. To search further, widen a range."
        )
    elif study.is_patience_exhausted():
        session.display.log_message(
            f"The search ended early: {sweep_config.patience} trials in a row did not beat the best."
        )


def join_sweep(scheduler: JobScheduler, spec: SweepSpec) -> None:
    """Add this scheduler's workers to the stored sweep `spec`, until it has no trial left to claim."""
    session = scheduler.session
    study = SweepStudy(session.store, spec)
    if not study.has_claimable_trials():
        session.display.log_message(f"The sweep {spec.name} has no trial left to run.")
        return
    job = _build_search_job(scheduler, spec, open_sweep_data(session.store, spec), spec.sweep_config.trials)
    study.widen_window(scheduler.launcher.count_workers(job))
    with _track_trial_progress(session, spec) as refresh_progress:

        def poll_job() -> bool:
            refresh_progress()
            scheduler.require_not_cancelled(spec.parent_id)
            return False  # the workers exit by themselves

        scheduler.launcher.run_job(job, poll_job)


def _build_search_job(
    scheduler: JobScheduler,
    spec: SweepSpec,
    prepared: PreparedData,
    max_worker_count: int,
    run_keys: Sequence[RunKey] = (),
) -> Job:
    """Return a job that trains the queued runs `run_keys`, and then the trials of `spec`."""
    sweep_timeout = spec.sweep_config.timeout
    return scheduler.build_job(
        spec.parent_id,
        prepared,
        spec.space.build_boundary_configs(spec.base_config),
        run_keys=run_keys,
        should_run_trials=True,
        max_worker_count=max_worker_count,
        timeouts_by_kind={
            "trial": spec.sweep_config.trial_timeout,
            "baseline": sweep_timeout and compute_baseline_timeout(sweep_timeout),
        },
    )


def _track_trial_progress(session: Session, spec: SweepSpec) -> AbstractContextManager[Callable[[], None]]:
    list_keys = functools.partial(session.store.records.list_keys, spec.parent_id, TrialRecord)
    return session.display.track_progress(session.store, list_keys, spec.planned_trial_count, spec.metric, "trials")


def _build_baselines(spec: SweepSpec) -> list[BaselineRecord]:
    """Return queued records for the linear baseline and, where the data allows it, gradient boosting."""
    linear_baseline = _build_linear_baseline(spec)
    if not boosting_baseline.can_fit_boosting(spec.data_info):
        return [linear_baseline]
    boosting_fields = {
        "key": build_baseline_key(spec.parent_id, is_boosting=True),
        "name": "gradient boosting",
        "is_boosting": True,
    }
    return [linear_baseline.model_copy(update=boosting_fields, deep=True), linear_baseline]


def _build_linear_baseline(spec: SweepSpec) -> BaselineRecord:
    """Return a queued record for logistic or linear regression: a network of depth 0, trained to convergence."""
    data_info = spec.data_info
    config = ConfigRequest.from_overrides([]).compose_config().to_run_config()
    config = config.model_copy(update={"data": spec.base_config.data}).replace_keys(model={"depth": 0})
    train_values: dict[str, JsonValue] = {"keep": "best", "schedule": "cosine", "calibrate": False}
    config = auto_config.resolve_auto_values(spec.apply_objective(config).replace_keys(train=train_values), data_info)
    epoch_count = math.ceil(_LINEAR_BASELINE_STEPS / auto_config.count_steps_per_epoch(config, data_info))
    # A step moves the output in proportion to the number of inputs.
    learning_rate = min(0.1, 5 / math.prod(data_info.features.shape))
    config = config.replace_keys(
        train={"stop_epoch": min(60, max(4, epoch_count))}, optimizer={"learning_rate": learning_rate}
    )
    return BaselineRecord(key=build_baseline_key(spec.parent_id), name="linear baseline", experiment="", config=config)
