"""Parsing of table cells as numbers, categories or missing values, identically in training and in prediction.

A cell may be a file's text, or the value that pandas or JSON converted that text to. Both parse to the same value.
"""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from .errors import InputError

MISSING_TOKENS = ("", "na", "n/a", "nan", "null", "?", "#n/a", "<na>", "nat")
# The other tokens that pandas reads as missing, and spreadsheet error values.
PANDAS_NA_TOKENS = (
    "none", "-nan", "#na", "#n/a n/a", "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan",
    "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!",
)  # fmt: skip
NUMERIC_NA_TOKENS = (*MISSING_TOKENS, *PANDAS_NA_TOKENS, "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}")
BOOLEAN_TOKENS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
CURRENCY_PATTERN = "[$€£¥₹₩₽₺]"
_EXPONENT_PATTERN = r"(e[+-]?\d+)?"
NUMBER_PATTERNS = {  # by decimal mark
    "point": rf"[+-]?((([1-9]\d{{0,2}}(,\d{{2,3}})*,\d{{3}}|\d+)(\.\d*)?|\.\d+){_EXPONENT_PATTERN}|inf|infinity)",
    "comma": rf"[+-]?((([1-9]\d{{0,2}}(\.\d{{3}})+|\d+)(,\d*)?|,\d+){_EXPONENT_PATTERN}|inf|infinity)",
}
AMBIGUOUS_DECIMAL_PATTERN = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"  # 1,234 and 1.234 are numbers under both decimal marks
_PLAIN_NUMBER_PATTERN = re.compile(rf"[+-]?(\d+\.?\d*|\.\d+){_EXPONENT_PATTERN}", re.ASCII)
WHITESPACE_PATTERN = "[\\s\xa0\u202f]+"
_MAGNITUDE_EXPONENTS = {"k": 3, "m": 6, "bn?": 9}  # by the pattern of the suffix


def normalize_column_name(name: object) -> str:
    """Return the key by which the column `name` is matched: case-folded, without extra whitespace or quotes."""
    return " ".join(unicodedata.normalize("NFC", str(name)).split()).strip('"').casefold()


def to_text(cells: pd.Series) -> pd.Series:
    """Return `cells` as NFC strings with whitespace collapsed and stripped. A missing cell becomes the empty string."""
    text = cells.astype("str").fillna("").str.normalize("NFC")
    return text.str.replace(WHITESPACE_PATTERN, " ", regex=True).str.strip()


def normalize_text(cells: pd.Series) -> pd.Series:
    """Return `to_text(cells)` in lower case, without the `.0` that some programs append to integers."""
    return to_text(cells).str.lower().str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True)


def canonicalize_category(text: str) -> str:
    """Return a form of `text` that type conversion preserves: 01, 1, 1.0 and true all give 1.

    A word's trailing dot is treated as a typo.
    """
    text = unicodedata.normalize("NFKC", text).casefold().strip('" ')
    if not _PLAIN_NUMBER_PATTERN.fullmatch(text):
        word = text.rstrip(".") or text
        return BOOLEAN_TOKENS.get(word, word)
    value = float(text)
    # pandas's parser may be inexact in the last digits, and its JSON keeps ten decimals.
    return str(int(value)) if value.is_integer() and abs(value) < 2**53 else f"{value:.10g}"


def strip_number_formatting(cells: pd.Series, unit: str = "") -> pd.Series:
    """Return `cells` as lower-case text without `unit`, currency symbols, or spaces and apostrophes between thousands.

    The accounting notation (5) becomes -5, and a missing-value token becomes NaN.
    """
    text = cells.astype("str").fillna("").str.lower().str.replace(WHITESPACE_PATTERN, " ", regex=True).str.strip(' "')
    if unit:
        text = text.str.removesuffix(f"{unit}s").str.removesuffix(unit).str.removeprefix(unit).str.strip()
    text = text.str.replace(f" ?{CURRENCY_PATTERN} ?", "", regex=True).str.replace(" %", "%")
    text = text.str.replace("[ '\u2019](\\d{3})\\b", r"\1", regex=True)
    text = text.str.replace("\N{MINUS SIGN}", "-").str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    return text.mask(text.isin(NUMERIC_NA_TOKENS))


