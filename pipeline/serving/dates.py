"""Parsing of dates, clock times and durations, and inference of their format options.

The options are inferred in training. After that, a cell's value does not depend on the other cells.
"""

import re
from numbers import Real

import numpy as np
import pandas as pd

from .cells import NUMERIC_NA_TOKENS, WHITESPACE_PATTERN, build_cell_error, find_instances
from .time_zones import NORTH_AMERICAN_OFFSETS, format_zone_offsets

# All patterns match upper-case text.
_MONTH_ABBREVIATIONS = "JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC"
_MONTH = f"(?:{_MONTH_ABBREVIATIONS})[A-Z]*"
_NUMERIC_DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}|\d{4}[-/]\d\d?\b|\d{8}T\d{4}"
DATE_PATTERN = rf"(?:{_NUMERIC_DATE}|.*\d.*{_MONTH}\W+\d|\d\d?{_MONTH}\d\d|.*\b{_MONTH}\W+\d+\w*\W+\d).*"
MONTH_NAME_PATTERN = (
    "(?:JAN(?:UARY)?|FEB(?:RUARY)?|MAR(?:CH)?|APR(?:IL)?|MAY|JUNE?|JULY?|AUG(?:UST)?|SEP(?:T|TEMBER)?|OCT(?:OBER)?"
    "|NOV(?:EMBER)?|DEC(?:EMBER)?)"
)
_YEAR = r"(1[6-9]\d\d|2[01]\d\d)"
# Each pattern of a month and year, and the replacement that gives the first day of that month.
_MONTH_YEAR_REPLACEMENTS = {
    rf"^({MONTH_NAME_PATTERN})\W*{_YEAR}$": r"1 \1 \2",
    rf"^{_YEAR}\W*({MONTH_NAME_PATTERN})\.?$": r"1 \2 \1",
    rf"^(0?[1-9]|1[0-2])[-/]{_YEAR}$": r"\2-\1-1",
}
MONTH_YEAR_PATTERN = "|".join(pattern[1:-1] for pattern in _MONTH_YEAR_REPLACEMENTS)
SERIAL_DATE_PATTERN = r"[1-9]\d{4}(?:\.\d+)?"  # a spreadsheet's serial day number, for the years 1927 to 2173
UNIX_EPOCH_SERIAL_DATE = 25569
_DAY = r"\d\d?(?:ST|ND|RD|TH)?"
_DAY_AND_MONTH = rf"(?:[A-Z]+\W+)?(?:\d\d?[-/.]\d\d?[-/.]|{_DAY}\W*{_MONTH}\W*|{_MONTH}\W+{_DAY}\W+)"
_TWO_DIGIT_YEAR_PATTERN = rf"^({_DAY_AND_MONTH})(\d\d)((?:[^\d:].*)?)$"
_YEAR_LAST_PATTERN = r"^(?:[A-Z]+\W+)?(\d\d?)[-/.](\d\d?)[-/.](\d{4})(.*)$"
_TWO_DIGIT_FIELDS_PATTERN = r"^(\d\d)[-/.](\d\d?)[-/.](\d\d?)((?:\D.*)?)$"
_UTC_OFFSET_PATTERN = r"^(.*\d:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AP]M)?) ?(Z|UTC|GMT|(?:UTC|GMT)?[+-]\d\d?(?::?\d\d)?)$"
_ZONE_NAME_PATTERN = r"^(.*?)(\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AP]M)?) ?\(?([A-Z][A-Z/_]+)\)?((?: \d{4})?)$"
# Tried in order. "mixed" infers a format per cell, and is many times slower than the others.
_DATE_FORMATS = ("ISO8601", "%Y-%m-%d %I:%M:%S %p", "%Y-%m-%d %I:%M %p", "%d-%b-%Y %H:%M:%S", "%b %d, %Y", "mixed")
_ONE_DAY = np.timedelta64(1, "D")

CLOCK_TIME_PATTERN = r"(?:[01]?\d|2[0-4]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?(?: ?[AP]\.?M\.?)?|[0-2]\d\.[0-5]\d\.[0-5]\d"
_AMOUNT = r"(\d+(?:\.\d+)?) ?"
DURATION_PATTERN = (
    rf"(-)?P?(?:{_AMOUNT}D(?:AYS?)?,? ?)?T?(?:{_AMOUNT}H(?:RS?|OURS?)?,? ?)?(?:{_AMOUNT}M(?:INS?|INUTES?)?,? ?)?"
    rf"(?:{_AMOUNT}S(?:ECS?|ECONDS?)?)?(?:(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?)?(?: ?([AP])\.?M\.?)?"
)
_HOURS_PER_GROUP = [24, 1, 1 / 60, 1 / 3600, 1, 1 / 60, 1 / 3600]  # for the numeric groups of DURATION_PATTERN


