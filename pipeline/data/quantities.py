"""Infer the type of a text column whose cells contain digits: dates, times, durations, or numbers with units."""

import numpy as np
import pandas as pd

from pipeline.serving import dates, time_formats, units
from pipeline.serving.columns import Column

MAX_CATEGORICAL_VALUE_COUNT = 5  # so few distinct values, such as "36 months" and "60 months", stay categories
MONTH_TWO_DIGITS_PATTERN = rf"{dates.MONTH_NAME_PATTERN}[- /]\d\d"  # in upper case; the digits are a day or a year
_MASKED_CODE_PATTERN = r"\d+(?:X{2,}|[*#?_]{2,})|\d{4,}[X*#?_]"  # such as the postal code 417xx, in upper case
# A unit follows its number. Only a currency code may precede it, since Room 12 and A12 are names.
_NUMBER_WITH_UNIT_PATTERN = (
    r"^(?:[+-]?[\d.,]*\d ?([^\d\s.,:/+-][^\s]{0,11}(?: [a-z]+)?)|(usd|eur|gbp|chf|inr|rs\.?) ?[+-]?[\d.,]*\d)$"
)


def infer_quantity_type(raw_cells: pd.Series) -> Column:
    """Return a date, clock, duration or unit column for the non-missing `raw_cells`, or else a category column."""
    name, text = str(raw_cells.name), dates.normalize_date_text(raw_cells)
    is_date = text.str.fullmatch(dates.DATE_PATTERN)
    if (
        is_date.mean() > 0.3
        and (is_date | text.str.fullmatch(dates.SERIAL_DATE_PATTERN)).mean() > 0.7
        and dates.has_valid_dates(text)
    ):
        return Column(name=name, kind="date")
    if text.nunique() > MAX_CATEGORICAL_VALUE_COUNT:
        if text.str.fullmatch(dates.CLOCK_TIME_PATTERN).mean() >= 0.99:
            return Column(name=name, kind="clock")
        symbols = text.str.lower().str.extract(_NUMBER_WITH_UNIT_PATTERN).bfill(axis=1)[0].astype("str")
        symbol_counts = symbols.str.replace(r"^(\w{3,})s$", r"\1", regex=True).value_counts()  # 1 year, 2 years
        is_duration = text.str.fullmatch(dates.DURATION_PATTERN + "|0").mean() >= 0.9
        has_dominant_unit = len(symbol_counts) and symbol_counts.iloc[0] >= 0.9 * len(text)
        # 5 m is a length, unless other cells are like 2h 5m.
        if has_dominant_unit and not (is_duration and symbol_counts.iloc[0] < len(text)):
            return Column(name=name, kind="number", unit=symbol_counts.index[0])
        if is_duration:
            return Column(name=name, kind="duration")
    return Column(name=name, kind="category")


def refine_quantity_type(column: Column, raw_cells: pd.Series) -> Column:
    """Return `column`, the result of `infer_quantity_type` for `raw_cells`, revised by the rules of `data.reader=3`.

    Those recognize months, masked codes, fractional seconds and mixed units.
    """
    name, text = column.name, dates.normalize_date_text(raw_cells)
    if column.kind == "date":
        return column
    if text.str.fullmatch(dates.MONTH_YEAR_PATTERN).mean() > 0.9:
        return Column(name=name, kind="date")
    if text.str.fullmatch(MONTH_TWO_DIGITS_PATTERN).all() and not text.str[-2:].astype(int).between(1, 31).all():
        month_directive = "%b" if (text.str.len() == len("MAR-94")).all() else "%B"
        return Column(name=name, kind="date", time_format=f"{month_directive}{text.iloc[0][-3]}%y")
    if text.str.fullmatch(_MASKED_CODE_PATTERN).mean() > 0.5:
        return Column(name=name, kind="category")
    if text.nunique() <= MAX_CATEGORICAL_VALUE_COUNT or column.kind == "clock":
        return column
    if text.str.fullmatch(rf"{time_formats.TWO_PART_TIME_PATTERN}|\d+:\d\d:\d\d(?:\.\d+)?").mean() >= 0.9:
        return Column(name=name, kind="duration")
    symbol_counts = units.extract_symbols(raw_cells).value_counts()
    unit_factors = (
        infer_unit_factors(symbol_counts, column.unit or symbol_counts.index[0]) if len(symbol_counts) else {}
    )
    if len(unit_factors) > 1:
        candidate = Column(name=name, kind="number", unit=next(iter(unit_factors)), unit_factors=unit_factors)
        has_unit = ~np.isnan(units.split_units(raw_cells, unit_factors)[1])
        if (has_unit & candidate.strip_units(raw_cells).str.fullmatch(r"[+-]?[\d.,]+(?:e[+-]?\d+)?")).mean() >= 0.9:
            return candidate
    return column


def infer_unit_factors(symbol_counts: pd.Series, unit: str) -> dict[str, float]:
    """Return the conversion factor to `unit` of each compatible symbol in `symbol_counts`, or {} if `unit` is unknown.

    The first key, with the factor 1, is the most frequent case-sensitive spelling of `unit`.
    """
    known_units = {symbol: known_unit for symbol in symbol_counts.index if (known_unit := units.get_unit(symbol))}
    spellings = {unit.lower(), f"{unit}s" if len(unit) > 2 else ""}  # `infer_quantity_type` strips the s of Mbps
    reference_symbol = next((symbol for symbol in known_units if symbol.lower() in spellings), None)
    if reference_symbol is None:
        return {}
    reference_unit = known_units[reference_symbol]
    return {reference_symbol: 1.0} | {
        symbol: known_unit.factor / reference_unit.factor
        for symbol, known_unit in known_units.items()
        if known_unit.dimension == reference_unit.dimension
    }
