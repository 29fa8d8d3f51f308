"""Packaging a run as an MLflow pyfunc model, which takes raw input and needs only its listed requirements."""

import platform
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import AnyType

from pipeline import serving
from pipeline.serving.columns import Column
from pipeline.serving.predictor import Predictor, list_model_files
from pipeline.serving.table import TableFeatures
from pipeline.store.paths import MLFLOW_MODEL_DIRECTORY
from pipeline.system.files import (
    find_corrupt_file,
    hash_file,
    hash_json,
    remove_path,
    write_atomically,
    write_checksums,
)

_SERVING_SOURCE_DIRECTORY = Path(serving.__file__).parent
_BASE_REQUIREMENTS = ("mlflow", "numpy", "pandas", "pyarrow", "pydantic")
# Increment the format to have every stored package replaced at its next use, even one that is a registered version.
_PACKAGE_METADATA = {"densesweep_package_format": 2}
_DATA_DIRECTORY = "network"  # below the package's data/; holds the run's model files
_MLFLOW_TYPE_BY_DTYPE = {"float32": "float", "float64": "double", "int64": "long", "bool": "boolean"}


def ensure_model_package(run_directory: Path) -> Path:
    """Return the path of the package in `run_directory`, first writing it if it is missing, corrupt or outdated."""
    package_directory = run_directory / MLFLOW_MODEL_DIRECTORY
    if find_corrupt_file(package_directory) or _is_package_outdated(run_directory, package_directory):
        remove_path(package_directory)
        write_model_package(run_directory, package_directory)
    return package_directory


def _is_package_outdated(run_directory: Path, package_directory: Path) -> bool:
    """Return whether the package has an earlier format, or was written before the run was converted to ONNX."""
    data_directory = package_directory / "data" / _DATA_DIRECTORY
    expected_paths = [data_directory / path.relative_to(run_directory) for path in list_model_files(run_directory)]
    has_current_format = _PACKAGE_METADATA.items() <= (Model.load(package_directory).metadata or {}).items()
    return not (has_current_format and all(map(Path.exists, expected_paths)))


def write_model_package(run_directory: Path, package_directory: Path) -> None:
    """Write the model in `run_directory` atomically to `package_directory`, with the serving code and checksums."""
    predictor = Predictor(run_directory)
    runtime_requirements = ["onnxruntime"] if predictor.uses_onnx else ["tensorflow", "keras"]
    requirements = [f"{name}=={version(name)}" for name in (*_BASE_REQUIREMENTS, *runtime_requirements)]
    with (
        tempfile.TemporaryDirectory() as staging_directory,
        write_atomically(package_directory, durable=True) as temporary_path,
        warnings.catch_warnings(action="ignore"),
    ):
        data_directory = Path(staging_directory, _DATA_DIRECTORY)
        for source_path in list_model_files(run_directory):
            staged_path = data_directory / source_path.relative_to(run_directory)
            staged_path.parent.mkdir(parents=True, exist_ok=True)
            source_path.copy(staged_path)
        code_directory = _copy_serving_code(Path(staging_directory))
        mlflow.pyfunc.save_model(
            temporary_path,
            loader_module=f"{code_directory.name}.mlflow_model",
            data_path=str(data_directory),
            code_paths=[str(code_directory)],
            signature=_build_signature(predictor),
            input_example=predictor.features.build_example(),
            metadata=dict(_PACKAGE_METADATA),
            # Unlike `pip_requirements`, this is never resolved against the caller's package index and constraints.
            conda_env=_build_conda_env(requirements),
            # It holds no uv project. By default MLflow copies that of the working directory, with any password in it.
            uv_project_path=staging_directory,
        )
        write_checksums(temporary_path)


def _build_conda_env(requirements: list[str]) -> dict[str, Any]:
    """Return a conda environment with this Python version and the pip `requirements`."""
    dependencies = [f"python={platform.python_version()}", "pip", {"pip": requirements}]
    return {"name": "mlflow-env", "channels": ["conda-forge"], "dependencies": dependencies}


def _copy_serving_code(parent_directory: Path) -> Path:
    """Copy `pipeline.serving` into `parent_directory`, and return the path of the new Python package.

    Its name has its content hash, so it conflicts with neither an installed `pipeline` nor another version's model.
    """
    source_paths = sorted(_SERVING_SOURCE_DIRECTORY.glob("*.py"))
    code_directory = parent_directory / f"densesweep_model_{hash_json(list(map(hash_file, source_paths)))[:8]}"
    code_directory.mkdir()
    for source_path in source_paths:
        source_path.copy_into(code_directory)
    return code_directory


def _build_signature(predictor: Predictor) -> ModelSignature:
    """Return the model signature: input schema, prediction columns and, for a regression, the `interval` param."""
    target = predictor.target
    predictions = target.decode_outputs(np.zeros((1, len(target.output_names)), np.float32))
    output_schema = Schema(
        [ColSpec(_MLFLOW_TYPE_BY_DTYPE.get(dtype.name, "string"), name) for name, dtype in predictions.dtypes.items()]
    )
    param_schema = ParamSchema([ParamSpec("interval", "double", 0.0)]) if target.task == "regression" else None
    return ModelSignature(_build_input_schema(predictor), output_schema, param_schema)


def _build_input_schema(predictor: Predictor) -> Schema | None:
    """Return the schema that MLflow enforces on the inputs of `predictor`, or None for integer arrays."""
    features = predictor.features
    if isinstance(features, TableFeatures):
        # A typed column would make MLflow reject integers for a double, or an empty column for a string.
        # MLflow matches names exactly, so a column that pandas may name in several ways is optional under each name.
        column_specs = [
            ColSpec(AnyType(), name, required=len(names) == 1)
            for names in map(_list_accepted_names, features.columns)
            for name in names
        ]
        return Schema(column_specs)
    if np.dtype(features.dtype).kind == "f":
        return Schema([TensorSpec(np.dtype(features.dtype), (-1, *features.shape))])
    return None  # MLflow would cast a JSON request to the integer type, which turns pixels scaled to [0, 1] into zeros


def _list_accepted_names(column: Column) -> list[str | int]:
    """Return the labels that `column` may have in a DataFrame: its name as an integer, as text, and its aliases."""
    integer_names = [int(column.name)] if column.name.isdecimal() else []
    # The integer is first: MLflow treats the name 0 as missing, and then uses the column's index in the schema.
    return [*integer_names, column.name, *column.aliases]
