"""Measure how well one or two columns predict a target.

A candidate rule maps each row to one sort key: a column, or two columns' difference, ratio or other combination. The
model is the nearest neighbor along that key, so its error is the mean change of the target between adjacent rows. That
needs no holdout, since no row predicts itself.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

MIN_EVIDENCE_ROWS = 10  # rows that must fit a rule to exclude chance
_MAX_CLASS_ERROR, _MAX_REGRESSION_ERROR = 0.1, 0.15  # relative to a random order; the second is an R² of about 0.98


@dataclass(frozen=True, order=True)
class Rule:
    """The result of predicting a target from `columns`. Rules sort by `error`, best first."""

    error: float  # relative to that of a random order
    columns: tuple[str, ...]
    is_exact: bool


@dataclass(frozen=True)
class TargetColumn:
    """One target's values on the sampled rows."""

    values: np.ndarray  # class indices or regression values, in random row order
    is_discrete: bool

    def select_rows(self, selector: np.ndarray) -> TargetColumn:
        """Return the rows that `selector`, a mask or an index array, selects."""
        return TargetColumn(self.values[selector], self.is_discrete)

    @functools.cached_property
    def baseline_error(self) -> float:
        """Return the expected error between two random rows: the Gini impurity, or the mean absolute difference."""
        row_count = len(self.values)
        if self.is_discrete:
            return 1 - float(((np.unique(self.values, return_counts=True)[1] / row_count) ** 2).sum())
        return 2 * float(np.arange(1 - row_count, row_count, 2) @ np.sort(self.values - self.values[0])) / row_count**2

    @functools.cached_property
    def is_minority(self) -> np.ndarray:
        """Return the mask of the rows whose value differs from the most frequent one."""
        distinct_values, counts = np.unique(self.values, return_counts=True)
        return self.values != distinct_values[counts.argmax()]

    def measure_error(self, keys: np.ndarray) -> np.ndarray:
        """Return the nearest-neighbor error, relative to `baseline_error`, of `keys` with the shape (..., rows)."""
        changes = np.abs(np.diff(self.values[np.argsort(keys, kind="stable")]))
        return (changes > 0 if self.is_discrete else changes).mean(-1) / (self.baseline_error or math.nan)

    def is_predicted_by(self, error: float, candidate_count: int) -> bool:
        """Return whether `error` is almost zero, on enough rows to exclude chance among `candidate_count` rules."""
        is_significant = self.is_minority.sum() >= MIN_EVIDENCE_ROWS + math.log(candidate_count)
        return is_significant and error <= (_MAX_CLASS_ERROR if self.is_discrete else _MAX_REGRESSION_ERROR)


def is_quantitative_column(column: pd.Series) -> bool:
    """Return whether `column` is numeric, with more than two distinct values."""
    return column.dtype != "category" and column.nunique() > 2


def convert_to_numbers(column: pd.Series) -> np.ndarray:
    """Return the values of `column` as float64, or its codes if it is categorical."""
    return (column.cat.codes if column.dtype == "category" else column).to_numpy(np.float64)


def is_functional_dependency(keys: np.ndarray, target: TargetColumn, *, monotone: bool) -> bool:
    """Return whether rows with equal `keys` have equal `target` values.

    If `monotone`, each class must also occupy one interval of keys, and a regression target must be monotonic.
    """
    order = np.argsort(keys, kind="stable")
    changes = np.diff(target.values[order])
    if changes[keys[order][1:] == keys[order][:-1]].any():
        return False
    if not monotone:
        return True
    if target.is_discrete:
        return np.count_nonzero(changes) == len(np.unique(target.values)) - 1
    return bool((changes >= 0).all() or (changes <= 0).all())


def fit_column_rule(column: pd.Series, target: TargetColumn) -> Rule:
    """Return how well `column` predicts `target`. The rule is exact for a lookup, a threshold or a monotonic map."""
    ranks, distinct_values = pd.factorize(convert_to_numbers(column), sort=True, use_na_sentinel=False)
    minority_ranks = ranks[target.is_minority]
    has_repeats = len(distinct_values) <= len(ranks) / 5
    is_lookup = has_repeats and len(minority_ranks) - len(np.unique(minority_ranks)) >= MIN_EVIDENCE_ROWS
    is_ordered = column.dtype != "category" and len(minority_ranks) >= MIN_EVIDENCE_ROWS
    is_exact = (is_lookup or is_ordered) and is_functional_dependency(ranks, target, monotone=not is_lookup)
    return Rule(float(target.measure_error(ranks)), (str(column.name),), is_exact)
