"""The software and hardware environment, on which a run's reproducibility depends besides its config and data."""

import functools
import platform
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

from pipeline.system import machine
from pipeline.system.files import hash_file, hash_json
from pipeline.system.gpus import list_visible_gpus

ENVIRONMENT_FILENAME = "environment.json"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_LIBRARY_NAMES = ("densesweep", "tensorflow", "keras", "numpy", "pandas", "optuna", "mlflow", "hydra-core")


@functools.cache
def describe_environment(device: str) -> dict[str, str | None]:
    """Return the contents of environment.json. The GPU's name is included only if `device` is "gpu"."""
    return {
        "python": platform.python_version(),
        **{name: version(name) for name in _LIBRARY_NAMES},
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": machine.read_cpu_info().get("model name"),
        # Kernels are selected by instruction set, and virtual machines report one name for many CPU models.
        "cpu_features_sha256": hash_json(machine.read_cpu_info().get("flags"))[:16],
        "gpu": next((gpu.name for gpu in list_visible_gpus()), None) if device == "gpu" else None,
        "git_commit": _read_git_commit(),
        "code_sha256": hash_json([hash_file(path) for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py"))])[:16],
    }


def _read_git_commit() -> str | None:
    """Return the commit of the working directory's checkout, with -dirty if modified, or None if there is none."""
    if not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
