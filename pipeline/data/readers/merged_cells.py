"""Unmerging a worksheet's merged cells. A workbook stores a merged range's value only in its top left cell."""

import collections
import zipfile
from typing import IO, NamedTuple
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from python_calamine import CalamineWorkbook, MergedCellsNotSupported

from pipeline.data.readers import header

_ODS_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class CellRange(NamedTuple):
    """A rectangle of cells, as zero-based indices. `bottom` and `right` are exclusive."""

    top: int
    left: int
    bottom: int
    right: int


def read_merged_ranges(workbook: CalamineWorkbook, file: IO[bytes], sheet_name: str) -> list[CellRange]:
    """Return the merged ranges of the sheet `sheet_name` in `workbook`, which was opened from `file`."""
    try:
        corners = workbook.get_sheet_by_name(sheet_name, load_merged_cells=True).merged_cell_ranges
    except MergedCellsNotSupported:
        return _read_ods_ranges(file, sheet_name)
    return [CellRange(top, left, bottom + 1, right + 1) for (top, left), (bottom, right) in corners]


def _read_ods_ranges(file: IO[bytes], sheet_name: str) -> list[CellRange]:
    """Parse the merged ranges of `sheet_name` from the XML in the .ods `file`, since calamine does not report them."""

    def get_count(element: ElementTree.Element, attribute: str) -> int:
        return int(element.get(f"{_ODS_NAMESPACE}number-{attribute}", 1))

    with zipfile.ZipFile(file) as archive:
        content = archive.read("content.xml")
    if b"-spanned" not in content:
        return []
    tables = {
        table.get(f"{_ODS_NAMESPACE}name"): table for table in ElementTree.XML(content).iter(f"{_ODS_NAMESPACE}table")
    }
    ranges, top = [], 0
    for row in tables[sheet_name].iter(f"{_ODS_NAMESPACE}table-row"):
        left = 0
        for cell in row:
            height, width = get_count(cell, "rows-spanned"), get_count(cell, "columns-spanned")
            repeat_count = get_count(cell, "columns-repeated")
            if height * width > 1:
                ranges += [
                    CellRange(top, start, top + height, start + width) for start in range(left, left + repeat_count)
                ]
            left += repeat_count
        top += get_count(row, "rows-repeated")
    return ranges


def fill_merged_ranges(
    frame: pd.DataFrame,
    ranges: list[CellRange],
    find_header: header.HeaderFinder,
    head_row_count: int,
) -> pd.DataFrame:
    """Return the sheet `frame` with a one-row header, and the value of each of `ranges` copied to all its data cells.

    `find_header` gets the first `head_row_count` rows. Titles are not filled horizontally, since they would then be
    detected as the header.
    """
    grid = frame.to_numpy(object, copy=True)
    ranges = [merged for merged in ranges if merged.top < len(grid) and merged.left < grid.shape[1]]
    for top, left, bottom, _ in ranges:
        grid[top:bottom, left] = grid[top, left]
    wide_ranges = [merged for merged in ranges if merged.right - merged.left > 1]

    head = grid[:head_row_count].copy()
    _qualify_duplicate_names(head, wide_ranges)
    layout = find_header(head.tolist())
    data_start_index = layout.data_start_index
    if layout.header_row_index is not None:
        data_start_index = _collapse_header(grid, head, layout, ranges)
    data_ranges = [merged for merged in wide_ranges if merged.top >= data_start_index]
    _fill_ranges_horizontally(grid, data_ranges, data_start_index)
    return pd.DataFrame(grid, frame.index, frame.columns, dtype=str)


def _qualify_duplicate_names(head: np.ndarray, wide_ranges: list[CellRange]) -> None:
    """Prefix each name in `head` that recurs under `wide_ranges` with its heading: `2023 min`, `2024 min`."""
    headings_by_row = collections.defaultdict(list)
    for merged in wide_ranges:
        if merged.bottom < min(len(head), header.MAX_HEADER_ROW):
            headings_by_row[merged.bottom].append(merged)
    for row_index, headings in sorted(headings_by_row.items()):
        name_counts = collections.Counter(head[row_index])
        for top, left, _, right in headings if len(headings) > 1 else ():
            for column_index, name in enumerate(head[row_index, left:right], left):
                if name and name_counts[name] > 1:
                    head[row_index, column_index] = f"{head[top, left]} {name}"


def _collapse_header(grid: np.ndarray, head: np.ndarray, layout: header.HeaderLayout, ranges: list[CellRange]) -> int:
    """Write the column names from `head` to the last header row of `grid`, and clear the other header rows.

    Return the index of the first row below the header.
    """
    assert layout.header_row_index is not None
    first_row = layout.header_row_index
    header_ranges = [merged for merged in ranges if merged.top <= first_row < merged.bottom]
    end_row = max([first_row + 1, *(merged.bottom for merged in header_ranges)])
    for _, left, bottom, right in header_ranges:
        if bottom < layout.data_start_index and np.count_nonzero(head[bottom, left:right]) > 1:
            # The row that was detected as units holds the column names under this heading.
            end_row = max(end_row, layout.data_start_index)
    names = head[first_row].copy()
    for row_index in range(first_row + 1, min(end_row, len(head))):
        is_replaced = names == ""
        for _, left, bottom, right in ranges:
            if bottom == row_index and right - left > 1:
                is_replaced[left:right] = True
        names = np.where(is_replaced & (head[row_index] != ""), head[row_index], names)
    grid[first_row:end_row] = ""
    grid[min(end_row, len(grid)) - 1] = names
    return end_row


def _fill_ranges_horizontally(grid: np.ndarray, wide_ranges: list[CellRange], data_start_index: int) -> None:
    """Copy the value of each of `wide_ranges` to its other columns in `grid`, unless the merge is only formatting.

    That excludes a range that is alone in its row, an empty column, and text that spans a numeric column.
    """
    if not wide_ranges:
        return
    samples = [column[column != ""][:200].tolist() for column in grid[data_start_index:].T]
    is_numeric = [header.is_mostly_numeric(sample) for sample in samples]
    for top, left, bottom, right in wide_ranges:
        value = grid[top, left]
        if np.count_nonzero(grid[top]) > 1:
            for column_index in range(left + 1, min(right, grid.shape[1])):
                if samples[column_index] and (header.is_mostly_numeric([value]) or not is_numeric[column_index]):
                    grid[top:bottom, column_index] = value
