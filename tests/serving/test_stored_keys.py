"""Renamed fields keep their keys in stored JSON."""

import importlib
import json

import pytest
from pydantic import BaseModel

from pipeline.serving.features import Preprocessing
from pipeline.serving.stored_keys import STORED_KEYS, STORED_MODEL_CONFIG
from tests.support import REPOSITORY_ROOT

# Every renamed key, spelt as in densesweep's earlier files, with a value that differs from its default.
STORED_TARGET = {
    "task": "classification", "columns": ["y"], "spellings": ["01", "02"], "counts": [9, 1], "rare_labels": True,
    "weighted": True, "undo_weights": True, "scores_corrected": True, "tilt": [0.5, 5.0], "favours_rare": True,
    "limits": [0.0, None], "origin": [7.0],
}  # fmt: skip
STORED_COLUMN = {
    "name": "x", "kind": "number", "units_cell": "kg", "abbreviated": True, "dotted": True, "last_year": 2030,
    "zone": 5.5, "also_missing": ["none"], "missing_as": "na", "flagged": True, "fill": 3.0, "bounds": [1.0, 4.0],
    "cycles": [7.0], "merged": ["01 as 1"], "pooled": True, "squashed": True, "edges": [2.0], "embedded": True,
}  # fmt: skip
STORED_TABLE = {
    "kind": "table", "columns": [STORED_COLUMN], "header": ["x", "y"], "decimal": "point", "total_rows": [1, 2],
    "embeds": True, "subtotal_rows": [5], "reader": 3,
}  # fmt: skip
STORED_ARRAY = {
    "kind": "array", "shape": [2, 2], "dtype": "uint16", "scale": "pixels", "offset": [0.0], "divisor": [65535.0],
    "bits": 16, "background": 0, "pixel_range": {"low": 0.0, "high": 9.0, "has_levels": False},
}  # fmt: skip


def list_subclasses(base_class):
    return [base_class, *(model for subclass in base_class.__subclasses__() for model in list_subclasses(subclass))]


def test_every_mapped_name_is_a_field_of_a_stored_model():
    for path in (REPOSITORY_ROOT / "pipeline").rglob("*.py"):
        if "STORED_MODEL_CONFIG" in path.read_text():
            importlib.import_module(".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts))
    stored_models = [
        model
        for model in list_subclasses(BaseModel)
        if model.model_config.get("alias_generator") is STORED_MODEL_CONFIG["alias_generator"]
    ]
    assert set(STORED_KEYS) - {name for model in stored_models for name in model.model_fields} == set()


@pytest.mark.parametrize("features", [STORED_TABLE, STORED_ARRAY], ids=["table", "array"])
def test_preprocessing_loads_and_dumps_stored_keys(features):
    stored = {"features": features, "target": STORED_TARGET}
    preprocessing = Preprocessing.model_validate_json(json.dumps(stored))
    assert preprocessing.target.prior_correction == [0.5, 5.0]
    assert json.loads(preprocessing.model_dump_json(exclude_unset=True)) == stored
