"""Infer each table column's type (number, category, date, clock or duration) and the file's decimal mark.

A parameter named `head` holds the first rows of a table or column, unparsed.
"""

import re
import time

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_datetime64_any_dtype, is_numeric_dtype

from pipeline.config.schema import READER_VERSION
from pipeline.data import identifiers, quantities
from pipeline.data.quantities import MAX_CATEGORICAL_VALUE_COUNT
from pipeline.serving import cells, dates
from pipeline.serving.columns import Column, ColumnType
from pipeline.serving.format_directives import DIRECTIVE_PATTERN, is_date_format
from pipeline.serving.outliers import compute_inlier_range

_DATE_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])(date|day|datum|fecha|timestamp)($|[\W_])|_(at|on)$)|[a-z]Date$")
_EVENT_NAME_PATTERN = re.compile(r"(?i)created|updated|modified|joined|opened|hired|born|dob|birthday|deadline")
_MIN_SERIAL_DATE, _MAX_SERIAL_DATE = 29221, 54789  # a spreadsheet's day numbers for the years 1980 to 2049


def infer_column_types(
    head: pd.DataFrame,
    separator: str | None,
    decimal_mark: str,
    default_mark: str | None = None,
    reader_version: int = READER_VERSION,
) -> tuple[dict[str, Column], str]:
    """Return an unfitted `Column` for each column of `head`, and the decimal mark: "point" or "comma".

    `separator` is the field separator, or None if the format has none. A `decimal_mark` of "auto" is inferred, and is
    `default_mark` if no cell decides it. Without a `default_mark`, a cell such as 1,234 may raise InputError.
    """
    columns: dict[str, Column] = {}
    for name, dtype in head.dtypes.items():
        if is_datetime64_any_dtype(dtype):
            columns[name] = Column(name=name, kind="date", temporal_type="timestamp" if reader_version > 2 else None)
        elif dtype.kind == "m" and reader_version > 2:
            columns[name] = Column(name=name, kind="duration", temporal_type="timedelta")
        elif is_numeric_dtype(dtype):
            columns[name] = Column(name=name, kind="category" if is_bool_dtype(dtype) else "number")
    text_head = head[[name for name in head.columns if name not in columns]]
    # All text columns are concatenated into one series, so that a wide table costs no more than a long one.
    raw_cells = pd.Series(text_head.to_numpy(object).T.ravel(), dtype="str")
    text = cells.strip_number_formatting(raw_cells).str.removesuffix("%")

    number_pattern = f"{cells.NUMBER_PATTERNS['point']}|{cells.NUMBER_PATTERNS['comma']}"
    is_present = _reshape_mask(text.notna(), text_head)
    is_numeric = _reshape_mask(text.str.fullmatch(number_pattern), text_head)
    has_suffix = _reshape_mask(text.str.fullmatch(r"[+-]?[\d.,]*\d ?(k|m|bn?)"), text_head)
    has_digit = _reshape_mask(text.str.contains(r"\d"), text_head)
    for index, (name, column_head) in enumerate(text_head.items()):
        suffix_count = has_suffix[index].sum()
        if suffix_count and _has_magnitude_suffixes(column_head, suffix_count, is_present[index], is_numeric[index]):
            columns[name] = Column(name=name, kind="number", has_magnitude_suffix=True)
        elif _is_mostly_numeric(column_head, is_present[index], is_numeric[index]):
            columns[name] = Column(name=name, kind="number")
        elif has_digit[index].sum() > 0.7 * is_present[index].sum():
            present_cells = column_head[is_present[index]]
            column = quantities.infer_quantity_type(present_cells)
            if reader_version > 2:
                column = quantities.refine_quantity_type(column, present_cells)
            if column.unit:  # its numbers are evidence of the decimal mark too
                text.iloc[index * len(head) : (index + 1) * len(head)] = column.strip_units(column_head).to_numpy()
            columns[name] = column
        else:
            columns[name] = Column(name=name, kind="category")
    if decimal_mark != "auto":
        return columns, decimal_mark
    is_number_column = np.array([columns[name].kind == "number" for name in text_head.columns], bool)[:, None]
    return columns, _infer_decimal_mark(text_head, text, is_number_column, separator, default_mark)


