"""Parsing all rows of a `TableFile` column by column, and completing the type inference that its head began."""

import collections
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pipeline.config.schema import TableDataConfig
from pipeline.data import ambiguity, identifiers, type_inference
from pipeline.data.readers import summary_rows
from pipeline.data.readers.table_file import TableFile, find_empty_rows
from pipeline.errors import InputError
from pipeline.serving import cells, dates
from pipeline.serving.columns import Column
from pipeline.system import machine

_MAX_SUMMARY_CHECK_COLUMNS = 12  # enough evidence for a summary row, without a pass over all of a wide table


@dataclass(frozen=True)
class ParsedTable:
    """The data rows of one file, without empty rows and trailing summary rows."""

    columns: dict[str, Column]  # with type inference complete
    values: dict[str, np.ndarray | pd.Categorical]  # the parsed columns, except the targets
    raw_targets: pd.DataFrame  # unparsed, and indexed by row number
    decimal_mark: str
    summary_row_count: int  # skipped at the end of the file
    notes: list[str]


def parse_table(
    table_file: TableFile,
    columns: dict[str, Column],
    target_names: list[str],
    decimal: str,
    data: TableDataConfig,
    finalized_names: set[str],
    summary_row_count: int | None,
) -> ParsedTable:
    """Parse `columns` from every row of `table_file`, with the decimal mark `decimal` ("point" or "comma").

    Columns in `finalized_names` keep their type; the others are refined from all their cells. The last
    `summary_row_count` rows are skipped; if it is None, they are detected. Raise InputError for an invalid cell.
    """
    # Plain numbers are parsed chunk by chunk into growing buffers: concatenating chunks would double peak memory.
    number_buffers = {
        name: bytearray() for name, column in columns.items() if column.is_plain_number and name not in target_names
    }
    raw_chunks: dict[str, list[pd.Series]] = collections.defaultdict(list)

    def append_chunk(chunk: pd.DataFrame) -> None:
        for name, column in columns.items():
            if name in number_buffers:
                number_buffers[name] += column.parse_cells(chunk[name], decimal).tobytes()
            else:
                raw_chunks[name].append(chunk[name].copy())

    row_count, memory_bytes, notes = 0, 0, []
    for chunk, is_last in _flag_last_chunk(table_file.read_chunks(set(number_buffers), decimal)):
        row_count += len(chunk)
        # A number is in memory at most twice, and text is copied several times while it is parsed.
        text_bytes = sum(chunk[name].nbytes for name in columns if name not in number_buffers)
        memory_bytes += 16 * len(chunk) * len(columns) + 4 * text_bytes
        machine.require_memory(memory_bytes, f"Reading its first {row_count:,} rows", "Use fewer rows or columns.")
        if is_last:
            if summary_row_count is None:
                summary_row_count = _count_summary_rows(chunk, number_buffers, raw_chunks, columns, decimal)
            if summary_row_count:
                row_numbers = ", ".join(map(str, chunk.index[-summary_row_count:]))
                notes.append(
                    f"Skipped row {row_numbers} at the bottom, as a summary (totals or means) of the rows above."
                )
                chunk = chunk.iloc[:-summary_row_count]
        append_chunk(chunk)

    if row_count <= (summary_row_count or 0):
        raise InputError("the table has a header and no rows.")

    columns, values, raw_targets = dict(columns), {}, {}
    for name, column in columns.items():
        if name in number_buffers:
            raw = pd.Series(np.frombuffer(number_buffers[name]), copy=False)
        else:
            raw = pd.concat(raw_chunks.pop(name))
        is_target = name in target_names
        if name not in finalized_names:
            column = _finalize_column(column, raw.rename(name), table_file, decimal, is_target, data, notes)
            columns[name] = column
        if is_target:
            raw_targets[name] = raw
        elif name in number_buffers and column.kind == "number":
            values[name] = raw.to_numpy()
        elif column.kind == "date":
            # A test file may order days and months differently from the training file.
            day_first = dates.infer_day_first(column.normalize_date_order(raw), column.day_first)
            values[name] = column.replace_fields(day_first=day_first).parse_cells(raw, decimal)
            if name not in finalized_names:
                columns[name] = type_inference.center_year_window(column, values[name])
        else:
            values[name] = column.parse_cells(raw, decimal)
    target_frame = pd.DataFrame({name: raw_targets[name] for name in target_names})
    return ParsedTable(columns, values, target_frame, decimal, summary_row_count or 0, notes)


def _flag_last_chunk(chunks: Iterator[pd.DataFrame]) -> Iterator[tuple[pd.DataFrame, bool]]:
    """Yield `(chunk, is_last)` without empty rows. Short chunks are merged, so that the last has all footer rows."""
    chunks = (chunk[~is_empty] if (is_empty := find_empty_rows(chunk)).any() else chunk for chunk in chunks)
    pending = next(chunks)
    for chunk in chunks:
        if len(chunk) > summary_rows.MAX_FOOTER_ROWS:
            yield pending, False
            pending = chunk
        elif len(chunk):
            pending = pd.concat([pending, chunk])
    yield pending, True


