"""Unit conversion for symbols whose prefix or letter case determines the value: mW, kW and MW, or Mb and MB."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from .cells import build_cell_error, to_text

_QUANTITY_PATTERN = r"^(.*\d\)?) ?([^\d .,()][^\d ]*)$"
_PREFIXES = {
    "": 1, "p": 1e-12, "n": 1e-9, "u": 1e-6, "\N{MICRO SIGN}": 1e-6, "\N{GREEK SMALL LETTER MU}": 1e-6, "m": 1e-3,
    "c": 1e-2, "h": 1e2, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15,
}  # fmt: skip
_DATA_PREFIXES = {prefix: factor for prefix, factor in _PREFIXES.items() if factor == 1 or factor >= 1e3}
_DATA_PREFIXES |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
# Mg, Mm and ML are more often a miscased milli than a mega, so they are never converted.
_SMALL_PREFIXES = {prefix: factor for prefix, factor in _PREFIXES.items() if factor <= 1e3}


class Unit(NamedTuple):
    """A unit that equals `factor` times the base unit `dimension`."""

    dimension: str
    factor: float


_UNITS = {
    prefix + symbol: Unit(dimension, factor * multiplier)
    for prefixes, symbols in (
        (_PREFIXES, [(symbol, symbol, 1) for symbol in ("W", "Wh", "V", "VA", "A", "Ah", "Hz", "J", "Pa", "N", "Ω")]),
        (_SMALL_PREFIXES, [("g", "g", 1), ("m", "m", 1), ("s", "s", 1), ("l", "l", 1), ("L", "l", 1)]),
        (_DATA_PREFIXES, [("b", "bit", 1), ("bit", "bit", 1), ("B", "bit", 8)]),
        (_DATA_PREFIXES, [(symbol, "bit/s", 1) for symbol in ("b/s", "bit/s", "bps")]),
        (_DATA_PREFIXES, [("B/s", "bit/s", 8), ("Bps", "bit/s", 8)]),
    )
    for prefix, factor in prefixes.items()
    for symbol, dimension, multiplier in symbols
}


def get_unit(symbol: str) -> Unit | None:
    """Return the unit of `symbol`, or None if its letter case is not significant, as in `years`, `KG` or `gb`."""
    if symbol in _UNITS:
        return _UNITS[symbol]
    # An unknown symbol may have the prefix milli, mega, pico or peta, so the case of its first letter matters.
    has_prefix = re.fullmatch(r"[mMpP](?:[A-Z][a-z]{1,2}|[FHTL]|[gmsl](?:/.+)?)", symbol)
    return Unit(symbol[0] + symbol[1:].lower(), 1) if has_prefix else None


def extract_symbols(cells: pd.Series) -> pd.Series:
    """Return the unit symbol after the number in each of `cells`, or NaN where there is none."""
    text = to_text(cells).str.strip('"')
    return text.str.replace(_QUANTITY_PATTERN, r"\2", regex=True).where(text.str.fullmatch(_QUANTITY_PATTERN))


def find_factor(symbol: str, unit_factors: dict[str, float]) -> float | None:
    """Return the factor in `unit_factors` for `symbol`, or None if the symbol is unknown or ambiguous."""
    if symbol in unit_factors:
        return unit_factors[symbol]
    if unit := get_unit(symbol):
        factors = {factor for key, factor in unit_factors.items() if get_unit(key) == unit}
    else:
        spellings = (symbol.lower(), symbol.lower().removesuffix("s"))
        factors = {factor for key, factor in unit_factors.items() if key.lower() in spellings}
    return factors.pop() if len(factors) == 1 else None


def split_units(cells: pd.Series, unit_factors: dict[str, float]) -> tuple[pd.Series, np.ndarray]:
    """Return `cells` without the symbols in `unit_factors`, and each cell's factor, NaN if it has no such symbol."""
    symbols = extract_symbols(cells)
    factor_by_symbol = {symbol: find_factor(symbol, unit_factors) for symbol in symbols.dropna().unique()}
    factors = symbols.map(factor_by_symbol).to_numpy(np.float64, na_value=np.nan)
    if np.isnan(factors).all():
        return cells, factors
    numbers = to_text(cells).str.strip('"').str.replace(_QUANTITY_PATTERN, r"\1", regex=True)
    return cells.astype(object).where(np.isnan(factors), numbers.to_numpy()), factors


def apply_factors(
    cells: pd.Series, values: np.ndarray, factors: np.ndarray, unit_factors: dict[str, float], *, lenient: bool
) -> np.ndarray:
    """Return `values`, parsed from `cells`, converted to the column's unit by the `factors` from `split_units`.

    If `unit_factors` mixes units, a non-zero value without one raises `InputError`, or becomes NaN if `lenient`.
    """
    if len(set(unit_factors.values())) == 1:
        return values
    if (is_unitless := np.isnan(factors) & (np.abs(values) > 0)).any() and not lenient:
        remedy = f"Add the unit, or train with data.types.{cells.name}=number (such cells count as missing)."
        problem = f"has no unit, and the column mixes {', '.join(unit_factors)}."
        raise build_cell_error(cells, is_unitless, f"{problem} {remedy}")
    return np.where(values == 0, 0, values * factors)
