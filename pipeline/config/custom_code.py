"""Importing the function of a custom model or metric, inspecting its parameters, and hashing its source."""

import functools
import inspect
import json
import os
import subprocess
import sys
from annotationlib import Format
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra.utils import get_object

from pipeline.config.local_modules import FunctionSources, collect_sources
from pipeline.config.schema import DenseModelConfig, ModelConfig
from pipeline.config.training_overrides import find_source_override, require_no_override
from pipeline.config.tree import ConfigTree
from pipeline.errors import InputError, suggest_name
from pipeline.system.files import find_checksum_mismatches, hash_file

CODE_DIRECTORY = "code"  # in a store
INJECTED_ARGUMENTS = ("input_shape", "outputs")  # passed to a model's function from the data, not from the config
_CODE_DIRECTORIES_VARIABLE = "DENSESWEEP_CODE_DIRS"
_RESERVED_MODEL_KEYS = ("_target_", "source_sha256", *ModelConfig.model_fields)
_SERIALIZABLE_DEFAULT_TYPES = (str, int, float, list, tuple, type(None))
_PRINT_HASH_SCRIPT = (
    "import sys; from pipeline.config.custom_code import import_target, load_sources; "
    "assert callable(import_target(sys.argv[1])), 'no function'; print('\\nsha256', load_sources(sys.argv[1]).sha256)"
)


def is_legacy_config(reader_version: object) -> bool:
    """Return whether a config whose `data.reader` is `reader_version` was logged by densesweep 0.2 or earlier.

    Those releases hashed only the file that defines a model's function, and accepted a compiled model. Reruns must too.
    """
    return reader_version in (1, 2)


def build_subprocess_environment(code_directories: Iterable[Path]) -> dict[str, str]:
    """Return this process's environment, extended so that `import_target` also searches `code_directories`."""
    return os.environ | {_CODE_DIRECTORIES_VARIABLE: os.pathsep.join(map(str, code_directories))}


@functools.cache
def import_target(target: str) -> Any:
    """Import and return the object named MODULE.NAME by `target`.

    The directories from `build_subprocess_environment` are appended to `sys.path`, so they shadow no library.
    """
    directories = os.environ.get(_CODE_DIRECTORIES_VARIABLE, "").split(os.pathsep)
    sys.path.extend(directory for directory in directories if directory and directory not in sys.path)
    return get_object(target)


@functools.cache
def load_sources(target: str) -> FunctionSources:
    """Import `target` and read its sources once, so that a later edit is not stored as the code that has run."""
    return collect_sources(target, import_target(target))


@contextmanager
def unload_user_code_on_exit(code_directories: list[Path]) -> Iterator[None]:
    """Forget the modules that the block imports from `code_directories`, so that a later import sees their edits."""
    initial_search_path, initial_module_names = list(sys.path), set(sys.modules)
    try:
        yield
    finally:
        added_directories = set(map(str, code_directories)) - set(initial_search_path)
        sys.path[:] = [directory for directory in sys.path if directory not in added_directories]
        for name in sys.modules.keys() - initial_module_names:
            package, path = name.partition(".")[0], Path(getattr(sys.modules[name], "__file__", None) or "/")
            roots = (directory / entry for directory in code_directories for entry in (package, f"{package}.py"))
            if package not in initial_module_names and any(map(path.is_relative_to, roots)):
                del sys.modules[name]
        import_target.cache_clear()
        load_sources.cache_clear()


def _run_python(arguments: list[str], code_directories: Iterable[Path]) -> subprocess.CompletedProcess[str]:
    """Run Python with `arguments` in a subprocess that can import from `code_directories`, and capture its output."""
    environment = build_subprocess_environment(code_directories)
    return subprocess.run(
        [sys.executable, "-P", *arguments], env=environment, capture_output=True, text=True, check=False
    )


def require_importable_function(key: str, target: str, code_directories: list[Path]) -> str:
    """Return the SHA-256 of the source of the function `target` and of the local modules that it imports.

    It is imported in a subprocess, which leaves `sys.modules` unchanged. On failure, an InputError names `key`.
    """
    process = _run_python(["-c", _PRINT_HASH_SCRIPT, target], code_directories)
    if process.returncode:
        raise InputError(
            f"{key}={target} cannot be imported from the installed packages, the current directory or --config-dir."
        )
    return process.stdout.rpartition("\nsha256 ")[2].split()[0]  # the module may print too


