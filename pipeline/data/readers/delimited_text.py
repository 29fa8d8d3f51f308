"""Reading CSV, TSV and space-separated text as a `TableFile`, with separator detection."""

import collections
import csv
import functools
import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import pandas as pd

from pipeline.config.schema import TableDataConfig
from pipeline.data.readers import header, table_file
from pipeline.data.readers.table_file import TableFile, find_empty_rows
from pipeline.errors import InputError

_MAX_HEAD_CELLS = 200_000
_MAX_CHUNK_CHARACTERS = 30_000_000
_MAX_LINE_CHARACTERS = 2**24
_SAMPLE_LINE_COUNT = 100


def open_delimited_text(path: Path, dialect: TableDataConfig, find_header: header.HeaderFinder) -> TableFile:
    """Open `path` with the encoding and separator of `dialect`. `find_header` gets the file's first rows.

    A row with too few or too many cells raises InputError: here if it is in the head, and otherwise in `read_chunks`.
    """

    def open_text() -> IO[str]:
        try:
            return io.TextIOWrapper(table_file.open_decompressed(path), dialect.encoding)
        except LookupError:
            raise InputError(f"data.encoding={dialect.encoding} is not an encoding that Python knows.") from None

    with open_text() as file:
        sample_lines = _read_sample_lines(file)
    separator = {"tab": "\t", "space": " "}.get(dialect.separator, dialect.separator)
    separator = _detect_separator(sample_lines) if separator == "auto" else separator

    def read_rows() -> Iterator[list[str]]:
        with open_text() as file:
            yield from _split_lines(file, separator)

    max_separator_count = max([1, *(line.count(separator) for line in sample_lines)])
    head_row_count = max(30, min(table_file.MAX_HEAD_ROWS, _MAX_HEAD_CELLS // max_separator_count))
    grid = list(itertools.islice(read_rows(), head_row_count))
    layout = find_header(grid)
    names, start, width = layout.column_names, layout.data_start_index, len(layout.column_names)
    # A row may omit trailing columns that are empty.
    min_row_length = min(width, header.get_modal_row_length(grid[start:]) or width)

    def reject_ragged_rows(rows: Iterable[list[str]]) -> None:
        for row_number, row in itertools.islice(enumerate(rows, 1), start, None):
            if "".join(row).strip() and (len(row) < min_row_length or "".join(row[width:]).strip()):
                raise InputError(f"row {row_number} has {len(row)} cells, and the table has {width} columns.")

    @functools.cache
    def find_blank_lines() -> list[int]:
        """Return the row numbers of blank lines, which pandas does not distinguish from rows of empty cells."""
        return [
            row_number
            for row_number, row in enumerate(read_rows(), 1)
            if len(row) < min(2, width) and not "".join(row).strip()
        ]

    def read_chunks(numeric_names: set[str], decimal: str) -> Iterator[pd.DataFrame]:
        may_be_ragged = False
        max_chunk_rows = max(10, _MAX_CHUNK_CHARACTERS * len(sample_lines) // sum(map(len, sample_lines)))
        with open_text() as file:
            next(itertools.islice(_split_lines(file, separator), start, start), None)  # skips `start` rows
            chunks = pd.read_csv(
                file,
                sep=r"\s+" if separator == " " else separator,
                names=range(width + 1),  # the extra column detects rows that are too long
                dtype={index: str for index, name in enumerate([*names, None]) if name not in numeric_names},
                na_values=[""],
                keep_default_na=False,
                decimal="," if decimal == "comma" else ".",
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
                index_col=False,
                chunksize=min(table_file.get_chunk_row_count(width), max_chunk_rows),
            )
            try:
                for chunk in chunks:
                    chunk = chunk.set_axis(chunk.index + start + 1)
                    is_empty = find_empty_rows(chunk)
                    has_extra_cell = chunk.pop(width).notna().any()
                    may_be_ragged |= bool(has_extra_cell or (chunk[min_row_length - 1].isna() & ~is_empty).any())
                    if is_empty.any():
                        chunk = chunk[~chunk.index.isin(find_blank_lines())]
                    yield chunk.set_axis(names, axis=1)
            except pd.errors.ParserError:
                reject_ragged_rows(read_rows())
                raise
        if may_be_ragged:  # pandas pads a short row silently, so only a second pass can count its cells
            reject_ragged_rows(read_rows())

    reject_ragged_rows(grid)
    padded_rows = [(row + [""] * width)[:width] for row in grid[start:]]
    head = pd.DataFrame(padded_rows, range(start + 1, len(grid) + 1), names, dtype=str)
    aliases = {}
    if layout.header_row_index is not None and separator != " ":
        with open_text() as file:
            raw_names = next(itertools.islice(csv.reader(file, delimiter=separator), layout.header_row_index, None), [])
        aliases = header.find_column_aliases(names, raw_names)
    return TableFile(
        column_names=names,
        has_header=layout.header_row_index is not None,
        head=head[~find_empty_rows(head)],
        read_chunks=read_chunks,
        column_aliases=aliases,
        separator=separator,
        title_row_count=layout.title_row_count,
        units=layout.units,
    )


def _read_sample_lines(file: IO[str]) -> list[str]:
    """Return the first lines of `file`. Raise InputError if one is too long, and UnicodeError for a NUL character."""
    lines: list[str] = []
    while len(lines) < _SAMPLE_LINE_COUNT and (line := file.readline(_MAX_LINE_CHARACTERS)):
        if len(line) == _MAX_LINE_CHARACTERS:
            raise InputError(f"row {len(lines) + 1} is longer than {_MAX_LINE_CHARACTERS:,} characters.")
        lines.append(line)
    if any("\0" in line for line in lines):
        raise UnicodeError
    return lines


def _detect_separator(lines: list[str]) -> str:
    """Return the separator that gives most of `lines` the same number of cells. " " means any run of whitespace."""
    nonempty_lines = [line for line in lines if line.strip(",;\t| \n")]
    # Start at the top, since a header rules out decimal commas as the separator. Later offsets skip title rows.
    for start, candidate in itertools.product((0, 1, 2, 3, 5, len(nonempty_lines) // 2), "\t;|,"):
        sample = nonempty_lines[start : start + 20]
        with suppress(csv.Error):
            csv.Sniffer().sniff("".join(line[:5000] for line in sample), candidate)
            width, line_count = collections.Counter(map(len, _split_lines(sample, candidate))).most_common(1)[0]
            if width > 1 and line_count >= 0.9 * len(sample):
                # Columns that are aligned with runs of spaces often have a stray tab too.
                space_widths = {len(row) for row in _split_lines(sample, " ")}
                is_space_aligned = (
                    candidate == "\t" and "  " in sample[-1] and len(space_widths) == 1 and space_widths.pop() > width
                )
                return " " if is_space_aligned else candidate
    # The rows are ragged, space-separated, or have a single column.
    for candidate in "\t;,":
        if sum(candidate in line for line in nonempty_lines) > 0.6 * len(nonempty_lines):
            return candidate
    return " "


def _split_lines(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Return an iterator over the cells of each row in `lines`. The `separator` " " also matches tabs."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)
