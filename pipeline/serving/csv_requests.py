"""Parsing of CSV requests, replacing the parser of MLflow's scoring server.

That parser uses the first column as the index when rows have more fields than the header, which shifts every column.
The result is indistinguishable from a valid frame, and MLflow has no earlier hook, so importing this module wraps the
private function `scoring_server.parse_csv_input`. An exported model pins its version of MLflow.
"""

import csv
import io
import re
from pathlib import Path
from typing import IO, Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server
from mlflow.types import Schema

from .cells import AMBIGUOUS_DECIMAL_PATTERN
from .table import TableFeatures

_features_by_schema: dict[str | None, Any] = {}
_parse_with_mlflow = scoring_server.parse_csv_input


def register_csv_parser(schema: Schema | None, features: Any) -> None:
    """Parse requests for the input `schema` according to the fitted `features`. Other models keep MLflow's parser."""
    _features_by_schema[None if schema is None else schema.to_json()] = features


def _parse_csv_input(csv_input: str | IO[str], schema: Schema | None = None) -> pd.DataFrame:
    """Return the frame in `csv_input`, a path or a stream. Raises `MlflowException` (HTTP 400) for malformed CSV."""
    features = _features_by_schema.get(None if schema is None else schema.to_json())
    if features is None:
        return _parse_with_mlflow(csv_input, schema)
    try:
        text = Path(csv_input).read_text("utf-8") if isinstance(csv_input, str) else csv_input.read()
        _validate_field_counts(text := text.removeprefix("\ufeff"))
        if isinstance(features, TableFeatures):
            return _read_table(text, features)
    except (csv.Error, ValueError) as error:
        raise MlflowException.invalid_parameter_value(f"The CSV input cannot be parsed: {error}") from None
    return _parse_with_mlflow(io.StringIO(text), schema)


scoring_server.parse_csv_input = _parse_csv_input


def _validate_field_counts(text: str) -> None:
    """Raise `ValueError` if a row of the CSV `text` has more or fewer fields than the header."""
    reader = csv.reader(io.StringIO(text, newline=""))
    rows = (row for row in reader if len(row) > 1 or "".join(row).strip())  # pandas skips blank lines
    header = next(rows, [])
    for row in rows:
        if len(row) != len(header):
            remedy = "Give each column one field, which may be empty."
            if len(row) > len(header):
                remedy = "Remove any trailing comma, and quote each cell that contains a comma."
            raise ValueError(
                f"line {reader.line_num} has {len(row)} fields, and the header has {len(header)}. {remedy}"
            )


def _read_table(text: str, features: TableFeatures) -> pd.DataFrame:
    """Parse the CSV `text`, keeping as text the cells that type inference would alter: `01`, or `5.000` for 5000."""
    columns = {name: column for column in features.columns for name in (column.name, *column.aliases)}
    numeric_names = {name for name, column in columns.items() if column.kind == "number"}
    return pd.read_csv(
        io.StringIO(text),
        index_col=False,
        dtype=dict.fromkeys(columns.keys() - numeric_names, str),
        converters=dict.fromkeys(numeric_names if features.decimal == "comma" else (), _convert_unambiguous_float),
    )


def _convert_unambiguous_float(cell: str) -> str | float:
    """Return `cell` as a float if its dot cannot separate thousands, as in pandas's `5000.0`, or else unchanged."""
    is_float = re.fullmatch(r"[+-]?\d+\.\d+", cell) and not re.fullmatch(AMBIGUOUS_DECIMAL_PATTERN, cell)
    return float(cell) if is_float else cell
