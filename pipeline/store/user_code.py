"""The copy of the source code of a user's custom models and metric that is stored with a run."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

from pipeline.config import custom_code
from pipeline.config.local_modules import FunctionSources
from pipeline.config.schema import RunConfig
from pipeline.config.tree import ConfigTree, flatten_tree
from pipeline.serving.stored_code import MODEL_MODULES_FILENAME, MODEL_SOURCE_FILENAME
from pipeline.system.files import write_atomically

METRIC_SOURCE_FILENAME, METRIC_MODULES_FILENAME = "metric_source.py", "metric_modules.zip"


def load_user_code(config: RunConfig) -> tuple[list[FunctionSources], list[FunctionSources]]:
    """Import the custom models and the metric that `config` names. Return the models' sources and the metric's."""
    trees: list[ConfigTree] = [{"model": config.model.model_dump()}, *(member.settings for member in config.ensemble)]
    targets = dict.fromkeys(str(target) for tree in trees if (target := flatten_tree(tree).get("model._target_")))
    model_sources = [custom_code.load_sources(target) for target in targets]
    metric_name = config.train.metric or ""
    return model_sources, [custom_code.load_sources(metric_name)] if "." in metric_name else []


def save_user_code(config: RunConfig, run_directory: Path) -> None:
    """Write the source of the custom models and the metric that `config` names into `run_directory`."""
    model_sources, metric_sources = load_user_code(config)
    if model_sources:  # custom layers cannot be loaded without their source
        _write_sources(model_sources, run_directory / MODEL_SOURCE_FILENAME, run_directory / MODEL_MODULES_FILENAME)
    if metric_sources:
        _write_sources(metric_sources, run_directory / METRIC_SOURCE_FILENAME, run_directory / METRIC_MODULES_FILENAME)


def _write_sources(functions: Sequence[FunctionSources], source_path: Path, archive_path: Path) -> None:
    """Write the first function's module to `source_path`, and the local modules of all, if any, to `archive_path`."""
    main_module = functions[0].defining_module
    with write_atomically(source_path) as temporary_path:
        temporary_path.write_bytes(main_module.content if main_module and main_module.syntax_tree else b"")
    if files := {module.relative_path: module.content for function in functions for module in function.local_modules}:
        # A namespace package would be shadowed by any module of its name on the loader's `sys.path`.
        init_files = {parent / "__init__.py": b"" for path in files for parent in path.parents[:-1]}
        with write_atomically(archive_path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
            for path, content in (init_files | files).items():
                archive.writestr(zipfile.ZipInfo(str(path)), content)  # with a constant timestamp
