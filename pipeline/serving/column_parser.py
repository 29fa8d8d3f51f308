"""Parsing of one table column, with the options that type inference chose in training."""

from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from . import cells, dates, object_cells, time_formats, units
from .category_spellings import SpellingGroups, restore_spellings
from .stored_keys import STORED_MODEL_CONFIG

ColumnType = Literal["number", "category", "date", "clock", "duration"]
_PLAUSIBLE_FACTOR = 10  # a value up to this many times the training maximum is plausible


class ColumnParser(BaseModel, frozen=True):
    """The parsing options of a `Column`. Each default reproduces the behaviour of stored models that lack the field."""

    model_config = STORED_MODEL_CONFIG

    name: str
    kind: ColumnType
    aliases: list[str] = []  # the name as pandas reads it from the training file, if that differs
    lenient: bool = False  # text in a numeric column is missing; in a categorical column, NA is a category
    units_row_text: str | None = None  # this column's cell in the row of units under the header
    unit: str = ""  # the prefix or suffix of each number
    unit_factors: dict[str, float] = {}  # the conversion factor from each case-sensitive unit symbol to `unit`
    currency: str = ""  # the currency symbol in the cells
    has_magnitude_suffix: bool = False  # as in 1.8k
    dot_thousands: bool = False  # holds integers with a dot as the thousands separator, as in 1.234
    day_first: bool | None = None  # None if undetermined, which makes an ambiguous date an error
    year_first: bool = False  # 23-05-01 is in 2023
    max_two_digit_year: int = 2076  # the latest year that two digits can denote
    utc_offset_hours: float | None = 0  # of a time without a zone; see `dates.parse_dates`
    zone_offsets: dict[str, float] = {}  # UTC offsets of the ambiguous zone names that the training file determined
    time_format: str | None = None  # for strptime: from data.formats, or inferred
    temporal_type: Literal["timestamp", "timedelta"] | None = None  # the column's dtype in training
    has_containers: bool = False  # the categories are lists or dicts, compared as JSON
    spelling_groups: SpellingGroups = {}  # categories that stay distinct although they have one canonical form
    extra_missing_tokens: list[str] = []  # categories that pandas makes indistinguishable from a missing cell
    missing_category: str | None = None  # the category that a missing cell is parsed as

    @property
    def is_plain_number(self) -> bool:
        """Return whether the cells are unformatted numbers, which a file reader can parse itself, and faster."""
        return self.kind == "number" and not (
            self.unit or self.lenient or self.dot_thousands or self.has_magnitude_suffix or self.currency
        )

    def replace_fields(self, **fields: Any) -> Self:
        """Return a copy with `fields` replaced, without validating them."""
        return self.model_copy(update=fields)

    def parse_cells(self, raw: pd.Series, decimal: str) -> np.ndarray | pd.Categorical:
        """Return the cells `raw` as categories or as float64: numbers, days since 1970 (dates) or hours (times).

        `decimal` is "point" or "comma". A missing cell is NaN. Raises `InputError` for an invalid cell.
        """
        if self.units_row_text and not pd.api.types.is_numeric_dtype(raw):
            raw = raw.mask(raw.astype("str").str.strip() == self.units_row_text)
        match self.kind:
            case "category":
                return self._parse_categories(raw)
            case "date":
                return self._parse_dates(raw)
            case "clock" | "duration":
                return self._parse_hours(raw)
        return self._parse_numbers(raw, decimal)

    def strip_units(self, raw: pd.Series) -> pd.Series:
        """Return the text of the numbers in `raw`, without this column's units and other number formatting."""
        if self.unit_factors:
            return cells.strip_number_formatting(units.split_units(raw, self.unit_factors)[0])
        return cells.strip_number_formatting(raw, self.unit)

    def get_category_key(self, name: str) -> str:
        """Return the key that all spellings of the category `name` have in common."""
        key = cells.canonicalize_category(name)
        return name if key in self.spelling_groups else key

    def normalize_date_order(self, raw: pd.Series) -> pd.Series:
        """Return the dates `raw` with a leading two-digit year moved to the end, if the column is `year_first`."""
        return dates.move_year_last(raw) if self.year_first else raw

    def validate_currency(self, raw: pd.Series) -> None:
        """Raise `InputError` if the column has a currency, and a cell of `raw` has another one or a percent sign."""
        if self.currency and not self.lenient and not pd.api.types.is_numeric_dtype(raw):
            text = raw.astype("str").str.replace(self.currency, "")
            has_other_symbol = text.str.contains(f"{cells.CURRENCY_PATTERN}|%").to_numpy()
            if has_other_symbol.any():
                problem = f"is not in {self.currency}, the column's currency. Convert it, or empty it."
                raise cells.build_cell_error(raw, has_other_symbol, problem)

    def _parse_categories(self, raw: pd.Series) -> pd.Categorical:
        if self.temporal_type == "timestamp":
            raw = pd.Series(np.round(self._parse_dates(raw) * 86_400_000).astype("datetime64[ms]"))
            raw = raw.dt.strftime("%Y-%m-%d %H:%M:%S.%f").str.replace(r"( 00:00:00)?\.0+$", "", regex=True)
        elif self.temporal_type == "timedelta":
            raw = pd.Series(np.round(self._parse_hours(raw) * 3_600_000).astype("timedelta64[ms]")).astype(object)
        elif self.has_containers:
            raw = object_cells.serialize_containers(raw, parse_text=True)
        elif raw.dtype == object:
            raw = pd.Series([object_cells.restore_interval(cell) for cell in raw], raw.index, object, raw.name)
        missing_tokens = [*([""] if self.lenient else cells.MISSING_TOKENS), *self.extra_missing_tokens]
        categories = cells.parse_categories(raw, missing_tokens, self.missing_category)
        return restore_spellings(raw, categories, self.spelling_groups) if self.spelling_groups else categories

    def _parse_dates(self, raw: pd.Series) -> np.ndarray:
        options = self.max_two_digit_year, self.utc_offset_hours, self.zone_offsets
        if self.time_format:
            return time_formats.parse_formatted_dates(raw, self.time_format, *options)
        return dates.parse_dates(self.normalize_date_order(raw), self.day_first, *options)

    def _parse_hours(self, raw: pd.Series) -> np.ndarray:
        if self.temporal_type == "timedelta":
            return dates.parse_timedeltas(raw, lenient=self.lenient)
        if self.time_format:
            return time_formats.parse_formatted_hours(raw, self.time_format, lenient=self.lenient)
        return dates.parse_hours(raw, lenient=self.lenient)

    def _parse_numbers(self, raw: pd.Series, decimal: str) -> np.ndarray:
        self.validate_currency(raw)
        if self.unit_factors:
            numbers, factors = units.split_units(raw, self.unit_factors)
            values = cells.parse_numbers(numbers, decimal, lenient=self.lenient)
            return units.apply_factors(raw, values, factors, self.unit_factors, lenient=self.lenient)
        values = cells.parse_numbers(
            raw, decimal, lenient=self.lenient, unit=self.unit, has_magnitude_suffix=self.has_magnitude_suffix
        )
        if self.dot_thousands:
            self._reject_ambiguous_floats(raw, values)
        return values

    def _reject_ambiguous_floats(self, raw: pd.Series, values: np.ndarray) -> None:
        """Raise `InputError` for a float in `raw` whose dot may have been a thousands separator.

        pandas parses the text 4.625 and 5.000 to floats that are indistinguishable from the numbers 4.625 and 5.
        """
        is_float = cells.find_instances(raw, float | np.floating) if raw.dtype == object else raw.dtype.kind == "f"
        magnitude = np.abs(values)
        has_thousands_form = (magnitude >= 1) & (magnitude < 1000) & np.isclose(values, values.round(3), 1e-7, 0)
        # One missing cell converts integers to floats, so an integral float is ambiguous only if 1000 times it is
        # a plausible value.
        is_plausible = 1000 * magnitude <= _PLAUSIBLE_FACTOR * self._get_max_training_magnitude()
        if (is_ambiguous := is_float & has_thousands_form & ((values % 1 > 0) | is_plausible)).any():
            problem = "is a float, whose dot may separate thousands, as in the training file (data.decimal=comma)."
            remedy = 'Pass the column as text, such as "830,5" or "5.000", or as integers.'
            raise cells.build_cell_error(raw, is_ambiguous, f"{problem} {remedy}")

    def _get_max_training_magnitude(self) -> float:
        """Return the largest absolute inlier of the training split, or 0 before fitting. `Column` overrides this."""
        return 0
