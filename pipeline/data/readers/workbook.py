"""Reading one sheet of an Excel or OpenDocument workbook as a `TableFile`."""

import functools
import io
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import pandas as pd

from pipeline.config.schema import TableDataConfig
from pipeline.data.readers import header, merged_cells, table_file
from pipeline.data.readers.table_file import TableFile
from pipeline.errors import InputError, suggest_name
from pipeline.serving.cells import normalize_column_name
from pipeline.system import machine

_MEMORY_BYTES_PER_CELL = 120  # a Python string and its copies
_XLS_FILE_BYTES_PER_CELL = 10


def open_workbook(
    path: Path, dialect: TableDataConfig, expected_names: Sequence[str], units: dict[str, str] | None
) -> TableFile:
    """Load the sheet `dialect.sheet` of `path` as one chunk of text. See `open_table_file` for the other parameters."""
    find_header = functools.partial(header.find_header, header_option=dialect.header, expected_names=expected_names)
    frame, merged_ranges = _read_sheet(path, dialect.sheet, expected_names)
    if merged_ranges and dialect.reader > 2:
        # With units=None, the second row of a two-row header is detected as a row of units.
        frame = merged_cells.fill_merged_ranges(
            frame, merged_ranges, functools.partial(find_header, units=None), table_file.MAX_HEAD_ROWS
        )
    grid = frame.iloc[: table_file.MAX_HEAD_ROWS].to_numpy().tolist()
    layout = find_header(grid, units=units)
    names, header_index, start = layout.column_names, layout.header_row_index, layout.data_start_index
    body = frame.iloc[start:].set_axis(names, axis=1).set_axis(frame.index[start:] + 1)
    return TableFile(
        column_names=names,
        has_header=header_index is not None,
        head=body[~table_file.find_empty_rows(body)].iloc[: table_file.MAX_HEAD_ROWS],
        read_chunks=lambda *_: iter([body]),
        column_aliases={} if header_index is None else header.find_column_aliases(names, grid[header_index]),
        title_row_count=layout.title_row_count,
        units=layout.units,
    )


def _estimate_memory_bytes(file: IO[bytes]) -> int:
    """Estimate the memory for the workbook `file`: every sheet is loaded as a dense rectangle up to its last cell."""
    if not zipfile.is_zipfile(file):
        return _MEMORY_BYTES_PER_CELL * file.seek(0, io.SEEK_END) // _XLS_FILE_BYTES_PER_CELL
    archive, total_bytes = zipfile.ZipFile(file), 0
    for entry in archive.infolist():
        with archive.open(entry) as member:
            last_cell = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', member.read(2000))
        cell_count = 0
        if last_cell:
            column_count = functools.reduce(lambda number, letter: 26 * number + letter - ord("@"), last_cell[1], 0)
            cell_count = column_count * int(last_cell[2])
        total_bytes += max(4 * entry.file_size, _MEMORY_BYTES_PER_CELL * cell_count)
    return total_bytes


def _read_sheet(
    path: Path, sheet_name: str | None, expected_names: Sequence[str]
) -> tuple[pd.DataFrame, list[merged_cells.CellRange]]:
    """Return the text cells and the merged ranges of the sheet that `_select_sheet` selects in `path`."""
    with table_file.open_decompressed(path) as file:
        machine.require_memory(_estimate_memory_bytes(file), "The workbook", "Save the table as CSV or Parquet.")
        file.seek(0)
        with pd.ExcelFile(file, engine="calamine") as workbook:
            sheets = pd.read_excel(workbook, sheet_name=None, header=None, dtype=str, na_filter=False)
            if (name := _select_sheet(sheets, sheet_name, expected_names)) is None:
                return pd.DataFrame(), []
            return sheets[name], merged_cells.read_merged_ranges(workbook.book, file, name)


def _select_sheet(sheets: dict[str, pd.DataFrame], sheet_name: str | None, expected_names: Sequence[str]) -> str | None:
    """Return `sheet_name` or, if it is None, the only non-empty sheet or the only one with all `expected_names`.

    Return None if all `sheets` are empty. Raise InputError if `sheet_name` is missing or the choice is ambiguous.
    """
    nonempty_sheets = {name: frame for name, frame in sheets.items() if frame.size}
    if sheet_name is not None:
        if sheet_name not in nonempty_sheets:
            suggestion = suggest_name(sheet_name, nonempty_sheets)
            raise InputError(f"there is no sheet {sheet_name} with any cells.{suggestion}")
        return sheet_name
    if len(nonempty_sheets) <= 1:
        return next(iter(nonempty_sheets), None)
    expected_keys = {normalize_column_name(name) for name in expected_names if not name.lstrip("-").isdigit()}
    matching_names = [
        name
        for name, frame in nonempty_sheets.items()
        if expected_keys <= set(map(normalize_column_name, frame.iloc[: header.MAX_HEADER_ROW].to_numpy().ravel()))
    ]
    if len(matching_names) != 1:
        raise InputError(f"the workbook has the sheets {', '.join(nonempty_sheets)}. Choose one with data.sheet.")
    return matching_names[0]
