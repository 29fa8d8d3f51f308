"""Importing a custom model's source code from the copy that is stored with the model."""

import functools
import importlib
import importlib.util
import json
import sys
import tempfile
import threading
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import InputError

MODEL_SOURCE_FILENAME = "model_source.py"  # the module that defines the model's function
MODEL_MODULES_FILENAME = "model_modules.zip"  # the local modules that the function needs; densesweep 0.2 stored none

_SOURCE_MODULE = "densesweep_model_source"  # the module name under which MODEL_SOURCE_FILENAME is imported
_import_lock = threading.RLock()


@contextmanager
def import_stored_code(keras_path: Path) -> Iterator[tuple[Path, dict[str, Any] | None]]:
    """Yield `filepath` and `custom_objects` for Keras's `load_model`, from the code stored beside `keras_path`.

    `custom_objects` is None if no code is stored. The stored modules are importable only within the `with` block.
    """
    source_path = keras_path.with_name(MODEL_SOURCE_FILENAME)
    archive_path = keras_path.with_name(MODEL_MODULES_FILENAME)
    if not source_path.exists():
        yield keras_path, None
    elif not archive_path.exists():
        yield keras_path, _get_callables(_execute_source(source_path))
    else:

        @functools.cache
        def import_module(name: str) -> ModuleType:
            return _execute_source(source_path) if name == _SOURCE_MODULE else importlib.import_module(name)

        with tempfile.TemporaryDirectory() as temporary_directory:
            model_directory = _extract_archive(keras_path, Path(temporary_directory, "model"))
            with _shadow_modules(_extract_archive(archive_path, Path(temporary_directory, "code"))):
                yield model_directory, _qualify_names(model_directory / "config.json", import_module)


def _qualify_names(config_path: Path, import_module: Callable[[str], ModuleType]) -> dict[str, Any]:
    """Rewrite the Keras config at `config_path` with module-qualified custom names, and return their objects by name.

    Keras looks up custom classes and functions by unqualified name, which may collide between modules.
    """
    custom_objects: dict[str, Any] = {}

    def qualify_entry(entry: dict[str, Any]) -> dict[str, Any]:
        module_name, registered_name = entry.get("module"), entry.get("registered_name")
        if module_name and registered_name and module_name.partition(".")[0] not in ("keras", "builtins", "pipeline"):
            callables = _get_callables(import_module(module_name))  # importing also runs the registration decorators
            custom_objects.update(callables)
            if registered_name in callables:
                entry["registered_name"] = name = f"{module_name}.{registered_name}"
                custom_objects[name] = callables[registered_name]
                if entry["class_name"] == "function":
                    entry["config"] = name
        return entry

    config_path.write_text(json.dumps(json.loads(config_path.read_bytes(), object_hook=qualify_entry)), "utf-8")
    return custom_objects


def _get_callables(module: ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if callable(value)}


def _execute_source(path: Path) -> ModuleType:
    """Execute the file `path` as the module `_SOURCE_MODULE`. Raises `InputError` if one of its imports is missing."""
    spec: Any = importlib.util.spec_from_file_location(_SOURCE_MODULE, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # a dataclass looks its module up there, to read its annotations
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except ModuleNotFoundError as error:
        raise InputError(
            f"{path} imports {error.name}, which is not stored with it. Install it, or add its directory to PYTHONPATH."
        ) from None
    return module


def _extract_archive(path: Path, directory: Path) -> Path:
    with zipfile.ZipFile(path) as archive:
        archive.extractall(directory)
    return directory


@contextmanager
def _shadow_modules(directory: Path) -> Iterator[None]:
    """Make the modules in `directory` shadow any of the same name, the caller's or another model's, in the block."""
    packages = {path.name.partition(".")[0] for path in directory.iterdir()}
    with _import_lock:
        shadowed_modules = _pop_modules(packages)
        sys.path.insert(0, str(directory))
        try:
            yield
        finally:
            sys.path.remove(str(directory))
            _pop_modules(packages)
            sys.modules.update(shadowed_modules)


def _pop_modules(packages: set[str]) -> dict[str, ModuleType]:
    """Remove the top-level `packages` and their submodules from `sys.modules`, and return them by name."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}
