"""The loader module of an exported MLflow model. Stored models refer to this module and to `_load_pyfunc` by name."""

from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import Model

from .csv_requests import register_csv_parser
from .errors import InputError
from .predictor import Predictor


class _MlflowPredictor(Predictor):
    """Raises `MlflowException` for invalid input, since MLflow's server reports only those to a client, as HTTP 400."""

    def predict(self, model_input: Any, params: Any = None, *, interval: float | None = None) -> pd.DataFrame:
        try:
            return super().predict(model_input, params, interval=interval)
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None


def _load_pyfunc(path: str) -> Predictor:
    """Load the model whose data/network directory is `path`. This is the entry point of MLflow's pyfunc flavour."""
    predictor = _MlflowPredictor(Path(path))
    if predictor.uses_onnx:  # TensorFlow is loaded on the first request, since a server may fork its workers after this
        predictor.load_forward_function()
    model_directory = Path(path).parents[1]
    register_csv_parser(Model.load(model_directory).get_input_schema(), predictor.features)
    return predictor
