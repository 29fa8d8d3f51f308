"""A sweep's steps after its last trial: ensembling, model selection, and publishing the results."""

import math
from pathlib import Path
from typing import NoReturn

from pipeline.data.dataset import Dataset
from pipeline.errors import DensesweepError
from pipeline.evaluation.result import OUTPUTS_FILENAME
from pipeline.models.ensemble import build_ensemble_config, select_ensemble_members
from pipeline.orchestration.job_scheduler import JobScheduler
from pipeline.orchestration.onnx_export import ensure_onnx_model
from pipeline.orchestration.results import SweepResult, SweepWinner
from pipeline.orchestration.session import Session
from pipeline.report.html_report import REPORT_FILENAME, collect_sweep_findings, write_report
from pipeline.run import PreparedData
from pipeline.search import result_tables
from pipeline.search.configuration_index import ConfigurationIndex
from pipeline.search.ranking import Ranking
from pipeline.search.sweep_manifest import SWEEP_MANIFEST_FILENAME, SweepManifest
from pipeline.search.sweep_spec import SweepSpec
from pipeline.stages.plot import plot_run
from pipeline.stages.prepare import get_prepared_directory
from pipeline.store.paths import MLFLOW_MODEL_DIRECTORY, build_child_key
from pipeline.store.record_types import EnsembleRecord, RunKey, RunRecord, SweepRecord, format_state_counts
from pipeline.store.run_manifest import RunManifest
from pipeline.store.store import Store
from pipeline.system.files import hash_json


def select_winner(scheduler: JobScheduler, spec: SweepSpec) -> None:
    """Mark the sweep complete, with the better of its best trial and its ensemble as the winner, converted to ONNX.

    If no trial is complete or the ensemble fails, mark the sweep failed and raise DensesweepError.
    """
    session, store, sweep_key = scheduler.session, scheduler.session.store, RunKey(spec.parent_id)
    sweep = store.records.load(sweep_key, SweepRecord)
    assert sweep
    ranking = Ranking.from_store(store, spec.parent_id)
    if not (best_trial := ranking.best_trial):
        _fail_sweep(session, sweep, _describe_missing_winner(ranking))
    ensemble = _train_ensemble(scheduler, ranking)
    if ensemble and ensemble.state == "failed":
        _fail_sweep(
            session,
            sweep,
            f"The {ensemble.name} failed. All finished trials are kept: run the same command to retry it, or add "
            f"sweep.ensemble=1 to select the best single trial. The failure: {ensemble.error}",
        )
    winner = ensemble if ensemble and ranking.is_better(ensemble, best_trial) else best_trial
    if (sweep.winner, sweep.state) != (winner.key, "complete"):
        sweep.winner, sweep.metrics, sweep.final_trial_count = winner.key, winner.metrics, len(ranking.trials)
        sweep.mark_finished("complete")
    ensure_onnx_model(session, winner, trust_code=True, scheduler=scheduler)  # its trials have just run that code
    # The sweep's config.yaml is its winner's, so that rerunning it reruns the winner.
    manifest = RunManifest.load_or_rebuild(store, winner, session.display.log_message)
    manifest.write_to_directory(store.paths.get_run_directory(sweep_key))
    store.records.save(sweep)


def _fail_sweep(session: Session, sweep: SweepRecord, error_message: str) -> NoReturn:
    """Save `sweep` as failed, write its report, and raise DensesweepError with `error_message`."""
    sweep.winner, sweep.metrics = None, {}
    sweep.mark_finished("failed", error_message)
    session.store.records.save(sweep)
    write_sweep_report(session, Ranking.from_store(session.store, sweep.parent_id))
    raise DensesweepError(error_message)


def _describe_missing_winner(ranking: Ranking) -> str:
    counts = format_state_counts(ranking.state_counts)
    if failed_trials := [trial for trial in ranking.trials if trial.state == "failed"]:
        return f"The sweep stopped without a complete trial ({counts}). The last failure: {failed_trials[-1].error}"
    return f"No trial completed ({counts}). Search lower values of optimizer.learning_rate."


def open_sweep_data(store: Store, spec: SweepSpec) -> PreparedData:
    """Return the arrays that were already prepared for `spec`, without reading the source data."""
    data_config = spec.base_config.data
    return PreparedData(data_config, Dataset.from_directory(get_prepared_directory(data_config, store)), {})


def _train_ensemble(scheduler: JobScheduler, ranking: Ranking) -> RunRecord | None:
    """Combine the best trials by greedy ensemble selection, and return the ensemble's finished record.

    Return None if fewer than two trials are selected, or if together they exceed `sweep.max_parameters`.
    """
    store, spec, best_model = scheduler.session.store, ranking.spec, ranking.ranked_trials[0].config.model
    candidates = [
        trial
        for trial in ranking.ranked_trials
        if (trial.config.model.head, trial.config.model.loss) == (best_model.head, best_model.loss)
        and OUTPUTS_FILENAME in trial.checksums
    ][: spec.ensemble_size]
    if len(candidates) < 2:
        return None
    prepared = open_sweep_data(store, spec)
    directories = [store.paths.get_run_directory(trial.key) for trial in candidates]
    candidate_weights = select_ensemble_members(candidates[0].config, prepared.dataset, directories).weights
    members = sorted(
        ((float(weight), trial) for weight, trial in zip(candidate_weights, candidates, strict=True) if weight),
        key=lambda member: -member[0],
    )
    parameter_count = sum(trial.parameter_count for _, trial in members)
    if len(members) < 2 or parameter_count > (spec.sweep_config.max_parameters or math.inf):
        return None
    weights, trials = zip(*members, strict=True)
    members_hash = hash_json([weights, [trial.number for trial in trials]])
    record = EnsembleRecord(
        key=build_child_key(spec.parent_id, EnsembleRecord, members_hash[:8]),
        name="ensemble of " + ", ".join(f"#{trial.number} ({weight:.0%})" for weight, trial in members),
        experiment=trials[0].experiment,
        config=build_ensemble_config(trials, weights),
        trial_keys=[trial.key for trial in trials],
    )
    return scheduler.train_runs([record], prepared, spec.metric, "ensemble", quiet=True)[0]


