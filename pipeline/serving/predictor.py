"""Inference on raw input, with a run's ONNX model or else its Keras model."""

import functools
import math
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .errors import CorruptFileError, DensesweepError, InputError
from .features import Preprocessing, chunk_row_indices
from .onnx_runtime import create_onnx_runner
from .prediction_intervals import RESIDUALS_FILENAME, compute_prediction_interval
from .row_encoder import RowEncoder
from .stored_code import MODEL_MODULES_FILENAME, MODEL_SOURCE_FILENAME, import_stored_code
from .table import TableFeatures

KERAS_MODEL_FILENAME, PREPROCESSING_FILENAME = "model.keras", "preprocessing.json"
ONNX_DIRECTORY = "onnx"  # contains either the converted model or the conversion error
ONNX_MODEL_FILENAME, ONNX_ERROR_FILENAME = "model.onnx", "why-not.txt"
_BATCH_SIZE = 4096


class Predictor:
    """A trained network with its fitted preprocessing, loaded from the run or exported model in `directory`.

    Raises `CorruptFileError` if the preprocessing, or a Keras model that is needed, is corrupt or missing.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        remedy = "Export the model again, or rerun its run."
        try:
            preprocessing = Preprocessing.model_validate_json((directory / PREPROCESSING_FILENAME).read_bytes())
        except FileNotFoundError, ValueError:
            raise CorruptFileError(directory / PREPROCESSING_FILENAME, remedy) from None
        self.uses_onnx = (directory / ONNX_DIRECTORY / ONNX_MODEL_FILENAME).exists()
        # Keras reads the weights without verifying their checksum.
        if not self.uses_onnx and not _is_valid_zip(directory / KERAS_MODEL_FILENAME):
            raise CorruptFileError(directory / KERAS_MODEL_FILENAME, remedy)
        self.features, self.target = preprocessing.features, preprocessing.target
        self._forward_function: Any = None

    def predict(self, model_input: Any, params: Any = None, *, interval: float | None = None) -> pd.DataFrame:
        """Return one row per row of `model_input`, with the same index: `prediction`, then each class's probability.

        `model_input` is a raw DataFrame for a table model, or else an array. For regression, `interval=0.9` adds the
        columns `lower` and `upper`; MLflow passes it in the mapping `params`. Raises `InputError` for invalid input.
        """
        interval = interval if interval is not None else (params or {}).get("interval") or None
        if not isinstance(self.features, TableFeatures):
            predictions = self.predict_parsed(np.asarray(model_input), interval)
        elif isinstance(model_input, pd.DataFrame) and len(model_input) == 1:
            encoded = self._row_encoder.encode_row(model_input)
            predictions = self._decode_outputs(self.load_forward_function()(encoded), interval)
        else:
            predictions = self.predict_parsed(self.features.parse_rows(model_input, self.features.decimal), interval)
        if isinstance(model_input, pd.DataFrame):
            predictions.index = model_input.index
        return predictions

    def predict_parsed(self, x: Any, interval: float | None = None) -> pd.DataFrame:
        """Return the predictions of `predict`, with a default index, for an array or an already parsed table `x`."""
        if not np.ndim(x) or not len(x):
            raise InputError("The input has no rows.")
        outputs = []
        for row_indices in chunk_row_indices(np.arange(len(x)), math.prod(self.features.shape)):
            encoded = self.features.encode_rows(x.take(row_indices, axis=0))
            if not np.isfinite(encoded).all():
                row_index = row_indices[np.isfinite(encoded).reshape(len(row_indices), -1).all(1).argmin()]
                raise InputError(f"The input at index {row_index} contains a value that is not a finite number.")
            forward, batch_starts = self.load_forward_function(), range(0, len(row_indices), _BATCH_SIZE)
            outputs += [forward(encoded[start : start + _BATCH_SIZE]) for start in batch_starts]
        return self._decode_outputs(np.concatenate(outputs), interval)

    @functools.cached_property
    def _row_encoder(self) -> RowEncoder:
        assert isinstance(self.features, TableFeatures)
        return RowEncoder(self.features)

    def _decode_outputs(self, outputs: np.ndarray, interval: float | None) -> pd.DataFrame:
        """Return the network's `outputs` as predictions, with bounds at the level `interval` unless that is None."""
        predictions = self.target.decode_outputs(outputs)
        if interval is None:
            return predictions
        lower, upper = compute_prediction_interval(self.target, predictions.to_numpy(), self._residuals, interval)
        bounds: dict[str, np.ndarray] = {}
        for index, name in enumerate(predictions.columns):
            suffix = name.removeprefix("prediction")
            bounds |= {f"lower{suffix}": lower[:, index], f"upper{suffix}": upper[:, index]}
        return predictions.assign(**bounds)

    @functools.cached_property
    def _residuals(self) -> np.ndarray:
        """Load the sorted validation residuals. Raises `InputError` if the run has none."""
        if self.target.task != "regression":
            raise InputError("A prediction interval applies only to regression. A classifier returns probabilities.")
        if not (self.directory / RESIDUALS_FILENAME).exists():
            raise InputError(
                "A prediction interval needs validation residuals. This run had no validation rows, or is from "
                "densesweep 0.1, in which case a rerun stores them."
            )
        return np.load(self.directory / RESIDUALS_FILENAME)

    def load_keras_model(self) -> Any:
        """Load the Keras model, which maps encoded rows to outputs."""
        with self._open_keras_model() as model:
            return model

    def trace_model(self) -> Any:
        """Load the Keras model, and return it as a `tf.function` that is traced for any number of encoded rows."""
        import tensorflow as tf

        signature = [tf.TensorSpec([None, *self.features.shape], name="rows")]
        autograph = (self.directory / MODEL_SOURCE_FILENAME).exists()
        with self._open_keras_model() as model:
            function = tf.function(lambda rows: model(rows, training=False), signature, autograph=autograph)
            function.get_concrete_function()  # within the block, since a layer's `call` may import a stored module
        return function

    @contextmanager
    def _open_keras_model(self) -> Iterator[Any]:
        """Yield the loaded Keras model. A custom model's stored modules are importable within the block."""
        _reject_forked_process()
        import keras

        from . import embedding  # noqa: F401 - registers TableEmbedding with Keras

        with import_stored_code(self.directory / KERAS_MODEL_FILENAME) as (path, custom_objects):
            yield keras.saving.load_model(path, custom_objects, compile=False, safe_mode=custom_objects is None)

    def load_forward_function(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return the cached function from encoded rows to outputs.

        The first call imports ONNX Runtime or TensorFlow, so that invalid input is rejected without that delay.
        """
        if not self.uses_onnx:
            _reject_forked_process()
        if self._forward_function is None and self.uses_onnx:
            onnx_path = self.directory / ONNX_DIRECTORY / ONNX_MODEL_FILENAME
            self._forward_function = create_onnx_runner(onnx_path.read_bytes())
        elif self._forward_function is None:
            traced_function = self.trace_model()
            self._forward_function = lambda rows: traced_function(rows).numpy()
        return self._forward_function


def list_model_files(directory: Path) -> list[Path]:
    """Return the files in the run's `directory` that a `Predictor` reads. An ONNX model replaces the Keras files."""
    onnx_path = directory / ONNX_DIRECTORY / ONNX_MODEL_FILENAME
    keras_paths = [directory / name for name in (KERAS_MODEL_FILENAME, MODEL_SOURCE_FILENAME, MODEL_MODULES_FILENAME)]
    network_paths = [onnx_path] if onnx_path.exists() else keras_paths
    paths = (*network_paths, directory / PREPROCESSING_FILENAME, directory / RESIDUALS_FILENAME)
    return [path for path in paths if path.exists()]


@functools.cache
def _get_tensorflow_pid() -> int:
    """Return the id of the process that first called this. A forked child inherits the cached value."""
    return os.getpid()


def _reject_forked_process() -> None:
    """Raise `DensesweepError` in a process forked after TensorFlow started, which would wait for missing threads."""
    if _get_tensorflow_pid() != os.getpid():
        raise DensesweepError(
            "This model has no ONNX version, and TensorFlow cannot run in a process that was forked after it started. "
            "Fork before the first prediction, or use multiprocessing's start method 'spawn' or 'forkserver'."
        )


def _is_valid_zip(path: Path) -> bool:
    """Return whether `path` exists, and is a ZIP archive whose checksums match."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except FileNotFoundError, zipfile.BadZipFile:
        return False