def normalize_date_text(cells: pd.Series) -> pd.Series:
    """Return `cells` as the upper-case text that this module's patterns match, NaN where missing."""
    text = cells.astype("str").str.strip(' "\t').str.upper().str.replace(WHITESPACE_PATTERN, " ", regex=True)
    text = text.str.replace(r"^(\d{4}) ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일]", r"\1-\2-\3", regex=True)
    return text.mask(text.str.lower().isin(NUMERIC_NA_TOKENS))


def _factorize_text(cells: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Return each cell's index among the unique `cells`, and the normalized text of those."""
    codes, unique_cells = pd.factorize(cells, use_na_sentinel=False)
    return codes, normalize_date_text(pd.Series(unique_cells))


def _extract_groups(text: pd.Series, pattern: str) -> list[pd.Series]:
    """Return one series per group of `pattern`, for the cells of `text` that match it.

    This runs in Arrow, whereas `str.extract` loops in Python.
    """
    matching = text[text.str.fullmatch(pattern)]
    return [matching.str.replace(pattern, rf"\{1 + index}", regex=True) for index in range(re.compile(pattern).groups)]


def is_year_first(cells: pd.Series) -> bool:
    """Return whether `cells` such as 23-05-01 start with the year.

    They do if the first field exceeds 31, or if the last field has as many distinct values as only days have.
    """
    first, month, last, _ = _extract_groups(_factorize_text(cells)[1], _TWO_DIGIT_FIELDS_PATTERN)
    first, month, last = (field.astype(int) for field in (first, month, last))
    if first.empty or month.max() > 12 or not last.between(1, 31).all():
        return False
    is_monthly = first.isin([1, 15, 28, 29, 30, 31]).all()
    return bool(first.max() > 31 or (last.nunique() >= max(20, 2 * first.nunique()) and not is_monthly))


def move_year_last(cells: pd.Series) -> pd.Series:
    """Return `cells` as normalized text, with a year-first date such as 23-05-01 as the unambiguous 01-MAY-23."""
    text = normalize_date_text(cells).reset_index(drop=True)
    year, month, day, suffix = _extract_groups(text, _TWO_DIGIT_FIELDS_PATTERN)
    month_name = month.astype(int).map(dict(enumerate(_MONTH_ABBREVIATIONS.split("|"), 1))).astype("str").fillna("?")
    return text.mask(text.index.isin(year.index), day + "-" + month_name + "-" + year + suffix).set_axis(cells.index)


def has_valid_dates(cells: pd.Series) -> bool:
    """Return whether over 90% of the unique numeric year-last `cells` have a valid month, unlike version 3.19.14."""
    first, second, *_ = _extract_groups(_expand_years(_factorize_text(cells)[1], 2000), _YEAR_LAST_PATTERN)
    return first.empty or bool(np.minimum(first.astype(int), second.astype(int)).between(1, 12).mean() > 0.9)


def infer_max_year(cells: pd.Series, current_year: int) -> int:
    """Return the latest year that a two-digit year in `cells` denotes: `current_year`, unless they continue past it."""
    two_digit_years = np.unique(_extract_groups(_factorize_text(cells)[1], _TWO_DIGIT_YEAR_PATTERN)[1].astype(int))
    years_ahead = np.sort((two_digit_years - current_year) % 100)
    # Future dates, such as due dates, fall within the next ten years, and are followed by a gap of fifty.
    near, far = years_ahead[years_ahead <= 10], years_ahead[years_ahead > 10]
    has_future_dates = len(near) and near[0] <= 1 and far.min(initial=100) - near[-1] >= 50
    return current_year + int(near[-1]) if has_future_dates else current_year


def _expand_years(text: pd.Series, max_year: int) -> pd.Series:
    """Return `text` with each two-digit year replaced by the latest matching year up to `max_year`."""
    prefix, year, suffix = _extract_groups(text, _TWO_DIGIT_YEAR_PATTERN)
    full_year = max_year - (max_year - year.astype(int)) % 100
    return text.mask(text.index.isin(year.index), prefix + full_year.astype("str") + suffix)


def infer_day_first(cells: pd.Series, default: bool | None = None) -> bool | None:
    """Return whether the day precedes the month in `cells`, or `default` if fields above 12 do not determine it."""
    first, second, *_ = _extract_groups(_expand_years(_factorize_text(cells)[1], 2000), _YEAR_LAST_PATTERN)
    has_day_first, has_month_first = (first.astype(int) > 12).any(), (second.astype(int) > 12).any()
    return bool(has_day_first) if has_day_first != has_month_first else default


def infer_zone_offsets(cells: pd.Series) -> dict[str, float]:
    """Return the UTC offsets, in hours, of the ambiguous zone names that the other zone names in `cells` determine."""
    pattern = rf"[^A-Z](?:{'|'.join(NORTH_AMERICAN_OFFSETS)})\b"
    is_north_american = _factorize_text(cells)[1].str.contains(pattern).any()
    return {"CST": -6, "AST": -4} if is_north_american else {}


def _replace_zone_names(text: pd.Series, zone_offsets: dict[str, float] | None) -> pd.Series:
    """Return `text` with each known zone name replaced by its offset. A year after the name moves before the time."""
    date, time, name, year = _extract_groups(text, _ZONE_NAME_PATTERN)
    if (offset := name.map(format_zone_offsets(zone_offsets or {})).dropna()).empty:
        return text
    date = date.mask(year != "", date + year.str.strip() + " ")
    return text.mask(text.index.isin(offset.index), date + time + " " + offset)


def infer_utc_offset(cells: pd.Series, zone_offsets: dict[str, float] | None = None) -> float | None:
    """Return the most frequent UTC offset among the unique `cells`, in hours, or None if none has a time zone."""
    offsets = _split_utc_offsets(_replace_zone_names(_factorize_text(cells)[1], zone_offsets))[1].dropna()
    return float(offsets.mode()[0]) if len(offsets) else None


def _split_utc_offsets(text: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return `text` without UTC offsets, and those offsets in hours, NaN for a cell that has none."""
    local_times, zones = _extract_groups(text, _UTC_OFFSET_PATTERN)

    def parse_offset(zone: str) -> float:
        match = re.search(r"([+-])(\d\d?):?(\d\d)?$", zone)
        return int(match[1] + "1") * (int(match[2]) + int(match[3] or 0) / 60) if match else 0.0

    offsets = zones.map({zone: parse_offset(zone) for zone in zones.unique()}).astype(float)
    return text.mask(text.index.isin(local_times.index), local_times), offsets.reindex(text.index)


def parse_dates(
    cells: pd.Series,
    day_first: bool | None,
    max_year: int,
    utc_offset_hours: float | None,
    zone_offsets: dict[str, float] | None = None,
) -> np.ndarray:
    """Return `cells` as days since 1970, NaN where missing. Raises `InputError` for an invalid or ambiguous date.

    `day_first` resolves dates such as 01/02/2024, which are errors if it is None. A two-digit year is at most
    `max_year`. A time without a zone is `utc_offset_hours` ahead of UTC; if that is None, all zones are ignored and
    local times are used. `zone_offsets` adds to the zone names in time_zones.py.
    """
    codes, text = _factorize_text(cells)
    for pattern, replacement in _MONTH_YEAR_REPLACEMENTS.items():
        text = text.str.replace(pattern, replacement, regex=True)
    text, offsets = _split_utc_offsets(_expand_years(_replace_zone_names(text, zone_offsets), max_year))

    first, second, year, suffix = _extract_groups(text, _YEAR_LAST_PATTERN)
    first_number, second_number = first.astype(int), second.astype(int)
    is_ambiguous = (first_number <= 12) & (second_number <= 12) & (first_number != second_number)
    contradicts_order = second_number > 12 if day_first else first_number > 12
    if is_ambiguous.any() and (day_first is None or contradicts_order.any()):
        mask = is_ambiguous.reindex(text.index, fill_value=False).to_numpy()[codes]
        raise build_cell_error(cells, mask, "may have the day or the month first. Set data.day_first=true or false.")
    is_day_first = (first_number > 12) | (is_ambiguous & bool(day_first))
    iso_text = year + "-" + first.mask(is_day_first, second) + "-" + second.mask(is_day_first, first) + suffix
    days, is_epoch = _parse_unambiguous_dates(text.mask(text.index.isin(year.index), iso_text))

    if (is_invalid := (days.isna() & text.notna()).to_numpy()[codes]).any():
        problem = _describe_invalid_date(text[codes[is_invalid.argmax()]], str(cells.name))
        raise build_cell_error(cells, is_invalid, problem)
    if utc_offset_hours is not None:
        days -= offsets.mask(is_epoch, 0).fillna(utc_offset_hours) / 24
    return days.to_numpy(np.float64)[codes]


def _describe_invalid_date(text: str, column_name: str) -> str:
    """Return the problem with the unparseable date `text` and its remedy, for `build_cell_error`."""
    match = re.fullmatch(_ZONE_NAME_PATTERN, text)
    if match and match[3] not in ("AM", "PM", "UTC", "GMT"):
        return (
            f"has the time zone {match[3]}, which is unknown or ambiguous. Write its offset, such as +05:30, or train "
            f"with a data.formats.{column_name} that has the zone as literal text, which reads the local time."
        )
    return (
        f"is not a date. Correct the cell, or train with its strptime format as data.formats.{column_name}, or with "
        f"data.types.{column_name}=category."
    )


def _parse_unambiguous_dates(text: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return `text` as days since 1970 (NaN if invalid), and a mask of the epoch milliseconds, which are in UTC.

    `text` must have no time zones, and no ambiguous order of day and month.
    """
    text = text.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)
    is_serial = text.str.fullmatch(SERIAL_DATE_PATTERN)
    # pandas writes dates to JSON as epoch milliseconds. 202401311230, however, is a date and a time.
    is_epoch = text.str.fullmatch(r"-?\d{11,15}|-?\d{4,5}00000|-?86400000|0")
    is_epoch &= ~text.str.fullmatch(r"(?:19|20)\d\d[01]\d[0-3]\d(?:\d\d){2,3}") | text.str.fullmatch(r"\d{7}00000")
    # Require a year: pandas would complete a date without one, or the word NOW, from the current date.
    pending = text.where(text.str.contains(r"\d{4}") & ~is_serial & ~is_epoch)
    days = pd.Series(np.nan, text.index)
    for date_format in _DATE_FORMATS:
        if len(pending := pending[pending.notna() & days[pending.index].isna()]):
            timestamps = pd.to_datetime(pending, format=date_format, errors="coerce", utc=True).dt.as_unit("us")
            days[pending.index] = (timestamps.dt.tz_localize(None).to_numpy() - np.datetime64(0, "us")) / _ONE_DAY
            pending = pending[pending.str.fullmatch(DATE_PATTERN)]
    days = days.fillna(text[is_serial].astype(float) - UNIX_EPOCH_SERIAL_DATE)
    return days.fillna(text[is_epoch].astype(float) / 86_400_000), is_epoch


def parse_hours(cells: pd.Series, *, lenient: bool = False) -> np.ndarray:
    """Return `cells` in hours, NaN where missing. Each is a duration such as 2h 50m, or a clock time (since midnight).

    Raises `InputError` for any other cell unless `lenient`, which makes it NaN.
    """
    codes, text = _factorize_text(cells)
    text = text.str.replace(r"^(\d\d)\.(\d\d)\.(\d\d)$", r"\1:\2:\3", regex=True)
    groups = text.str.replace(r"^0(?:\.0)?$", "0S", regex=True).str.extract(f"^{DURATION_PATTERN}$")
    amounts, meridiem = groups.iloc[:, 1:-1].astype(float), groups.iloc[:, -1]
    hours = (amounts * _HOURS_PER_GROUP).sum(axis=1, min_count=1)
    hours = hours.where(meridiem.isna(), hours % 12 + np.where(meridiem == "P", 12, 0))
    if (is_invalid := (hours.isna() & text.notna()).to_numpy()[codes]).any() and not lenient:
        remedy = f"Correct the cell, or train with data.formats.{cells.name} or data.types.{cells.name}=category."
        if isinstance(cells.iloc[is_invalid.argmax()], Real):
            remedy += ' For JSON from pandas, pass date_format="iso" to to_json.'
        raise build_cell_error(cells, is_invalid, f"is not a time such as 11:44 or 2h 50m, in a time column. {remedy}")
    return hours.where(groups[0].isna(), -hours).to_numpy(np.float64)[codes]


def parse_timedeltas(cells: pd.Series, *, lenient: bool = False) -> np.ndarray:
    """Return `cells` in hours, for a column that held timedeltas in training. `lenient` is as for `parse_hours`.

    A number is in milliseconds, as `to_json` writes it.
    """
    if cells.dtype.kind == "m":
        return (cells / pd.Timedelta(hours=1)).to_numpy(np.float64, na_value=np.nan)
    is_number = find_instances(cells, Real)
    # In pandas's "-1 days +23:00:00" and "P-1DT23H0M0S", the sign applies to the days only.
    text = normalize_date_text(cells.mask(is_number))
    has_negative_days = text.str.match(r"-\d+ DAYS?,? \+?\d+:|P-\d+D").to_numpy()
    hours = parse_hours(cells.mask(is_number | has_negative_days), lenient=lenient)
    if has_negative_days.any():
        days_text = text[has_negative_days].str.extract(r"(-\d+)", expand=False)
        remainder = text[has_negative_days].str.replace(r"^P?-\d+ ?D(?:AYS?,? \+?)?", "", regex=True)
        hours[has_negative_days] = 24 * days_text.astype(float) + parse_hours(remainder, lenient=lenient)
    hours[is_number] = cells[is_number].to_numpy(np.float64) / 3_600_000
    return hours
