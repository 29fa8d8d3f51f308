"""The `rerun` command: reproducing a run or a whole sweep from its logged config."""

from pathlib import Path

from pipeline.config.compose import ConfigRequest
from pipeline.orchestration.results import RerunResult
from pipeline.orchestration.single_rerun import is_manifest_path, rerun_single_run
from pipeline.store.run_manifest import read_manifest


def rerun_from_manifest(run: str | Path, request: ConfigRequest, trust_code: bool, quiet: bool) -> RerunResult:
    """Train `run` again and compare. It names a stored run, or is the path of a config.yaml or a sweep.yaml."""
    path = Path(run).expanduser()
    if is_manifest_path(run) and "variants" in read_manifest(path):  # only a sweep's manifest has that key
        from pipeline.orchestration.sweep_rerun import rerun_sweep

        return rerun_sweep(path, request, trust_code, quiet)
    return rerun_single_run(run, request, trust_code, quiet)