def _count_summary_rows(
    last_chunk: pd.DataFrame,
    number_buffers: dict[str, bytearray],
    raw_chunks: dict[str, list[pd.Series]],
    columns: dict[str, Column],
    decimal: str,
) -> int:
    """Return how many rows at the end of `last_chunk` summarize the table.

    `number_buffers` (float64 bytes) and `raw_chunks` (unparsed cells) hold the earlier chunks, by column name.
    """

    def parse_column(name: str) -> np.ndarray:
        lenient_column = columns[name].replace_fields(lenient=True)
        earlier_values = (
            [np.frombuffer(number_buffers[name])]
            if name in number_buffers
            else [lenient_column.parse_cells(raw, decimal) for raw in raw_chunks[name]]
        )
        return np.concatenate([*earlier_values, lenient_column.parse_cells(last_chunk[name], decimal)])

    numeric_names = [name for name, column in columns.items() if column.kind == "number"]
    numeric_names.sort(key=lambda name: name not in number_buffers)  # buffered columns first: they are already parsed
    filled_names = (
        name
        for name in numeric_names
        if cells.strip_number_formatting(last_chunk[name].iloc[-summary_rows.MAX_FOOTER_ROWS :]).notna().any()
    )
    checked_names = itertools.islice(filled_names, _MAX_SUMMARY_CHECK_COLUMNS)
    return summary_rows.count_trailing_summary_rows([parse_column(name) for name in checked_names])


def _finalize_column(
    column: Column,
    raw: pd.Series,
    table_file: TableFile,
    decimal: str,
    is_target: bool,
    data: TableDataConfig,
    notes: list[str],
) -> Column:
    """Return `column` with the properties that depend on all its cells `raw`, and append the decisions to `notes`."""
    name, head = column.name, table_file.head[column.name]
    if column.is_plain_number and not is_target:
        if type_inference.is_numeric_date_column(name, raw):
            notes.append(f"Read the numbers in {name} as dates. data.types.{name}=number reads them as numbers.")
            return type_inference.finalize_column_type(column.replace_fields(kind="date"), raw, None)
        if data.reader > 2:
            ambiguity.check_plain_numbers(column, head, raw, decimal, notes)
        column = _detect_currency(column, head)
        has_dot_thousands = (
            decimal == "comma" and head.dtype == "str" and type_inference.has_dot_thousands(head, raw.to_numpy())
        )
        return column.replace_fields(dot_thousands=has_dot_thousands)

    if is_target and column.kind == "number":
        column = _detect_currency(column, head)
    is_group = cells.normalize_column_name(name) == cells.normalize_column_name(data.group or "")
    if (
        column.kind == "category"
        and not column.lenient
        and not is_group
        and cells.strip_number_formatting(head).isna().all()
    ):
        # The head has no value in this column, so its type is inferred from its first non-missing cells.
        sample = raw[cells.strip_number_formatting(raw).notna()].iloc[:2000].to_frame()
        inferred_columns, _ = type_inference.infer_column_types(
            sample, table_file.separator, decimal, reader_version=data.reader
        )
        if not identifiers.is_id_column(inferred_columns[name], sample[name]) or is_target:
            column = inferred_columns[name].replace_fields(aliases=column.aliases, units_row_text=column.units_row_text)
    if data.reader > 2:
        column = ambiguity.resolve_column(column, raw, notes)
    if is_target and column.kind in ("clock", "duration"):
        notes.append(f"The target {name} is counted in hours: 2:30:00 is 2.5.")
    if column.kind in ("number", "clock", "duration") and (column.lenient or column.unit) and not is_target:
        column = _allow_unparsable_cells(column, raw, decimal, notes)
    if is_target or (is_group and not column.lenient):
        return column
    if column.kind == "category" and data.reader > 2:
        column = ambiguity.resolve_categories(column, raw, notes)
    day_first = None if data.day_first == "auto" else data.day_first
    return type_inference.finalize_column_type(column, raw, day_first)


def _allow_unparsable_cells(column: Column, raw: pd.Series, decimal: str, notes: list[str]) -> Column:
    """Return the numeric `column`, made lenient if some of `raw` cannot be parsed, and append their count to `notes`.

    Also detect dots as thousands separators. Raise InputError if no cell can be parsed.
    """
    nonmissing = raw[cells.strip_number_formatting(raw).notna()]
    values = np.asarray(column.replace_fields(lenient=True).parse_cells(nonmissing, decimal))
    unparsable = nonmissing[np.isnan(values)]
    if column.kind == "number" and decimal == "comma" and not column.unit and raw.dtype == "str":
        column = column.replace_fields(dot_thousands=type_inference.has_dot_thousands(nonmissing, values))
    if len(unparsable) == len(nonmissing) > 0:
        raise InputError(
            f"data.types.{column.name}=number, but no cell is a number, such as {nonmissing.iloc[0]!r}. "
            "Free text must be converted to numbers first; for names or codes, use category."
        )
    if len(unparsable):
        column = column.replace_fields(lenient=True)
        notes.append(f"{len(unparsable):,} cell(s) of {column.name}, such as {unparsable.iloc[0]!r}, count as missing.")
    return column


def _detect_currency(column: Column, head: pd.Series) -> Column:
    """Return `column` with the most frequent currency symbol in `head`, if any. Raise InputError for mixed symbols."""
    if pd.api.types.is_numeric_dtype(head) or column.lenient or not head.str.contains(cells.CURRENCY_PATTERN).any():
        return column
    column = column.replace_fields(currency=head.str.extract(f"({cells.CURRENCY_PATTERN})")[0].mode()[0])
    column.validate_currency(head)
    return column
