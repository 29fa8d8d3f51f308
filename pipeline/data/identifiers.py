"""Detect columns to exclude from the features: identifiers, row numbers, free text, and constant or empty ones."""

import re

import pandas as pd

from pipeline.serving import cells
from pipeline.serving.columns import Column

FREE_TEXT_REASON = "an id or free text: most rows have a value of their own"
ID_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])(id|uuid)$|^id[\W_]|^unnamed|^__index_level)|[a-z]I[Dd]$")
_PANDAS_INDEX_NAME_PATTERN = re.compile(r"(?i)unnamed|__index_level")
_ROW_NUMBER_NAME_PATTERN = re.compile(r"(?i)(row[\W_]?)?index|(.*[\W_])?key")


def is_id_column(column: Column, head: pd.Series) -> bool:
    """Return whether the numeric `column` is named like an id and its first cells, `head`, have no fractions."""
    if column.kind != "number" or not _is_id_name(column.name):
        return False
    return not cells.normalize_text(head).str.contains(r"[.,]\d*[1-9]").any()


def _is_id_name(name: str) -> bool:
    """Return whether `name` suggests an identifier, other than an index that pandas saved."""
    return bool(ID_NAME_PATTERN.search(name)) and not _PANDAS_INDEX_NAME_PATTERN.match(name)


def is_repeated_id(name: str, values: pd.Series) -> bool:
    """Return whether the column `name` is categorical and named like an id, and over half of its `values` repeat."""
    if not _is_id_name(name) or values.dtype != "category":
        return False
    counts = values.value_counts()
    return bool(2 * (counts == 1).sum() < counts.sum())


def get_exclusion_reason(column: Column, values: pd.Series, is_unnamed_index: bool) -> str | None:
    """Return the reason to exclude `column` with the parsed `values`, as stored in data.json, or None to use it.

    `is_unnamed_index` means that it is the first column and has no header, which is how pandas saves an index.
    """
    # A number with a unit is a measurement, like a duration, even if it increments from row to row.
    name, kind = column.name, "duration" if column.unit else column.kind
    is_measurement = kind not in ("category", "number")
    row_count, sample = len(values), values.iloc[:: max(1, len(values) // 1000)].dropna()
    if kind != "category" and sample.nunique() > 1 and (is_measurement or (sample % 1 != 0).any()):
        return None
    distinct_count = values.nunique()
    if kind == "category" and distinct_count <= 10:
        distinct_count = len(set(map(column.get_category_key, values.dropna().unique())))
    if distinct_count <= 1 and (distinct_count == 0 or values.notna().all()):
        if distinct_count and kind == "number" and abs(values.iloc[0]) >= 2**53:
            return f"its cells have too many digits to differ as numbers; data.types.{name}=category keeps them"
        return "constant" if distinct_count else "empty"
    if distinct_count <= 10 or is_measurement or (kind == "number" and (values.dropna() % 1 != 0).any()):
        return None
    if is_repeated_id(name, values):
        return None
    if distinct_count > row_count / 5 and (is_unnamed_index or ID_NAME_PATTERN.search(name)):
        return "an id"
    if distinct_count >= 0.95 * row_count and _ROW_NUMBER_NAME_PATTERN.fullmatch(name):
        return "an id"
    if kind == "category":
        return FREE_TEXT_REASON if distinct_count > max(20, values.count() / 2) else None
    is_year = 1500 <= values.min() <= values.max() <= 2100 and values.min() > row_count
    return "a row number" if is_row_counter(values) and not is_year else None


def is_row_counter(values: pd.Series) -> bool:
    """Return whether the integer `values` are row numbers, possibly shuffled, filtered or partly duplicated."""
    row_count, distinct_count = len(values), values.nunique()
    if (values.diff() == 1).mean() > 0.5 and distinct_count > row_count / 2:
        return True
    is_monotonic = values.is_monotonic_increasing or values.is_monotonic_decreasing
    max_span = (10 if is_monotonic else 1.25) * row_count
    return bool(distinct_count >= 0.95 * row_count and values.max() - values.min() + 1 <= max_span)