def build_cell_error(cells: pd.Series, is_invalid: np.ndarray, problem: str) -> InputError:
    """Return an error with the row, column and value of the first cell in the mask `is_invalid`, then `problem`."""
    index = int(np.argmax(is_invalid))
    return InputError(f"row {cells.index[index]}, column {cells.name}: {str(cells.iloc[index])!r} {problem}")


def find_instances(cells: pd.Series, types: Any) -> np.ndarray:
    """Return a mask of the `cells` that are instances of `types`. JSON and frames may mix types in one column."""
    return np.array([isinstance(cell, types) for cell in cells], bool)


def parse_numbers(
    cells: pd.Series, decimal: str, *, lenient: bool = False, unit: str = "", has_magnitude_suffix: bool = False
) -> np.ndarray:
    """Return `cells` as float64, NaN where missing. `decimal` is "point" or "comma", and `unit` is stripped.

    `has_magnitude_suffix` accepts cells such as 1.8k and 3M. Raises `InputError` for a value beyond float32's range,
    and for non-numeric text unless `lenient`, which makes it NaN.
    """
    if is_numeric_dtype(cells):
        values = cells.to_numpy(np.float64, na_value=np.nan)
    elif cells.dtype == object and (is_number := find_instances(cells, Real | Decimal)).any():
        # JSON may mix numbers with text, and the decimal mark applies only to text.
        text = cells.mask(is_number).astype("str")
        values = parse_numbers(text, decimal, lenient=lenient, unit=unit, has_magnitude_suffix=has_magnitude_suffix)
        values[is_number] = cells[is_number].to_numpy(np.float64)
    else:
        text = strip_number_formatting(cells, unit)
        text = text.mask(text == "true", "1").mask(text == "false", "0")
        for suffix, exponent in _MAGNITUDE_EXPONENTS.items() if has_magnitude_suffix else ():
            text = text.str.replace(rf"(\d) ?{suffix}$", rf"\1e{exponent}", regex=True)
        is_percent, text = text.str.endswith("%").to_numpy(), text.str.removesuffix("%")
        is_valid = text.str.fullmatch(NUMBER_PATTERNS[decimal].replace(r"\d", "[0-9]"))
        if not lenient and (is_invalid := (text.notna() & ~is_valid).to_numpy()).any():
            problem = f"is not a number{' with a decimal comma' if decimal == 'comma' else ''}, in a numeric column"
            remedy = f"train with data.types.{cells.name} set to number (such cells count as missing) or category"
            raise build_cell_error(cells, is_invalid, f"{problem}. Correct the cell, or {remedy}.")
        text = text.where(is_valid).str.replace("," if decimal == "point" else ".", "").str.replace(",", ".")
        values = text.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan) / np.where(is_percent, 100, 1)
    if (overflows := np.abs(values) > np.finfo(np.float32).max).any():
        raise build_cell_error(cells, overflows, "is not a finite number. Correct the cell, or empty it.")
    return values


def parse_categories(
    cells: pd.Series, missing_tokens: Sequence[str], missing_category: str | None = None
) -> pd.Categorical:
    """Return `cells` as normalized categories. One of `missing_tokens` becomes `missing_category`, or NaN if None."""
    if cells.dtype == object:  # True equals 1, so both would otherwise get the spelling of whichever comes first
        cells = cells.astype("str")
    codes, unique_cells = pd.factorize(cells, use_na_sentinel=False)
    names = normalize_text(pd.Series(unique_cells))
    return pd.Categorical(names.mask(names.isin(missing_tokens), missing_category))[codes]
