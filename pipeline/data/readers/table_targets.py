"""Parsing a table's target columns as class labels or as numbers."""

from pathlib import Path

import numpy as np
import pandas as pd

from pipeline.config.schema import TableDataConfig
from pipeline.data.readers.table_file import translate_table_errors
from pipeline.data.readers.table_parser import ParsedTable
from pipeline.data.target import is_discrete_target
from pipeline.serving import cells
from pipeline.serving.columns import Column

MAX_INTEGER_CLASSES = 20  # a target with more distinct integers is a quantity, such as a count or a price


def parse_targets(tables: list[ParsedTable], paths: list[Path], data: TableDataConfig, task: str) -> pd.DataFrame:
    """Return the concatenated targets of `tables`, read from `paths`: class labels as text, else numbers, or NaN.

    If `task` is "auto", the first table decides whether a numeric target holds class labels.
    """
    main_table, y = tables[0], {}
    is_single_target = len(main_table.raw_targets.columns) == 1
    for name, raw in main_table.raw_targets.items():
        column = main_table.columns[name]
        if not is_single_target and cells.normalize_text(raw.drop_duplicates()).isin(["true", "false", ""]).all():
            column = column.replace_fields(kind="number")
        has_labels = column.kind == "category" or (
            is_single_target and _has_numeric_labels(raw, column, main_table.decimal_mark, task)
        )
        values_by_file = []
        for table, path in zip(tables, paths, strict=True):
            with translate_table_errors(path, data):
                if has_labels:
                    values_by_file.append(_parse_labels(table.raw_targets[name], column, table.decimal_mark))
                else:
                    values_by_file.append(pd.Series(column.parse_cells(table.raw_targets[name], table.decimal_mark)))
        y[name] = pd.concat(values_by_file, ignore_index=True)
    return pd.DataFrame(y)


def _has_numeric_labels(raw: pd.Series, column: Column, decimal: str, task: str) -> bool:
    """Return whether the cells `raw` of the numeric `column` are class labels. Any `task` but "auto" decides it."""
    if task != "auto":
        return task == "classification"
    if raw.iloc[:5000].nunique() > 10 * MAX_INTEGER_CLASSES:
        return False
    distinct_labels = _parse_labels(raw, column, decimal).dropna().drop_duplicates()
    values = column.replace_fields(lenient=True).parse_cells(distinct_labels, decimal)
    # A non-numeric label, as in 1, 2, 3, U, or two spellings of a fraction, as in 1.1 and 1.10, makes them nominal.
    fractions = values[values % 1 > 0]
    if np.isnan(values).any() or len(np.unique(fractions)) < len(fractions):
        return is_discrete_target(np.arange(len(values)), raw.count(), MAX_INTEGER_CLASSES)
    return is_discrete_target(np.unique(values), raw.count(), MAX_INTEGER_CLASSES)


def _parse_labels(raw: pd.Series, column: Column, decimal: str) -> pd.Series:
    """Return the cells `raw` as stripped text, with NaN for those that `column` treats as missing."""
    codes, distinct_cells = pd.factorize(raw, use_na_sentinel=False)
    text = cells.to_text(pd.Series(distinct_cells))
    if column.kind == "category":
        na_tokens = [token for token in cells.PANDAS_NA_TOKENS if token != "none"]
        is_missing = text.str.lower().isin([""] if column.lenient else [*cells.MISSING_TOKENS, *na_tokens])
    elif column.lenient:
        is_missing = np.isnan(column.parse_cells(text, decimal))
    else:
        is_missing = cells.strip_number_formatting(text).isna()
    return text.mask(is_missing).take(codes)
