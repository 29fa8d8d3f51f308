"""Distinct categories that share one canonical form (see `cells.canonicalize_category`), such as 3.1 and 3.10."""

from decimal import Decimal, InvalidOperation
from numbers import Integral, Number
from typing import Any

import numpy as np
import pandas as pd

from . import cells

type SpellingGroups = dict[str, list[str]]  # canonical form -> the spellings that are distinct categories


def restore_spellings(raw: pd.Series, categories: pd.Categorical, groups: SpellingGroups) -> pd.Categorical:
    """Return the parsed `categories`, with each that belongs to one of `groups` replaced by its spelling in `raw`.

    Raises `InputError` for a cell that was already converted to a number, if its spelling cannot be recovered.
    """
    grouped_names = [name for name in categories.categories if cells.canonicalize_category(name) in groups]
    in_group = np.asarray(categories.isin(grouped_names))
    if not in_group.any():
        return categories
    members = raw[in_group]
    texts = cells.to_text(members).tolist()
    for index, cell in enumerate(members if members.dtype != "str" else ()):
        if isinstance(cell, Number | np.bool_):
            group = groups.get(cells.canonicalize_category(texts[index]), [texts[index]])
            matches = [spelling for spelling in group if _is_parsed_from(cell, spelling)]
            if len(matches) > 1 or (not matches and not isinstance(cell, Integral)):
                problem = f"is not text, and may be the category {' or '.join((matches or group)[:4])}."
                remedy = "Pass the column as text, as pd.read_csv(dtype=str) does."
                raise cells.build_cell_error(members, np.arange(len(members)) == index, f"{problem} {remedy}")
            texts[index] = matches[0] if matches else texts[index]
    spellings = np.array(categories, object)
    spellings[in_group] = texts
    return pd.Categorical(pd.Series(spellings, dtype="str"))


def _is_parsed_from(cell: Any, spelling: str) -> bool:
    """Return whether parsing the text `spelling` gives the number or boolean `cell`."""
    if isinstance(cell, bool | np.bool_):
        return spelling.lower() == str(cell).lower()
    try:
        value = Decimal(spelling)
    except InvalidOperation:
        return False
    return bool(value == Decimal(str(cell)) if isinstance(cell, Integral | Decimal) else float(value) == cell)
