"""densesweep: tune a fully connected network, and trust the result."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.api import confirm, export, load_model, load_sweep, refit, rerun, sweep, train
    from pipeline.estimators import SweepClassifier, SweepRegressor

__all__ = [
    "SweepClassifier",
    "SweepRegressor",
    "confirm",
    "export",
    "load_model",
    "load_sweep",
    "refit",
    "rerun",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    """Import the public `name` on first use, so that `--help` and a served model load no unneeded library."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module("pipeline.estimators" if name[0].isupper() else "pipeline.api"), name)