def build_model_section(
    model_section: ConfigTree,
    dense_defaults: ConfigTree,
    overridden_keys: Iterable[str],
    code_directories: list[Path],
    is_legacy: bool,
) -> ConfigTree:
    """Return a custom model's `model_section` with its function's parameters, the reserved keys and its source hash.

    A value from `dense_defaults` that is not in `overridden_keys` does not replace the function's own default.
    `is_legacy` comes from `is_legacy_config`. Raises InputError for an unknown key or a missing argument.
    """
    target = str(model_section["_target_"])
    function_info = _load_function_info(target, tuple(code_directories))
    if find_checksum_mismatches(Path(), function_info["checksums"]):  # a source file was edited since it was cached
        _load_function_info.cache_clear()
        function_info = _load_function_info(target, tuple(code_directories))
    if not is_legacy:
        require_no_override(target, function_info["training_override"])
    defaults, required_names = function_info["defaults"], set(function_info["required"]) - set(INJECTED_ARGUMENTS)
    parameter_names = {*defaults, *required_names} - set(INJECTED_ARGUMENTS)
    for name in model_section.keys() - parameter_names - set(_RESERVED_MODEL_KEYS):
        if name not in DenseModelConfig.model_fields or f"model.{name}" in overridden_keys:
            suggestion = suggest_name(name, parameter_names)
            raise InputError(f"Unknown key model.{name}: {target} has no such argument.{suggestion}")
    for name in required_names - model_section.keys():
        raise InputError(f"{target} needs a value for its argument {name}: set model.{name}.")
    if model_section.keys() >= DenseModelConfig.model_fields.keys() and "source_sha256" not in model_section:
        # Values inherited from conf/model/dense.yaml must not replace the function's own defaults.
        inherited_names = {
            name
            for name in defaults.keys() & dense_defaults.keys() & model_section.keys()
            if f"model.{name}" not in overridden_keys and model_section[name] == dense_defaults[name]
        }
        model_section = {name: value for name, value in model_section.items() if name not in inherited_names}
    accepted_names = {*parameter_names, *_RESERVED_MODEL_KEYS}
    section = {name: value for name, value in (defaults | model_section).items() if name in accepted_names}
    if (
        is_legacy
        and "source_sha256" in model_section
        and model_section["source_sha256"] == function_info["legacy_sha256"]
    ):
        return section
    return section | {"source_sha256": function_info["source_sha256"]}


@functools.cache
def _load_function_info(target: str, code_directories: tuple[Path, ...]) -> ConfigTree:
    """Return `_inspect_model_function(target)` from a subprocess, since importing the module imports TensorFlow."""
    process = _run_python(["-m", __name__, target], code_directories)
    if process.returncode:
        raise InputError(
            f"model._target_={target} cannot be used: {process.stderr.strip().splitlines()[-1]}\n"
            "Its module must be installed, in the current directory, or in --config-dir."
        )
    return json.loads(process.stdout.splitlines()[-1])


def _inspect_model_function(target: str) -> ConfigTree:
    """Return the parameters, source hashes and training override of the function `target`, or exit with the reason."""
    try:
        function = import_target(target)
    except ImportError as error:
        sys.exit(" ".join(str(error).split()))  # Hydra's message has the cause, and tells if only the name is missing
    # Annotations are left unevaluated, since they may name what is imported for type checkers only.
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters if callable(function) else {}
    if not set(INJECTED_ARGUMENTS) <= set(parameters):
        sys.exit("it must be a function with the arguments input_shape and outputs")
    variadic_kinds = inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL
    defaults = {
        name: parameter.default for name, parameter in parameters.items() if parameter.kind not in variadic_kinds
    }
    sources, legacy_sha256 = load_sources(target), None
    with suppress(TypeError, OSError):  # a callable without a file
        legacy_sha256 = hash_file(Path(inspect.getfile(function)))
    return {
        "required": [name for name, default in defaults.items() if default is inspect.Parameter.empty],
        "defaults": {name: value for name, value in defaults.items() if isinstance(value, _SERIALIZABLE_DEFAULT_TYPES)},
        "checksums": {str(module.path): module.sha256 for module in sources.modules},
        "source_sha256": sources.sha256,
        "legacy_sha256": legacy_sha256,
        "training_override": find_source_override(function),
    }


if __name__ == "__main__":
    print("\n" + json.dumps(_inspect_model_function(sys.argv[1])))
