"""A sweep's steps in order, and opening a stored sweep for `confirm`, `worker` and `rerun`.

The steps are imported inside each function, after the launcher has started to load TensorFlow in its own process.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.config import custom_code
from pipeline.config.compose import ConfigRequest
from pipeline.config.overrides import Overrides
from pipeline.config.schema import RunConfig, SweepConfig
from pipeline.config.search_space import SearchSpace
from pipeline.errors import InputError
from pipeline.execution.job import Job
from pipeline.orchestration.job_scheduler import JobScheduler, open_scheduler
from pipeline.orchestration.results import SweepResult
from pipeline.orchestration.run_lookup import find_sweep
from pipeline.orchestration.session import Session, open_session, require_trust

if TYPE_CHECKING:
    from pipeline.run import PreparedData
    from pipeline.search.sweep_spec import SweepSpec

# The only key prefixes that may be overridden for an existing sweep.
LOCATION_KEYS = ("store.", "launcher", "runtime.device", "data.path", "data.test_path")
_LOCK_POLL_SECONDS = 0.3


def run_sweep(scheduler: JobScheduler, spec: SweepSpec, prepared: PreparedData) -> SweepResult:
    """Start or resume the sweep `spec`, run its remaining trials on `prepared`, and publish its winner."""
    from pipeline.orchestration import sweep_trials, sweep_winner

    with hold_sweep_lock(scheduler.session, spec):
        sweep_trials.repair_sweep(scheduler, spec)
        study = sweep_trials.start_or_resume_sweep(scheduler, spec)
        sweep_trials.run_trials(scheduler, study, prepared)
        sweep_winner.select_winner(scheduler, spec)
        return sweep_winner.publish_results(scheduler.session, spec)


def finalize_orphaned_sweep(job: Job, code_directories: list[Path]) -> None:
    """Select and publish the winner of `job`'s sweep, if all its runs have finished and its command has exited.

    A remote job calls this when it finds no more work.
    """
    from pipeline.orchestration import sweep_winner
    from pipeline.search.study import SweepStudy
    from pipeline.search.sweep_spec import SweepSpec

    request = ConfigRequest(Overrides(literals={"store.dir": str(job.store_directory)}), code_directories[0], [])
    # Compute nodes may have no route to MLflow, so the next command syncs the records.
    with open_session(request.compose_store_config(), offline=True) as session:
        store = session.store
        spec = SweepSpec.from_store(store, job.parent_id)
        if (
            job.should_run_trials
            and SweepStudy(store, spec).is_finished()
            and not store.records.filter_unfinished_keys(job.run_keys)
        ):
            with store.locks.hold_command_lock(job.parent_id) as is_acquired:
                if is_acquired:
                    with open_scheduler(session, request.compose_config(spec.base_config), request) as scheduler:
                        sweep_winner.select_winner(scheduler, spec)
                        sweep_winner.publish_results(session, spec)


@contextmanager
def open_stored_sweep(
    run: str, request: ConfigRequest, trust_code: bool, quiet: bool
) -> Iterator[tuple[JobScheduler, SweepSpec]]:
    """Yield a scheduler for the stored sweep that `run` names, and its spec.

    Raises InputError if `request` overrides a key outside `LOCATION_KEYS`, or if the custom metric has been edited.
    """
    request.require_key_prefixes(*LOCATION_KEYS)
    with open_session(request.compose_store_config(strict=False), quiet) as session:
        from pipeline.search.sweep_spec import SweepSpec

        spec = SweepSpec.from_store(session.store, find_sweep(session, run).parent_id)
        with open_sweep_scheduler(
            session, spec.base_config, spec.space, spec.sweep_config, request, trust_code
        ) as scheduler:
            if spec.metric_sha256 and spec.metric_sha256 != custom_code.require_importable_function(
                "sweep.metric", spec.metric, request.code_directories
            ):
                raise InputError(f"The source of sweep.metric={spec.metric} has changed since the sweep started.")
            yield scheduler, spec


def open_sweep_scheduler(
    session: Session,
    base_config: RunConfig,
    space: SearchSpace,
    sweep_config: SweepConfig,
    request: ConfigRequest,
    trust_code: bool,
) -> AbstractContextManager[JobScheduler]:
    """Open a scheduler for a stored or logged sweep, which may come from another user or another machine.

    Raises InputError if the sweep names custom code without `trust_code`, or if its custom model has been edited.
    """
    for config in (base_config, *space.build_boundary_configs(base_config)):
        require_trust(config, trust_code)
    require_trust(base_config.replace_keys(train={"metric": sweep_config.metric}), trust_code)
    root_config = request.compose_config(
        base_config.replace_keys(runtime={"device": "auto"}) if base_config.runtime.device == "gpu" else base_config
    )
    if root_config.model != base_config.model:
        raise InputError("The model's source has changed since the sweep started.")
    return open_scheduler(session, root_config, request, finalize_orphaned_sweep)


@contextmanager
def hold_sweep_lock(session: Session, spec: SweepSpec) -> Iterator[None]:
    """Hold the command lock of the sweep `spec`. While another command holds it, log that once and wait."""
    has_logged = False
    while True:
        with session.store.locks.hold_command_lock(spec.parent_id) as is_acquired:
            if is_acquired:
                yield
                return
        if not has_logged:
            session.display.log_message(
                f"Another command is running {spec.name}; waiting for it. To add workers: "
                f"{session.tracking_target.format_command('worker', spec.name)}"
            )
        has_logged = True
        time.sleep(_LOCK_POLL_SECONDS)