def write_sweep_report(session: Session, ranking: Ranking) -> Path:
    """Write the HTML report of the sweep in `ranking`, and return its path."""
    return write_report(ranking, session.tracking_target.format_command, session.tracking_target.get_run_id)


def publish_results(session: Session, spec: SweepSpec) -> SweepResult:
    """Write the top trials' plots, the winner's MLflow model, sweep.yaml and the report, and sync them to MLflow.

    Call `ensure_onnx_model` for the winner first, since its MLflow model includes the result.
    """
    from pipeline.tracking.model_package import ensure_model_package

    store, ranking = session.store, Ranking.from_store(session.store, spec.parent_id)
    winner = ranking.best_run
    assert winner
    for run in [winner, *ranking.top_trials]:
        plot_run(run, store.paths.get_run_directory(run.key), all_plots=True)
    ensure_model_package(store.paths.get_run_directory(winner.key))
    fingerprint = RunManifest.load_or_rebuild(store, winner, session.display.log_message).fingerprint
    assert fingerprint
    sweep_directory = store.paths.get_run_directory(RunKey(spec.parent_id))
    SweepManifest.from_ranking(ranking, fingerprint).write_to_directory(sweep_directory)
    is_synced = session.tracker.flush()  # before the report, which shows MLflow's run ids
    write_sweep_report(session, ranking)
    return build_sweep_result(session, ranking, is_synced and session.tracker.flush())


def build_sweep_result(session: Session, ranking: Ranking, is_synced: bool) -> SweepResult:
    """Return the public API's view of a sweep that has a winner.

    The model's URI is a `runs:/` URI if the winner `is_synced` to MLflow, and a local path otherwise.
    """
    paths, tracking_target, spec = session.store.paths, session.tracking_target, ranking.spec
    best_trial, winner = ranking.best_trial, ranking.best_run
    assert best_trial and winner
    sweep_directory, winner_directory = map(paths.get_run_directory, (RunKey(spec.parent_id), winner.key))
    run_id, manifest_path = tracking_target.get_run_id(winner.key), sweep_directory / SWEEP_MANIFEST_FILENAME
    commands = {
        "Compare the trials": tracking_target.format_command("ui", spec.name),
        "Rerun the winner": tracking_target.format_command("rerun", run_id),
        "Export its model": tracking_target.format_command("export", run_id, "--to", "model"),
        "Rerun the sweep": tracking_target.format_command("rerun", manifest_path),
    }
    if spec.sweep_config.sampler != "grid" and not spec.original_trials and _has_untried_points(ranking):
        arguments = _build_extension_arguments(ranking, best_trial)
        commands["Search further"] = tracking_target.format_command("sweep", *arguments)
    model_uri = f"runs:/{run_id}/{MLFLOW_MODEL_DIRECTORY}" if is_synced else winner_directory / MLFLOW_MODEL_DIRECTORY
    return SweepResult(
        sweep=spec.name,
        run_id=tracking_target.get_run_id(RunKey(spec.parent_id)),
        metric=spec.metric,
        epochs=ranking.total_epoch_count,
        report=sweep_directory / REPORT_FILENAME,
        config=manifest_path,
        counts=ranking.state_counts,
        best=SweepWinner(
            run_id=run_id,
            number=best_trial.number,
            params=best_trial.params,
            metrics=winner.metrics,
            model_uri=str(model_uri),
            findings=[*winner.findings, *collect_sweep_findings(ranking)],
            folder=winner_directory,
        ),
        top=[trial.number for trial in ranking.top_trials],
        trials=result_tables.build_trial_table(ranking, tracking_target.get_run_id),
        over_seeds=result_tables.build_replicate_table(ranking) if spec.replicate_count > 1 else None,
        ensemble=ranking.ensemble_weights,
        confirmation=ranking.confirmation,
        commands=commands,
    )


def _has_untried_points(ranking: Ranking) -> bool:
    """Return whether the search space has a configuration that no trial has tried, or one that still lacks seeds."""
    index = ConfigurationIndex(ranking.spec)
    lacks_seeds = len(ranking.trials) % ranking.spec.replicate_count > 0
    return (
        lacks_seeds or index.find_untried_point({index.get_key(trial.params) for trial in ranking.trials}) is not None
    )


def _build_extension_arguments(ranking: Ranking, best_trial: RunRecord) -> list[str]:
    """Return the arguments of the `sweep` command that extends this sweep with a larger budget."""
    sweep_config, trial_count = ranking.spec.sweep_config, len(ranking.trials)
    overrides: dict[str, str] = {}
    # After a timeout, the same command starts a new time budget, so `sweep.trials` can stay.
    if not (sweep_config.timeout and trial_count < sweep_config.trials):
        overrides["sweep.trials"] = str(2 * trial_count)
    if sweep_config.timeout and best_trial.is_shortened:  # or new trials would be shortened as much
        overrides["sweep.timeout"] = f"{3 * sweep_config.timeout:g}"
    if sweep_config.patience:
        overrides["sweep.patience"] = "null"
    name_arguments = [f"sweep.name={ranking.spec.name}"] if sweep_config.name else []
    return [*name_arguments, *ranking.spec.build_arguments(overrides)]
