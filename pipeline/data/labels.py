"""Normalize class labels read from text: merge their spelling variants, sort them, and infer their type."""

import collections
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd

from pipeline.serving import cells
from pipeline.serving.target import Label

_NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_PLAIN_NUMBER_PATTERN = re.compile(r"-?(0|[1-9]\d*)([.,]\d+)?", re.ASCII)
_MAX_TYPO_FRACTION = 0.1  # of a label's rows: a rarer spelling is probably a typo


def _parse_decimal(text: str) -> Decimal | None:
    """Return the number in `text`, or None if it is not one. A float could not distinguish large integers."""
    return Decimal(text.replace(",", ".")) if _NUMBER_PATTERN.fullmatch(text) else None


def _canonicalize_label(text: str) -> Decimal | str:
    """Return a key for `text` that is equal for spelling variants: Low, low and "low.", or 1.1 and 1.10."""
    text = text.rstrip(".") or text
    number = _parse_decimal(text)
    return cells.canonicalize_category(text) if number is None else number


def sort_labels(spellings: Iterable[str]) -> list[str]:
    """Return the distinct `spellings` in numeric order if all are numbers, or else in case-insensitive order."""
    numbers = {spelling: _parse_decimal(spelling) for spelling in spellings}
    if None in numbers.values():
        return sorted(numbers, key=lambda spelling: (spelling.lower(), spelling))
    return sorted(numbers, key=lambda spelling: (numbers[spelling], spelling))


def parse_labels(spellings: Sequence[str]) -> list[Label]:
    """Return `spellings` as booleans or numbers if all parse as such and stay distinct, or else as strings."""
    labels: list[Label] = list(spellings)
    if all(spelling.lower() in ("true", "false") for spelling in spellings):
        labels = [spelling.lower() == "true" for spelling in spellings]
    elif all(_PLAIN_NUMBER_PATTERN.fullmatch(spelling) for spelling in spellings):
        are_integers = all(spelling.lstrip("-").isdigit() for spelling in spellings)
        labels = [int(spelling) if are_integers else float(spelling.replace(",", ".")) for spelling in spellings]
    return labels if len(set(labels)) == len(spellings) else list(spellings)


def find_matching_label(spelling: str, known_labels: Sequence[str]) -> str | None:
    """Return the one of `known_labels` of which `spelling` is a variant, or None unless exactly one matches."""
    matches = [label for label in known_labels if _canonicalize_label(label) == _canonicalize_label(spelling)]
    return matches[0] if len(matches) == 1 else None


def find_label_merges(labels: pd.Series, x: pd.DataFrame, merge_labels: bool | str) -> tuple[dict[str, str], list[str]]:
    """Return a mapping from spelling variants in `labels` to their most frequent spelling, and notes for the user.

    `merge_labels` is True to merge all variants, False to merge none, or "auto" to decide by the features `x`.
    """
    counts = labels.value_counts(sort=False).sort_values(ascending=False, kind="stable")
    spellings_by_key = collections.defaultdict(list)
    for spelling in counts.index:
        spellings_by_key[_canonicalize_label(spelling)].append(spelling)
    replacements, distinct_pairs = {}, []
    for primary, *variants in spellings_by_key.values():
        for variant in variants:
            if merge_labels is True or (merge_labels == "auto" and _is_same_class(primary, variant, counts, labels, x)):
                replacements[variant] = primary
            elif merge_labels == "auto":
                distinct_pairs.append(f"{variant!r} and {primary!r}")
    notes = []
    if replacements:
        merges = [f"{variant!r} as {primary!r} ({counts[variant]:,} rows)" for variant, primary in replacements.items()]
        notes.append(f"Read the label {', '.join(merges[:8])}. data.merge_labels=false keeps such spellings distinct.")
    if distinct_pairs:
        notes.append(
            f"The labels {', '.join(distinct_pairs[:8])} are distinct classes. data.merge_labels=true merges them."
        )
    return replacements, notes


def _is_same_class(primary: str, variant: str, counts: pd.Series, labels: pd.Series, x: pd.DataFrame) -> bool:
    """Return whether the spelling `variant` denotes the class `primary`. `counts` holds each spelling's row count."""
    if primary.lower() in cells.BOOLEAN_TOKENS or re.sub(r"[.,]0+$", "", primary) == re.sub(r"[.,]0+$", "", variant):
        return True
    # Letter case seldom matters in a word, but does in a code: a and A, or Aa and AA.
    is_word = sum(map(str.isalpha, primary)) >= 3
    is_rare = counts[variant] <= max(1, _MAX_TYPO_FRACTION * (counts[primary] + counts[variant]))
    return (is_word or is_rare) and not _have_different_distributions(
        x[(labels == primary).to_numpy()], x[(labels == variant).to_numpy()]
    )


def _have_different_distributions(primary_rows: pd.DataFrame, variant_rows: pd.DataFrame) -> bool:
    """Return whether any column differs significantly between the two frames, after Bonferroni correction."""
    if len(variant_rows) < 5:
        return False

    from scipy import stats

    primary_rows, variant_rows = primary_rows.iloc[:5000, :500], variant_rows.iloc[:5000, :500]
    for name, primary_column in primary_rows.items():
        samples = primary_column, variant_rows[name]
        if isinstance(primary_column.dtype, pd.CategoricalDtype):
            mode = variant_rows[name].mode(dropna=False)[0]
            masks = [sample == mode for sample in samples]
            contingency_table = [[mask.sum(), (~mask).sum()] for mask in masks]
            p_value = stats.fisher_exact(contingency_table).pvalue * primary_column.nunique()
        else:
            p_value = stats.mannwhitneyu(*(np.nan_to_num(sample.to_numpy(), nan=np.inf) for sample in samples)).pvalue
        if p_value < 0.001 / primary_rows.shape[1]:
            return True
    return False
