"""The `sweep` command: hyperparameter search. `run_sweep` in orchestration/sweep_lifecycle.py lists its steps."""

from pipeline.config.compose import ConfigRequest
from pipeline.config.search_space import compose_sweep
from pipeline.errors import InputError
from pipeline.orchestration.job_scheduler import open_scheduler
from pipeline.orchestration.results import SweepResult
from pipeline.orchestration.run_lookup import find_sweep
from pipeline.orchestration.session import open_session
from pipeline.orchestration.sweep_lifecycle import finalize_orphaned_sweep, run_sweep


def launch_sweep(request: ConfigRequest, quiet: bool) -> SweepResult:
    """Start, resume or extend the sweep that `request` configures, and return its result."""
    config, space = compose_sweep(request)
    with (
        open_session(config.store, quiet, create_missing=True) as session,
        open_scheduler(session, config, request, finalize_orphaned_sweep) as scheduler,
    ):
        from pipeline.orchestration.sweep_trials import prepare_sweep  # while the launcher imports TensorFlow

        spec, prepared = prepare_sweep(scheduler, space, request)
        return run_sweep(scheduler, spec, prepared)


def load_sweep_result(run: str, request: ConfigRequest) -> SweepResult:
    """Return the result of the stored sweep that `run` names. Raises InputError if it has no winner."""
    with open_session(request.compose_store_config()) as session:
        from pipeline.orchestration.sweep_winner import build_sweep_result
        from pipeline.search.ranking import Ranking

        sweep, tracking_target = find_sweep(session, run), session.tracking_target
        if not sweep.winner:
            raise InputError(
                f"The sweep {sweep.name} has no winner: it is {sweep.state}. The call that started it resumes it."
            )
        is_sync_pending = tracking_target.get_pending_marker_path(sweep.parent_id).exists()
        is_synced = not is_sync_pending and bool(tracking_target.read_sync_state(sweep.winner))
        return build_sweep_result(session, Ranking.from_store(session.store, sweep.parent_id), is_synced)
