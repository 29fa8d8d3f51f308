"""Selecting a table's file format by its suffix."""

import functools
from collections.abc import Sequence
from pathlib import Path

from pipeline.config.schema import TableDataConfig
from pipeline.data.readers import header
from pipeline.data.readers.delimited_text import open_delimited_text
from pipeline.data.readers.parquet import open_parquet
from pipeline.data.readers.table_file import TableFile
from pipeline.data.readers.workbook import open_workbook
from pipeline.errors import InputError

_PARQUET_SUFFIXES = {".parquet", ".pq"}
_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}


def open_table_file(
    path: Path, dialect: TableDataConfig, expected_names: Sequence[str], units: dict[str, str] | None = None
) -> TableFile:
    """Open `path` as Parquet, a workbook or delimited text, with the encoding, separator and sheet of `dialect`.

    `expected_names` and `units` locate the header and the row of units: see `header.find_header`.
    """
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if suffixes & _PARQUET_SUFFIXES:
        return open_parquet(path, dialect.reader)
    if ".numbers" in suffixes:
        raise InputError("the .numbers format is not supported. Save the table as .xlsx or .csv.")
    if suffixes & _WORKBOOK_SUFFIXES:
        return open_workbook(path, dialect, expected_names, units)
    find_header = functools.partial(
        header.find_header, header_option=dialect.header, expected_names=expected_names, units=units
    )
    return open_delimited_text(path, dialect, find_header)
