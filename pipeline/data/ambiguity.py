"""Resolve ambiguous cells (units, times, category spellings, codes), or name the config key that resolves them.

Every function with a `notes` parameter appends its messages for the user to that list.
"""

import collections
import re
from decimal import Decimal

import numpy as np
import pandas as pd

from pipeline.data import quantities, type_inference
from pipeline.errors import InputError
from pipeline.serving import cells, dates, object_cells, time_formats, units
from pipeline.serving.columns import Column

_MIN_MATCH_COUNT = 6  # distinct values that must match a pattern
_LONG_INTEGER_PATTERN = r"[+-]?\d{16,}"  # float64 holds 15 digits exactly
_DOTTED_MONTH_PATTERN = r"(?:0[1-9]|1[0-2])\.(?:19|20)\d\d|(?:19|20)\d\d\.(?:0[1-9]|1[0-2])"


def resolve_column(column: Column, raw_cells: pd.Series, notes: list[str]) -> Column:
    """Return the feature or target `column` with its units or time format resolved from all of its `raw_cells`.

    Raises InputError if two unit symbols differ only in case and cannot be converted.
    """
    if column.kind == "number" and column.unit:
        return _resolve_units(column, raw_cells, notes)
    if column.kind in ("clock", "duration") and not (column.time_format or column.temporal_type):
        return _resolve_two_part_times(column, raw_cells, notes)
    if column.kind == "clock" and column.time_format and (column.parse_cells(raw_cells, "point") > 24).any():
        return column.replace_fields(kind="duration")
    return column


def _resolve_units(column: Column, raw_cells: pd.Series, notes: list[str]) -> Column:
    """Return `column` with a conversion factor for each unit symbol in `raw_cells`, if its unit is a known one."""
    symbols = units.extract_symbols(raw_cells)
    symbol_counts = symbols.value_counts()
    unit_factors = quantities.infer_unit_factors(symbol_counts, column.unit)
    if not unit_factors:
        return column

    def describe_first_cell(symbol: str) -> str:
        index = int((symbols == symbol).to_numpy().argmax())
        return f"{raw_cells.iloc[index]!r} in row {raw_cells.index[index]}"

    for symbol in symbol_counts.index:
        case_variants = [known_symbol for known_symbol in unit_factors if known_symbol.lower() == symbol.lower()]
        if case_variants and units.find_factor(symbol, unit_factors) is None and not column.lenient:
            raise InputError(
                f"column {column.name} has {describe_first_cell(case_variants[0])} and {describe_first_cell(symbol)}, "
                f"which may be different units. Convert them to one unit, or set data.types.{column.name} to category, "
                f"or to number (cells in {symbol} then count as missing)."
            )
    column = column.replace_fields(unit=next(iter(unit_factors)), unit_factors=unit_factors)
    if conversions := [f"1 {symbol} is {factor:g}" for symbol, factor in unit_factors.items() if factor != 1]:
        notes.append(f"Converted {column.name} to {column.unit}: {', '.join(conversions)} {column.unit}.")
    return column


def _resolve_two_part_times(column: Column, raw_cells: pd.Series, notes: list[str]) -> Column:
    """Return `column` set to parse 3:23 as minutes and seconds if `raw_cells` imply that, or else unchanged."""
    text = dates.normalize_date_text(raw_cells.drop_duplicates()).dropna()
    two_part_times = text[text.str.fullmatch(time_formats.TWO_PART_TIME_PATTERN)]
    if two_part_times.empty:
        return column
    three_part_hours = dates.parse_hours(text[text.str.fullmatch(r"\d+:\d\d:\d\d(?:\.\d+)?")], lenient=True)
    # An elapsed time rolls over from 59:59 to 1:00:00, and only seconds are written with a fraction.
    has_rollover = (
        1 <= np.nanmin(three_part_hours, initial=24) < 24
        and (dates.parse_hours(two_part_times, lenient=True) > 24).any()
    )
    if has_rollover or two_part_times.str.contains(".", regex=False).any():
        column = column.replace_fields(kind="duration", time_format=time_formats.MINUTES_SECONDS_FORMAT)
        interpretation, alternative = "minutes and seconds", "%H:%M reads hours and minutes"
    else:
        interpretation, alternative = "hours and minutes", "%M:%S reads minutes and seconds"
    notes.append(
        f"Read {two_part_times.iloc[0]} in {column.name} as {interpretation}. data.formats.{column.name}={alternative}."
    )
    return column


