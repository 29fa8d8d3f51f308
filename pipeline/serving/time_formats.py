"""Parsing of dates, clock times and durations with an explicit strptime format.

A cell that does not match the format is still accepted if it is unambiguous, as a typed value and its JSON are.
"""

import datetime
import re

import numpy as np
import pandas as pd

from . import dates
from .cells import NUMERIC_NA_TOKENS, build_cell_error, to_text
from .format_directives import DIRECTIVE_PATTERN
from .time_zones import format_zone_offsets

MINUTES_SECONDS_FORMAT = "%M:%S"
TWO_PART_TIME_PATTERN = r"-?(\d+):([0-5]\d)(\.\d+)?"  # either hours and minutes, or minutes and seconds
_NUMERIC_FORMAT_PATTERN = r"(?:%[YymdjHMS])+(?:\.(?:%[YymdjHMS])+)?"
_ISO_DATE_PATTERN, _EPOCH_MILLISECONDS_PATTERN = r"\d{4}-\d\d-\d\d", r"-?\d{7,11}000(?:\.0)?"
_HOURS_PER_FIELD = {"H": 1, "I": 1, "M": 1 / 60, "S": 1 / 3600}
_SAMPLE_TIME = datetime.datetime(2024, 1, 31)


def parse_formatted_dates(
    cells: pd.Series, time_format: str, max_year: int, utc_offset_hours: float | None, zone_offsets: dict[str, float]
) -> np.ndarray:
    """Return `cells` in `time_format` as days since 1970, NaN where missing. Raises `InputError` for a mismatch.

    The last three parameters are those of `dates.parse_dates`.
    """
    if pd.api.types.is_datetime64_any_dtype(cells):
        return dates.parse_dates(cells, None, max_year, utc_offset_hours)
    codes, text = _factorize_text(cells)
    padded = _restore_zeros(text, time_format)
    if "%Z" in time_format:
        for name, offset in format_zone_offsets(zone_offsets | {"UTC": 0, "GMT": 0}).items():
            padded = padded.str.replace(rf"\b{name}\b", offset, regex=True)
    has_digits = padded.str.contains(r"\d")  # pandas accepts "now" and "today" under any format
    parsed = pd.to_datetime(padded.where(has_digits), format=time_format.replace("%Z", "%z"), errors="coerce", utc=True)
    parsed = parsed.dt.tz_localize(None).dt.as_unit("us")
    if "%y" in time_format:
        century = pd.DateOffset(years=100)
        parsed = parsed.mask(parsed.dt.year > max_year, parsed - century)
        parsed = parsed.mask(parsed.dt.year <= max_year - 100, parsed + century)
    days = ((parsed - pd.Timestamp(0).as_unit("us")) / pd.Timedelta(days=1)).to_numpy(np.float64)[codes]

    is_unmatched = (parsed.isna() & text.notna()).to_numpy()[codes]
    iso_pattern = _ISO_DATE_PATTERN + ("T.+" if time_format.startswith("%Y-%d") else "(?:[T ].+)?")
    is_unambiguous = text.str.fullmatch(f"{iso_pattern}|{_EPOCH_MILLISECONDS_PATTERN}").to_numpy()[codes]
    _reject_mismatches(cells, is_unmatched & ~is_unambiguous, time_format)
    if is_unmatched.any():
        days[is_unmatched] = dates.parse_dates(cells[is_unmatched], None, max_year, utc_offset_hours, zone_offsets)
    return days


def parse_formatted_hours(cells: pd.Series, time_format: str, *, lenient: bool = False) -> np.ndarray:
    """Return `cells` in `time_format` as hours, NaN where missing. A first %H, %M or %S is unbounded, as in 75:30.

    Raises `InputError` for a mismatch unless `lenient`, which makes it NaN.
    """
    codes, text = _factorize_text(cells)
    fields = _restore_zeros(text, time_format).str.extract(_build_time_pattern(time_format), re.IGNORECASE)
    amounts = fields.filter(list(_HOURS_PER_FIELD)).astype(float)
    if "I" in fields:
        amounts["I"] = amounts["I"] % 12 + 12 * (fields["p"].str.upper() == "PM")
    if "f" in fields:
        amounts["S"] += ("0." + fields["f"]).astype(float)
    total = sum(amounts[letter] * _HOURS_PER_FIELD[letter] for letter in amounts)
    hours = np.where(fields["sign"].isna(), total, -total)[codes]

    is_unmatched = np.isnan(hours) & text.notna().to_numpy()[codes]
    is_unambiguous = is_unmatched & ~text.str.fullmatch(TWO_PART_TIME_PATTERN).to_numpy()[codes]
    if is_unambiguous.any():
        hours[is_unambiguous] = dates.parse_hours(cells[is_unambiguous], lenient=True)
    if not lenient:
        _reject_mismatches(cells, is_unmatched & np.isnan(hours), time_format)
    return hours


def _factorize_text(cells: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Return each cell's index among the unique `cells`, and those as text with its case preserved, NaN if missing."""
    codes, unique_cells = pd.factorize(cells, use_na_sentinel=False)
    text = to_text(pd.Series(unique_cells))
    return codes, text.mask(text.str.lower().isin(NUMERIC_NA_TOKENS))


def _restore_zeros(text: pd.Series, time_format: str) -> pd.Series:
    """Return `text` zero-padded to a numeric `time_format`. pandas and spreadsheets convert 03.2020 to 3.202."""
    if not re.fullmatch(_NUMERIC_FORMAT_PATTERN, time_format):
        return text
    integer_sample, dot, fraction_sample = _SAMPLE_TIME.strftime(time_format).partition(".")

    def pad_number(match: re.Match[str]) -> str:
        fraction = (match[2] or "").rstrip("0").ljust(len(fraction_sample), "0")
        return match[1].zfill(len(integer_sample)) + (f".{fraction}" if dot or fraction else "")

    return text.str.replace(r"^(\d+)(?:\.(\d*))?$", pad_number, regex=True)


def _build_time_pattern(time_format: str) -> str:
    """Return a regular expression for `time_format`, with a group named after each directive and the group `sign`."""
    prefix, *parts = DIRECTIVE_PATTERN.split(time_format)
    pattern = f"^(?P<sign>-)?{re.escape(prefix)}"
    for index in range(0, len(parts), 2):
        letter, suffix = parts[index : index + 2]
        is_delimited = index == 0 or bool(parts[index - 1])
        digits = r"\d+" if index == 0 or letter == "H" else r"[0-5]?\d" if is_delimited else r"[0-5]\d"
        if index == len(parts) - 2:
            digits += r"(?:\.\d+)?"
        field = {"I": "1[0-2]|0?[1-9]", "p": "[AP]M", "f": r"\d+"}.get(letter, digits)
        pattern += ("%" if letter == "%" else f"(?P<{letter}>{field})") + re.escape(suffix)
    return pattern + "$"


def _reject_mismatches(cells: pd.Series, is_mismatch: np.ndarray, time_format: str) -> None:
    """Raise `InputError` for the first of `cells` in the mask `is_mismatch`, if there is one."""
    if is_mismatch.any():
        remedy = f"Correct the cell, or train with another data.formats.{cells.name}."
        raise build_cell_error(cells, is_mismatch, f"does not match the format {time_format}. {remedy}")
