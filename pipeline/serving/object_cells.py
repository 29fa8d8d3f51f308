"""Serialization of cells that hold Python objects, to the same text for a frame, Parquet, JSON and CSV."""

import ast
import datetime
import json
import re
from collections.abc import Mapping, Set
from contextlib import suppress
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from .cells import build_cell_error, find_instances

_CONTAINER_TYPES = (list, tuple, np.ndarray, Mapping)
_JSON_TIMESTAMP_PATTERN = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z?")
# A string, a number or a closing bracket, and the whitespace that NumPy prints instead of a comma.
_ITEM_PATTERN = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\w.+-]+|\])(\s+(?=[^\s,:\])}]))?""")


def normalize_column(values: pd.Series) -> pd.Series:
    """Return `values` with decimals as floats, dates as timestamps, containers as JSON, and other objects as text."""
    if values.dtype.kind in "biufmM" or values.dtype == "category":
        return values
    if isinstance(values.dtype, pd.StringDtype):
        return values.astype("str")
    inferred_type = pd.api.types.infer_dtype(values)
    if inferred_type == "decimal" and not (np.abs(floats := values.astype(float)) >= 2**53).any():
        return floats
    if inferred_type == "date" and not find_instances(values, datetime.datetime).any():
        return pd.to_datetime(values)
    return serialize_containers(values, parse_text=False)


def serialize_containers(cells: pd.Series, *, parse_text: bool) -> pd.Series:
    """Return `cells` as text, with lists, tuples, arrays and dicts as canonical JSON. Raises `InputError` for a set.

    If `parse_text`, a string that represents a container is parsed and serialized too.
    """
    objects = cells.astype(object)
    if parse_text:
        parsed = {text: parse_container(text) for text in {cell for cell in objects if isinstance(cell, str)}}
        objects = objects.map(lambda cell: parsed[cell] if isinstance(cell, str) else cell)
    if (is_set := find_instances(objects, Set)).any():
        raise build_cell_error(
            cells, is_set, "is a set, whose order differs between files. Convert it to a sorted list."
        )
    texts = [_dump_json(cell) if isinstance(cell, _CONTAINER_TYPES) else cell for cell in objects]
    return pd.Series(texts, cells.index, object, cells.name).astype("str")


def parse_container(text: str) -> Any:
    """Return the list, tuple or dict that JSON, Python or NumPy prints as `text`. Return any other text unchanged."""
    if (stripped := text.strip()).startswith(("[", "(", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(stripped)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(_ITEM_PATTERN.sub(lambda match: match[1] + "," * bool(match[2]), stripped))
            return value if isinstance(value, _CONTAINER_TYPES) else text
    return text


def restore_interval(cell: Any) -> Any:
    """Return the `pd.Interval` that `to_json` serialized as the dict `cell`. Return any other cell unchanged."""
    if isinstance(cell, dict) and {"left", "right", "closed", "open_left"} <= cell.keys():
        with suppress(ValueError, TypeError):
            return pd.Interval(cell["left"], cell["right"], cell["closed"])
    return cell


def _dump_json(container: Any) -> str:
    return json.dumps(_normalize_value(container), ensure_ascii=False, sort_keys=True)


def _normalize_value(value: Any) -> Any:
    """Return `value` as JSON data, without what Parquet or JSON loses: container types, null fields, 1.0 versus 1."""
    match value:
        case np.ndarray():
            return _normalize_value(list(value) if value.ndim else value.item())
        case list() | tuple():
            return [_normalize_value(item) for item in value]
        case Mapping():
            fields = {str(key): _normalize_value(item) for key, item in value.items()}
            return {key: item for key, item in fields.items() if item is not None}
        case _ if pd.isna(value):
            return None
        case bool() | np.bool_():
            return bool(value)
        case datetime.timedelta() | np.timedelta64():
            return pd.Timedelta(value) // pd.Timedelta(milliseconds=1)
        case Integral():
            return int(value)
        case Real() | Decimal():
            number = round(float(value), 10)  # the precision of `to_json`
            return int(number) if number.is_integer() else number
    if isinstance(value, datetime.date | np.datetime64) or _JSON_TIMESTAMP_PATTERN.fullmatch(str(value)):
        with suppress(ValueError):
            return round(pd.Timestamp(value).timestamp() * 1000)
    return str(value)
