"""The launchers by name, and the operations that span all of them."""

import pkgutil

from pipeline.execution.launchers.protocol import Launcher
from pipeline.store.store import Store

# Each is imported on first use, since submitit alone takes longer to import than `--help` may.
_LAUNCHER_TYPES = {
    "inline": "pipeline.execution.launchers.inline:InlineLauncher",
    "local": "pipeline.execution.launchers.local:LocalLauncher",
    "slurm": "pipeline.execution.launchers.slurm:SlurmLauncher",
}


def get_launcher_type(name: str) -> type[Launcher]:
    """Return the class that the config key `launcher.name` selects."""
    return pkgutil.resolve_name(_LAUNCHER_TYPES[name])


def is_remote_launcher(name: str | None) -> bool:
    """Return whether `name` is that of a launcher whose jobs run on other hosts."""
    return name in _LAUNCHER_TYPES and get_launcher_type(name).is_remote


def list_remote_jobs(store: Store, parent_id: str) -> list[str]:
    """Return the ids of the queued and running jobs that any launcher has for `parent_id`."""
    return [job_id for name in _LAUNCHER_TYPES for job_id in get_launcher_type(name).list_jobs(store, parent_id)]


def cancel_remote_jobs(store: Store, parent_id: str) -> int:
    """Cancel the jobs that any launcher has for `parent_id`, and return their count."""
    return sum(get_launcher_type(name).cancel_jobs(store, parent_id) for name in _LAUNCHER_TYPES)
