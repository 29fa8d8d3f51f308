"""Header detection: the title rows, the column names and the row of units above a table's data."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.errors import InputError
from pipeline.serving.cells import NUMERIC_NA_TOKENS, normalize_column_name

MAX_COLUMNS = 20_000
MAX_HEADER_ROW = 20  # how many rows are searched for the expected column names
Grid = list[list[str]]  # rows of text cells, possibly ragged


@dataclass(frozen=True)
class HeaderLayout:
    """The column names of a grid, and the zero-based rows at which its header and its data start."""

    column_names: list[str]  # the indices "0", "1", ... if the table has no header
    header_row_index: int | None  # None if the table has no header
    data_start_index: int
    title_row_count: int  # non-empty rows above the table
    units: dict[str, str]  # the cells of the skipped row of units, by column name


type HeaderFinder = Callable[[Grid], HeaderLayout]  # `find_header` with its other arguments bound


def find_header(
    grid: Grid, header_option: bool | str, expected_names: Sequence[str], units: dict[str, str] | None
) -> HeaderLayout:
    """Return the layout of `grid`, a table's first rows. Raise InputError if it has no data or an invalid header.

    `header_option` is data.header: True, False or "auto". Unless it is False, a row with one of `expected_names` is
    the header. The next row is skipped if it has exactly the cells `units` in those columns or,
    if `units` is None, if it looks like units.
    """
    cell_counts = [sum(bool(cell.strip()) for cell in row) for row in grid]
    nonempty_indices = [index for index, count in enumerate(cell_counts) if count]
    if not nonempty_indices:
        raise InputError("the file is empty.")
    width = get_modal_row_length(grid)
    if width > MAX_COLUMNS:
        raise InputError(f"the table has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Use data=npz.")
    # A title row fills at most half of the columns, and does not start with a number.
    max_title_cells = float(np.median([cell_counts[index] for index in nonempty_indices])) / 2
    # An integer is a column index if it is in range, and otherwise a name, such as a year.
    expected_keys = {
        normalize_column_name(name) for name in expected_names if not (name.lstrip("-").isdigit() and int(name) < width)
    }
    matching_indices = [
        index
        for index in nonempty_indices[:MAX_HEADER_ROW]
        if expected_keys & set(map(normalize_column_name, grid[index])) and cell_counts[index] > max_title_cells
    ]
    non_title_indices = (
        index
        for index in nonempty_indices
        if cell_counts[index] > max_title_cells or _starts_with_number("".join(grid[index][:1]))
    )
    first_index = matching_indices[0] if matching_indices else next(non_title_indices)
    first_row, title_row_count = grid[first_index], nonempty_indices.index(first_index)
    body_rows = [grid[index] for index in nonempty_indices if index > first_index][:200]
    if header_option == "auto":
        has_header = bool(matching_indices) or _is_header_row(first_row, body_rows)
    else:
        has_header = bool(header_option)
    if not has_header:
        data_start_index = first_index if title_row_count else 0
        return HeaderLayout(normalize_column_names([""] * width), None, data_start_index, title_row_count, {})

    if not any(grid[first_index + 1 :]):
        raise InputError("the table has a header and no rows.")
    if (len(first_row) < width - 1 or "".join(first_row[width:]).strip()) and width != len(first_row):
        raise InputError(f"the header in row {first_index + 1} has {len(first_row)} cells, and most rows have {width}.")
    if len(first_row) == width - 1:  # R writes no column name above its row names
        first_row = ["", *first_row] if any(row[-1].strip() for row in body_rows) else [*first_row, ""]
    names, second_row = normalize_column_names(first_row[:width]), grid[first_index + 1]
    second_cells = {name: cell.strip() for name, cell in zip(names, second_row, strict=False) if cell.strip()}
    if units is None:
        has_units = bool(second_cells) and _is_units_row(second_row, body_rows[1:])
    else:
        has_units = bool(units) and units.items() <= second_cells.items()
    data_start_index = first_index + 1 + has_units
    return HeaderLayout(names, first_index, data_start_index, title_row_count, second_cells if has_units else {})


def get_modal_row_length(grid: Grid) -> int:
    """Return the most frequent length among the non-empty rows of `grid`, or 0 if it has none."""
    length_counts = collections.Counter(len(row) for row in grid if "".join(row).strip())
    return length_counts.most_common(1)[0][0] if length_counts else 0


def _starts_with_number(cell: str) -> bool:
    """Return whether `cell` starts with a digit, after any sign, decimal mark, currency symbol or parenthesis."""
    return cell.strip().lstrip("+-.,$€£(\N{MINUS SIGN}")[:1].isdigit()


def is_mostly_numeric(column: Sequence[str]) -> bool:
    """Return whether more than half of the cells of `column` start with a number."""
    return 2 * sum(map(_starts_with_number, column)) > len(column)


def _is_missing(cell: str) -> bool:
    return normalize_column_name(cell) in NUMERIC_NA_TOKENS


def _get_nonmissing_cells(grid: Grid, column_index: int) -> list[str]:
    return [row[column_index] for row in grid if column_index < len(row) and not _is_missing(row[column_index])]


def _is_header_row(row: list[str], body_rows: Grid) -> bool:
    """Return whether `row` has text above at least half of the numeric columns of `body_rows`.

    If no column is numeric, return whether no cell of `row` recurs in its column.
    """
    names = [cell.strip() for cell in row if cell.strip()]
    if len(row) > 2 and names == [str(index) for index in range(len(names))]:
        return True  # pandas's default column names
    text_flags, has_recurring_cell = [], False
    for index, cell in enumerate(row):
        if not _is_missing(cell) and (column := _get_nonmissing_cells(body_rows, index)):
            has_recurring_cell |= normalize_column_name(cell) in map(normalize_column_name, column)
            if is_mostly_numeric(column):
                text_flags.append(not _starts_with_number(cell))
    return bool(np.mean(text_flags) >= 0.5) if text_flags else not has_recurring_cell


def _is_units_row(row: list[str], body_rows: Grid) -> bool:
    """Return whether `row` has text above the numeric columns of `body_rows`, and no cell that recurs in its column."""
    text_count = numeric_prefix_count = 0
    for index, cell in enumerate(row):
        if _is_missing(cell) or len(column := _get_nonmissing_cells(body_rows, index)) < 3:
            continue
        if normalize_column_name(cell) in map(normalize_column_name, column):
            return False
        if np.mean([_starts_with_number(body_cell) for body_cell in column]) > 0.9:
            if not _starts_with_number(cell):
                text_count += 1
                continue
            numeric_prefix_count += 1  # 1/s and 1000 km are units, though they start with a digit
            if not any(map(str.isalpha, cell)) or numeric_prefix_count > 2 + text_count:
                return False
    return text_count > numeric_prefix_count


def normalize_column_names(header: Sequence[str]) -> list[str]:
    """Return `header` with whitespace collapsed, and each empty name replaced by its index.

    Raise InputError if two names are equal apart from case and quotes.
    """
    names = [" ".join(name.split()) or str(index) for index, name in enumerate(header)]
    index_by_key: dict[str, int] = {}
    for index, name in enumerate(names):
        if (first_index := index_by_key.setdefault(normalize_column_name(name), index)) != index:
            raise InputError(f"columns {first_index} and {index} are both named {name}. Rename one.")
    return names


def find_column_aliases(names: list[str], raw_names: Sequence[str]) -> dict[str, list[str]]:
    """Return, for each of the normalized `names`, the different names that pandas derives from its `raw_names` entry.

    The result omits columns without an alias, and is empty if the two lengths differ.
    """
    aliases_by_name = {}
    for index, (name, raw_name) in enumerate(zip(names, raw_names, strict=False)):
        if aliases := {raw_name or f"Unnamed: {index}", raw_name.lstrip() or name} - {name}:
            aliases_by_name[name] = sorted(aliases)
    return aliases_by_name if len(names) == len(raw_names) else {}
