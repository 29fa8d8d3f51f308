"""The `confirm` command: testing whether the winner's lead over the other top trials is significant."""

from pipeline.config.compose import ConfigRequest
from pipeline.errors import InputError
from pipeline.orchestration.repair import repair_corrupt_runs
from pipeline.orchestration.results import SweepResult
from pipeline.orchestration.sweep_lifecycle import hold_sweep_lock, open_stored_sweep


def confirm_sweep(
    run: str, request: ConfigRequest, trial_count: int, repeat_count: int, trust_code: bool, quiet: bool
) -> SweepResult:
    """Retrain the best `trial_count` trials of the sweep `run` `repeat_count` times each, and republish its results."""
    if trial_count < 1 or repeat_count < 2:
        raise InputError(
            f"confirm needs --top of at least 1 and --repeats of at least 2, not {trial_count} and {repeat_count}."
        )
    with (
        open_stored_sweep(run, request, trust_code, quiet) as (scheduler, spec),
        hold_sweep_lock(scheduler.session, spec),
    ):
        # Imported late, while the launcher imports TensorFlow in its own process.
        from pipeline.orchestration.finalists import train_finalists
        from pipeline.orchestration.onnx_export import ensure_onnx_model
        from pipeline.orchestration.sweep_winner import publish_results
        from pipeline.search.ranking import Ranking

        session = scheduler.session
        repair_corrupt_runs(session, session.store.records.load_trials(spec.parent_id), scheduler)
        session.tracker.schedule_sync(spec.parent_id, recreate_deleted=True)
        train_finalists(scheduler, spec, trial_count, repeat_count)
        winner = Ranking.from_store(session.store, spec.parent_id).best_run
        assert winner
        ensure_onnx_model(session, winner, trust_code=True)  # the finalists have just run that code
        return publish_results(session, spec)