def resolve_categories(column: Column, raw_cells: pd.Series, notes: list[str]) -> Column:
    """Return the categorical feature `column` with `has_containers` and `spelling_groups` inferred from `raw_cells`.

    Lists and dicts are compared as JSON. Spellings with one canonical form stay distinct categories if they differ
    in value, or if `data.types` declares the column.
    """
    if column.temporal_type:
        return column
    text = cells.to_text(raw_cells.drop_duplicates()).drop_duplicates()
    bracketed_cells = text[text.str.match(r"[\[({]")].iloc[:100]
    if any(not isinstance(object_cells.parse_container(cell), str) for cell in bracketed_cells):
        column = column.replace_fields(has_containers=True)
        text = (
            object_cells.serialize_containers(text, parse_text=True).drop_duplicates() if column.lenient else text[:0]
        )
    text = text[~text.str.lower().isin([*cells.MISSING_TOKENS, *cells.PANDAS_NA_TOKENS])]
    if _MIN_MATCH_COUNT <= len(text) == text.str.upper().str.fullmatch(quantities.MONTH_TWO_DIGITS_PATTERN).sum():
        notes.append(
            f"Read {column.name} as a category, since the digits of {text.iloc[0]!r} may be a day or a year. "
            f"A format such as data.formats.{column.name}=%b-%y reads it as a date."
        )
    if not column.lenient:
        text = text[text.str.fullmatch(_LONG_INTEGER_PATTERN) | text.str.lower().duplicated(keep=False)]
    spellings_by_key = collections.defaultdict(list)
    for spelling in sorted(text):
        spellings_by_key[cells.canonicalize_category(spelling)].append(spelling)
    spelling_groups = {
        key: spellings
        for key, spellings in spellings_by_key.items()
        if len(spellings) > 1 and (column.lenient or _have_distinct_values(spellings))
    }
    if spelling_groups:
        first, second, *_ = next(iter(spelling_groups.values()))
        notes.append(f"Read spellings such as {first!r} and {second!r} in {column.name} as distinct categories.")
    return column.replace_fields(spelling_groups=spelling_groups)


def _have_distinct_values(spellings: list[str]) -> bool:
    """Return whether `spellings`, which share a canonical form, are different long integers or have different units."""
    if re.fullmatch(_LONG_INTEGER_PATTERN, spellings[0]):
        return len(set(map(Decimal, spellings))) > 1
    symbols = (re.sub(r"^[\d.,+ -]*", "", spelling) for spelling in spellings)
    return len({unit for symbol in symbols if (unit := units.get_unit(symbol))}) > 1


def check_plain_numbers(
    column: Column, head: pd.Series, values: pd.Series, decimal_mark: str, notes: list[str]
) -> None:
    """Append to `notes` if the parsed `values` of a numeric `column` may be codes or spreadsheet dates.

    `head` holds the first rows of `values` unparsed. Raises InputError if they all resemble months, such as 01.1993.
    """
    name = column.name
    if head.dtype.kind == "f" or values.iloc[:100].isna().all():
        return
    if type_inference.is_in_serial_date_range(values):
        notes.append(f"Read {name} as numbers. If they are a spreadsheet's dates, set data.types.{name}=date.")
    spellings = {str(cell).strip() for cell in head.dropna().unique()} - {""}
    if len(spellings) >= _MIN_MATCH_COUNT and all(re.fullmatch(_DOTTED_MONTH_PATTERN, cell) for cell in spellings):
        time_format = "%m.%Y" if min(spellings)[2] == "." else "%Y.%m"
        problem = f"may be a month or a number. Set data.formats.{name}={time_format} or data.types.{name}=number."
        raise cells.build_cell_error(head, (cells.to_text(head) != "").to_numpy(), problem)
    has_collisions = len(spellings) > values.iloc[: len(head)].nunique()
    if has_collisions and (pair := _find_colliding_spellings(spellings, decimal_mark)):
        notes.append(
            f"Distinct cells of {name}, such as {pair[0]!r} and {pair[1]!r}, parse to the same number. "
            f"If they are codes, set data.types.{name}=category."
        )


def _find_colliding_spellings(spellings: set[str], decimal_mark: str) -> tuple[str, str] | None:
    """Return two `spellings` that parse to one float, or None. 1 and 1.0 are ignored, since programs write either."""
    mark_pattern = "," if decimal_mark == "comma" else r"\."
    spelling_by_value: dict[float, str] = {}
    for spelling in sorted(spellings):
        if re.fullmatch(rf"\d+({mark_pattern}0*[1-9]\d*)?", spelling):
            first_spelling = spelling_by_value.setdefault(float(spelling.replace(",", ".")), spelling)
            if first_spelling != spelling:
                return first_spelling, spelling
    return None