def _reshape_mask(mask: pd.Series, head: pd.DataFrame) -> np.ndarray:
    """Return `mask`, which covers the concatenated columns of `head`, with the shape (columns, rows)."""
    return mask.to_numpy(bool).reshape(head.shape[::-1])


def _infer_decimal_mark(
    head: pd.DataFrame, text: pd.Series, is_number_column: np.ndarray, separator: str | None, default_mark: str | None
) -> str:
    """Return the mark that more cells require, or else `default_mark`. Raises InputError for an ambiguous cell.

    `text` holds the concatenated columns of `head`, without formatting. `is_number_column` has the shape (columns, 1).
    """
    matches_point, matches_comma = (
        _reshape_mask(text.str.fullmatch(cells.NUMBER_PATTERNS[mark]), head) & is_number_column
        for mark in ("point", "comma")
    )
    point_count, comma_count = (matches_point & ~matches_comma).sum(), (matches_comma & ~matches_point).sum()
    if point_count > comma_count and not default_mark:
        # Although other columns have a decimal point, one may have been pasted in from another locale.
        _reject_ambiguous_cells(head, _find_dot_thousands(text, head, None) & is_number_column)
    if point_count or comma_count or default_mark:
        return "comma" if comma_count > point_count else "point" if point_count else str(default_mark)
    # 1,234 is ambiguous unless the separator is a comma, and 1.234 only if it is a semicolon.
    ambiguous_pattern = {",": "^$", ";": "[,.]"}.get(separator or "", ",")
    is_ambiguous = matches_point & matches_comma & _reshape_mask(text.str.contains(ambiguous_pattern), head)
    if separator != ";" and len(head):
        is_ambiguous |= _find_dot_thousands(text, head, separator) & is_number_column
    _reject_ambiguous_cells(head, is_ambiguous)
    return "point"


def _reject_ambiguous_cells(head: pd.DataFrame, is_ambiguous: np.ndarray) -> None:
    """Raise InputError for the first cell of `head` that is set in `is_ambiguous`, of the shape (columns, rows)."""
    if is_ambiguous.any():
        index = int(is_ambiguous.any(1).argmax())
        problem = "may have decimals or thousands. Set data.decimal=comma or point."
        raise cells.build_cell_error(head.iloc[:, index], is_ambiguous[index], problem)


