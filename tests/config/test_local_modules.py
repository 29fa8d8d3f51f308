"""The hash of a user's function covers the local modules that it imports."""

import hashlib
import importlib
import sys

import pytest

from pipeline.config import custom_code
from pipeline.config.compose import ConfigRequest
from pipeline.config.local_modules import collect_sources

PROJECT_FILES = {
    "lab/__init__.py": "",
    "lab/nets.py": """
import importlib
import json
from typing import TYPE_CHECKING

import numpy
import pipeline.errors
import vendored
from . import sibling
from .parts.deep import WIDTH
from .starred import *

if TYPE_CHECKING:
    import unused


def build(input_shape, outputs, kind="a"):
    import lazy
    import spaced.inner
    importlib.import_module("named")
    importlib.import_module(f"kinds.{kind}")
    try:
        import absent
    except ImportError:
        pass


if __name__ == "__main__":
    import unused
""",
    "lab/sibling.py": "from . import nets  # a cycle",
    "lab/parts/__init__.py": "SCALE = 1",
    "lab/parts/deep.py": "from ..upper import WIDTH",
    "lab/upper.py": "WIDTH = 1",
    "lab/starred/__init__.py": "__all__ = ['member']",
    "lab/starred/member.py": "SIZE = 1",
    "lab/unrelated.py": "SIZE = 1",
    "lazy.py": "import transitive\nraise RuntimeError('this must not be executed')",
    "transitive.py": "SIZE = 1",
    "spaced/inner.py": "SIZE = 1",
    "named.py": "SIZE = 1",
    "kinds/a.py": "SIZE = 1",
    "unused.py": "SIZE = 1",
    "vendored.py": "SIZE = 1",
    "vendored-1.0.dist-info/RECORD": "vendored.py,,",
}
UNHASHED_FILES = {"lab/__init__.py", "lab/unrelated.py", "unused.py", "vendored.py", "vendored-1.0.dist-info/RECORD"}


def write_files(directory, files):
    """Write each text in `files` to its relative path below `directory`, and return `directory`."""
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


@pytest.fixture
def compute_hash(tmp_path, monkeypatch):
    """Return a function that imports MODULE.FUNCTION from `tmp_path` and returns the hash of its sources."""

    def compute_source_hash(target):
        module_name, _, function_name = target.rpartition(".")
        return collect_sources(target, getattr(importlib.import_module(module_name), function_name)).sha256

    monkeypatch.syspath_prepend(tmp_path)
    yield compute_source_hash
    for name in [name for name in sys.modules if name.partition(".")[0] in ("lab", "vendored")]:
        del sys.modules[name]


def test_hash_changes_with_exactly_the_imported_local_modules(tmp_path, compute_hash):
    write_files(tmp_path, PROJECT_FILES)
    original_hash, hashed_files = compute_hash("lab.nets.build"), set()
    for name, text in PROJECT_FILES.items():
        write_files(tmp_path, {name: f"{text}\n# edited"})
        if compute_hash("lab.nets.build") != original_hash:
            hashed_files.add(name)
        write_files(tmp_path, {name: text})
    assert hashed_files == PROJECT_FILES.keys() - UNHASHED_FILES


def test_hash_without_local_imports_equals_file_hash(tmp_path, compute_hash):
    source = "import json, numpy\ndef build(input_shape, outputs): ...\n"
    write_files(tmp_path, {"lab/__init__.py": '"""A package."""', "lab/nets.py": source})
    assert compute_hash("lab.nets.build") == hashlib.sha256(source.encode()).hexdigest()


def test_edited_import_changes_the_config_within_one_process(tmp_path):
    write_files(tmp_path, {"nets.py": "def build(input_shape, outputs):\n    import sizes", "sizes.py": "WIDTH = 1"})
    request = ConfigRequest.from_overrides(["model._target_=nets.build"], tmp_path)
    original_hash = request.compose_config().model.source_sha256
    write_files(tmp_path, {"sizes.py": "WIDTH = 20"})
    assert request.compose_config().model.source_sha256 != original_hash


def test_legacy_config_keeps_its_single_file_hash(tmp_path):
    source = "def build(input_shape, outputs):\n    import sizes"
    write_files(tmp_path, {"nets.py": source, "sizes.py": "WIDTH = 1"})
    config = ConfigRequest.from_overrides(["model._target_=nets.build"], tmp_path).compose_config().to_run_config()
    logged_config = config.replace_keys(model={"source_sha256": hashlib.sha256(source.encode()).hexdigest()})
    request = ConfigRequest.from_overrides([], tmp_path)
    assert request.compose_config(logged_config.replace_keys(data={"reader": 2})).model == logged_config.model
    assert request.compose_config(logged_config).model == config.model != logged_config.model


def test_metric_hash_depends_on_its_imports_and_not_on_its_directory(tmp_path):
    files = {"scores.py": "print('imported')\nfrom costs import COST\ndef score(truth, predictions): ..."}
    directories = [
        write_files(tmp_path / str(index), files | {"costs.py": f"COST = {cost}"})
        for index, cost in enumerate((1, 1, 2))
    ]
    original_hash, moved_hash, edited_hash = (
        custom_code.require_importable_function("sweep.metric", "scores.score", [directory])
        for directory in directories
    )
    assert original_hash == moved_hash != edited_hash
