"""The `worker` command: distributed search, by adding this machine's workers to a sweep in a shared store."""

from pipeline.config.compose import ConfigRequest
from pipeline.orchestration.sweep_lifecycle import open_stored_sweep
from pipeline.system.locks import require_cross_host_locks


def run_sweep_worker(run: str, request: ConfigRequest, trust_code: bool) -> None:
    """Train trials of the sweep that `run` names until none is left to claim. This syncs nothing to MLflow."""
    with open_stored_sweep(run, request, trust_code, quiet=False) as (scheduler, spec):
        from pipeline.orchestration.sweep_trials import join_sweep  # while the launcher imports TensorFlow

        require_cross_host_locks(scheduler.session.store.root)
        join_sweep(scheduler, spec)