def _find_dot_thousands(text: pd.Series, head: pd.DataFrame, separator: str | None) -> np.ndarray:
    """Return a (columns, rows) mask of the cells like 4.625 in columns that otherwise hold only integers below 1000.

    `text` holds the concatenated columns of `head`.
    """
    has_dot = _reshape_mask(text.str.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d{3}"), head)
    is_small_integer = _reshape_mask(text.str.fullmatch(r"[+-]?\d{1,3}"), head)
    has_trailing_zero = _reshape_mask(text.str.endswith("0"), head)
    has_no_digit = _reshape_mask(~text.str.contains(r"\d"), head)
    is_candidate_column = (has_dot | is_small_integer | has_no_digit).all(1)
    if separator in (",", None):  # these imply a decimal point, but no number format writes both 250 and 4.500
        is_candidate_column &= is_small_integer.any(1) & (has_dot & has_trailing_zero).any(1)
    return has_dot & is_candidate_column[:, None]


def _has_magnitude_suffixes(head: pd.Series, suffix_count: int, is_present: np.ndarray, is_numeric: np.ndarray) -> bool:
    """Return whether `head` mixes numbers like 1.8k with other magnitudes. A suffix that all cells have is a unit.

    `suffix_count` is the number of cells that end in k, m, b or bn. The masks select non-missing and numeric cells.
    """
    thousands_count = head.str.strip().str.lower().str.endswith("k").sum()
    number_count = suffix_count + is_numeric.sum()
    return bool(0 < thousands_count < number_count == is_present.sum() and head.nunique() > MAX_CATEGORICAL_VALUE_COUNT)


def _is_mostly_numeric(head: pd.Series, is_present: np.ndarray, is_numeric: np.ndarray) -> bool:
    """Return whether `head` is a numeric column, given the masks of its non-missing and its numeric cells.

    A few words among numbers are errors to report. Many make the column categorical, as with 2, 4 and "more".
    """
    present_count, numeric_count = is_present.sum(), is_numeric.sum()
    if numeric_count <= present_count / 2:
        return False
    if present_count - numeric_count <= max(1, present_count / 10):
        return True
    return head[is_numeric].nunique() > 20 and head[is_present & ~is_numeric].nunique() <= 3


def apply_time_format(column: Column, time_format: str) -> Column:
    """Return `column` as the date, clock or duration column that `time_format`, from `data.formats`, describes."""
    directives = DIRECTIVE_PATTERN.findall(time_format)
    is_clock = "p" in directives or ("H" in directives and column.kind != "duration")
    kind: ColumnType = "date" if is_date_format(time_format) else "clock" if is_clock else "duration"
    return Column(name=column.name, kind=kind, time_format=time_format, temporal_type=column.temporal_type)


def is_digit_code(values: pd.Series) -> bool:
    """Return whether `values`, from a typed source, are repeated digit strings other than dates, and so categorical."""
    if values.dtype != "str":
        return False
    sample = values.iloc[:2000].dropna()
    # Digit strings that are nearly all distinct are an id, which the reader excludes anyway.
    if sample.empty or not sample.str.fullmatch(r"[0-9]+").all() or sample.nunique() >= 0.9 * len(sample):
        return False
    return not is_numeric_date_column(str(values.name), sample.astype(float))


def apply_type_override(column: Column, kind: ColumnType) -> Column:
    """Return `column` with the `kind` from `data.types`, and lenient parsing.

    A clock or duration column keeps its inferred type, unless `kind` is "category".
    """
    if kind != "category" and column.kind in ("clock", "duration"):
        kind = column.kind
    if kind != column.kind:
        column = column.replace_fields(time_format=None, unit_factors={})
    return column.replace_fields(kind=kind, lenient=True)


def finalize_column_type(column: Column, raw_cells: pd.Series, day_first: bool | None) -> Column:
    """Return `column` with what requires all `raw_cells`: a category's missing tokens, or a date's order and zone.

    `day_first` is `data.day_first`, or None to infer it.
    """
    if column.kind == "category":
        spellings = set(cells.normalize_text(raw_cells.drop_duplicates()))
        missing_tokens = spellings & {*cells.MISSING_TOKENS, *cells.PANDAS_NA_TOKENS}
        category_tokens = missing_tokens if column.lenient else missing_tokens & {"none"}
        # If a category such as None is the only token that pandas reads as missing, a missing cell is that category.
        is_unambiguous = len(missing_tokens) == 1 and category_tokens - {""}
        return column.replace_fields(
            extra_missing_tokens=[*cells.MISSING_TOKENS[1:], *cells.PANDAS_NA_TOKENS],
            missing_category=next(iter(category_tokens)) if is_unambiguous else None,
        )
    if column.kind == "date":
        current_year = time.gmtime().tm_year
        column = column.replace_fields(zone_offsets=dates.infer_zone_offsets(raw_cells))
        if column.time_format:
            return _finalize_formatted_dates(column, raw_cells, current_year)
        column = column.replace_fields(year_first=dates.is_year_first(raw_cells))
        ordered_cells = column.normalize_date_order(raw_cells)
        return column.replace_fields(
            day_first=dates.infer_day_first(ordered_cells, day_first),
            max_two_digit_year=dates.infer_max_year(ordered_cells, current_year),
            utc_offset_hours=dates.infer_utc_offset(ordered_cells, column.zone_offsets),
        )
    return column


def _finalize_formatted_dates(column: Column, raw_cells: pd.Series, current_year: int) -> Column:
    """Return the date `column`, which has a `time_format`, with its UTC offset and its two-digit year window."""
    directives = DIRECTIVE_PATTERN.findall(column.time_format or "")
    has_zone = "z" in directives or "Z" in directives
    column = column.replace_fields(
        utc_offset_hours=(dates.infer_utc_offset(raw_cells, column.zone_offsets) or 0.0) if has_zone else None
    )
    if "y" not in directives:
        return column
    days = np.asarray(column.parse_cells(raw_cells.drop_duplicates(), "point")).round()
    date_text = pd.Series(pd.to_datetime(days, unit="D")).dt.strftime("%d/%m/%y")
    return column.replace_fields(max_two_digit_year=dates.infer_max_year(date_text, current_year))


def center_year_window(column: Column, days: np.ndarray) -> Column:
    """Return `column` with its 100-year window for two-digit years moved forward to center on `days` (since 1970).

    Otherwise a model would parse next year's dates a century early.
    """
    if np.isnan(days).all():
        return column
    first_year, last_year = (1970 + int(day // 365.2425) for day in compute_inlier_range(days[~np.isnan(days)]))
    if last_year - first_year >= 97:
        return column
    return column.replace_fields(max_two_digit_year=max(column.max_two_digit_year, (first_year + last_year) // 2 + 49))


def has_dot_thousands(head: pd.Series, values: np.ndarray) -> bool:
    """Return whether a column of a decimal-comma file, parsed as `values`, holds integers written like 1.234."""
    if (values % 1 > 0).any():
        return False
    text = cells.strip_number_formatting(head)
    # In a sorted file, the first rows may all be below 1000.
    is_head_inconclusive = not text.str.contains(r"\d{4}").any() and (np.abs(values) >= 1000).any()
    return bool(is_head_inconclusive or text.str.fullmatch(r"-?\d+\.\d{3}").any())


def is_in_serial_date_range(values: pd.Series) -> bool:
    """Return whether `values` are varied integers within a spreadsheet's serial dates for the years 1980 to 2049."""
    if values.iloc[:100].min() < _MIN_SERIAL_DATE:  # avoids a full pass over most columns
        return False
    if not _MIN_SERIAL_DATE <= values.min() <= values.max() <= _MAX_SERIAL_DATE:
        return False
    are_integers = (values.dropna() % 1 == 0).all()
    return bool(are_integers and (values % 10 > 0).any() and values.nunique() > MAX_CATEGORICAL_VALUE_COUNT)


def is_numeric_date_column(name: str, values: pd.Series) -> bool:
    """Return whether the numeric `values` are dates: a spreadsheet's serial dates, or integers such as 20240131.

    Besides their range, either `name` must suggest a date, or the values must increment as row numbers do.
    """
    if values.iloc[:100].min() < 10_000:  # avoids a full pass over most columns
        return False
    low, high = values.min(), values.max()
    is_serial_date = _MIN_SERIAL_DATE <= low <= high <= _MAX_SERIAL_DATE or (
        10_000 <= low <= high < 100_000 and "date" in name.lower()
    )
    if not is_serial_date:
        if not 19000101 <= low <= high <= 21001231 or (values.dropna() % 1 != 0).any():
            return False
        if pd.to_datetime(values.dropna().unique().astype(int).astype(str), format="%Y%m%d", errors="coerce").hasnans:
            return False
    if identifiers.ID_NAME_PATTERN.search(name):
        return False
    return bool(_DATE_NAME_PATTERN.search(name) or _EVENT_NAME_PATTERN.fullmatch(name)) or (
        (values.dropna() % 1 == 0).all() and identifiers.is_row_counter(values)
    )
