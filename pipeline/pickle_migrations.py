"""Backward compatibility for estimators pickled by densesweep 0.2, whose classes and fields had other names."""

import pkgutil
import sys
from types import ModuleType
from typing import Any

from pydantic import BaseModel

from pipeline.store.record_types import TrialRecord

_RENAMED_SCHEMA_CLASSES = {
    "Adam": "AdamConfig",
    "Augment": "AugmentConfig",
    "Custom": "CustomModelConfig",
    "Dense": "DenseModelConfig",
    "Muon": "MuonConfig",
    "RMSprop": "RMSpropConfig",
    "Runtime": "RuntimeConfig",
    "SGD": "SGDConfig",
    "Table": "TableDataConfig",
    "Train": "TrainConfig",
}
# From the module and class name in a pickle to the class that loads it.
_MOVED_CLASSES = {
    "pipeline.workflows.results:SweepResult": "pipeline.orchestration.results:SweepResult",
    "pipeline.workflows.results:Best": "pipeline.orchestration.results:SweepWinner",
    "pipeline.search.ranking:Confirmation": "pipeline.search.confirmation:Confirmation",
    "pipeline.search.ranking:Finalist": "pipeline.search.confirmation:Finalist",
    "pipeline.store.record:Key": "pipeline.pickle_migrations:_PickledKey",
    "pipeline.store.record:TrialRecord": "pipeline.pickle_migrations:_PickledTrialRecord",
    **{
        f"pipeline.config.schema:{old_name}": f"pipeline.config.schema:{new_name}"
        for old_name, new_name in _RENAMED_SCHEMA_CLASSES.items()
    },
}


class _PickledKey:
    """Receives the attributes `parent` and `name` of a pickled run key."""

    parent: str
    name: str


class _PickledTrialRecord(TrialRecord):
    """Receives the state of a pickled trial record, and becomes a `TrialRecord`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Validate the attributes in `state` as a stored record, since their names are its stored keys."""
        attributes = state["__dict__"]
        stored_record = attributes | {
            "key": f"{attributes['key'].parent}/{attributes['key'].name}",
            "config": _dump_pickled_fields(attributes["config"]),
        }
        super().__setstate__(TrialRecord.model_validate(stored_record).__getstate__())
        # Otherwise it would compare unequal to a `TrialRecord`, and a new pickle of it would be migrated a second time.
        object.__setattr__(self, "__class__", TrialRecord)


def _dump_pickled_fields(model: BaseModel) -> dict[str, Any]:
    """Return, recursively and by alias, only the fields that `model` was pickled with. Validation adds newer ones."""
    aliases = {name: field.alias for name, field in type(model).model_fields.items()}
    return {
        aliases.get(name) or name: _dump_pickled_fields(value) if isinstance(value, BaseModel) else value
        for name, value in (vars(model) | (model.model_extra or {})).items()
    }


def register_moved_classes() -> None:
    """Make the old names in `_MOVED_CLASSES` importable for `pickle`.

    A pickled estimator names its class first, so importing `pipeline.estimators` runs this before the others load.
    """
    for old_name, new_name in _MOVED_CLASSES.items():
        module_name, _, class_name = old_name.partition(":")
        try:
            module = pkgutil.resolve_name(f"{module_name}:")
        except ModuleNotFoundError:
            module = sys.modules[module_name] = ModuleType(module_name)
        setattr(module, class_name, pkgutil.resolve_name(new_name))
