"""Search for two columns that predict a target: screen every pair on a sample, then score the best on all rows."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pipeline.data.leaks.rules import (
    Rule,
    TargetColumn,
    convert_to_numbers,
    is_functional_dependency,
    is_quantitative_column,
)

_MAX_COLUMN_COUNT = 200  # in a wider table, only the best single predictors are paired
_MAX_GROUP_COUNT = 10  # a numeric column with more distinct values is split in two
_SCREENING_CELL_COUNT, _MIN_SCREENING_ROWS, _MAX_SCREENING_ROWS = 200_000, 64, 512
_SCREENING_CLASS_COUNT = 8
_CANDIDATE_COUNT = 5  # pairs per combination that are scored on all rows
_MAX_RULE_MARGIN = 1.5  # see _measure_margins


@dataclass(frozen=True)
class _Combination:
    """One way to compute a sort key from two columns. `left` and `right` have the shape (columns, rows)."""

    operation: Callable[[np.ndarray, np.ndarray], np.ndarray]
    left: np.ndarray
    right: np.ndarray
    pairs: np.ndarray  # (pairs, 2) column indices
    weights: np.ndarray | None = None  # [i, j] multiplies column i when it is paired with j
    is_grouped: bool = False  # `left` holds group codes, and the rule is fitted separately within each group

    def compute_keys(self, pairs: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        """Return the sort keys of the column index `pairs` at `row_indices`, with the shape (pairs, rows)."""
        left_indices, right_indices = pairs.T
        left, right = self.left[:, row_indices][left_indices], self.right[:, row_indices][right_indices]
        if self.weights is not None:
            left = left * self.weights[left_indices, right_indices, None]
            right = right * self.weights[right_indices, left_indices, None]
        return self.operation(left, right)


def find_pair_rule(frame: pd.DataFrame, target: TargetColumn, column_rules: list[Rule]) -> Rule | None:
    """Return the best rule on two columns of `frame` that predicts `target` almost perfectly, or None.

    `column_rules` holds the result of `fit_column_rule` for each column, and selects the columns of a wide table.
    """
    frame = frame[[rule.columns[0] for rule in sorted(column_rules)[:_MAX_COLUMN_COUNT]]]
    screening_indices = _select_screening_rows(target, _SCREENING_CELL_COUNT // frame.shape[1] ** 2)
    screening_target, matches = target.select_rows(screening_indices), []
    with np.errstate(all="ignore"):  # a division by zero or a logarithm of zero sorts first or last
        for combination in _build_combinations(frame, target):
            errors = screening_target.measure_error(combination.compute_keys(combination.pairs, screening_indices))
            for pair in combination.pairs[np.argsort(errors, kind="stable")[:_CANDIDATE_COUNT]]:
                if match := _score_pair(frame, target, combination, pair):
                    matches.append(match)
    if not matches:
        return None
    exact_matches = [(rule, margin) for rule, margin in matches if rule.is_exact]
    small_margin_pairs = {frozenset(rule.columns) for rule, margin in exact_matches if margin <= _MAX_RULE_MARGIN}
    # If any pair separates the classes only with a large margin, they are separable, and a small margin is chance.
    if exact_matches and all(frozenset(rule.columns) in small_margin_pairs for rule, _ in exact_matches):
        return min(exact_matches)[0]
    best_rule = min(matches)[0]
    return Rule(best_rule.error, best_rule.columns, is_exact=False)


def _select_screening_rows(target: TargetColumn, row_count: int) -> np.ndarray:
    """Return about `row_count` row indices, balanced over the most frequent classes or over the distinct values."""
    values = pd.Series(target.values)
    if target.is_discrete:
        values = values[values.isin(values.value_counts().index[:_SCREENING_CLASS_COUNT])]
    occurrence_numbers = values.groupby(values).cumcount().sort_values(kind="stable")
    return np.sort(occurrence_numbers.index[: np.clip(row_count, _MIN_SCREENING_ROWS, _MAX_SCREENING_ROWS)])


def _build_combinations(frame: pd.DataFrame, target: TargetColumn) -> Iterator[_Combination]:
    """Yield arithmetic on two numeric columns, their least-squares fit, and one column grouped by another."""
    matrix = np.stack([convert_to_numbers(column) for _, column in frame.items()])
    is_category = (frame.dtypes == "category").to_numpy()
    response = target.is_minority.astype(np.float64) if target.is_discrete else target.values
    pairs = np.array(list(itertools.combinations(np.flatnonzero(~is_category), 2)), int).reshape(-1, 2)
    for operation in (np.subtract, np.divide, np.add, np.multiply):
        yield _Combination(operation, matrix, matrix, pairs)
    # On a log scale, the fit is a product of powers, such as a weight over a squared height.
    log_response = response if target.is_discrete else np.log(np.abs(response))
    for inputs, output in ((matrix, response), (np.log(np.abs(matrix)), log_response)):
        inputs = _standardize_rows(inputs)
        correlations = inputs @ _standardize_rows(output[None])[0] / len(output)
        weights = correlations[:, None] - inputs @ inputs.T / len(output) * correlations
        yield _Combination(np.add, inputs, inputs, pairs, weights)
    group_codes = np.stack(
        [_compute_group_codes(*column, response) for column in zip(matrix, is_category, strict=True)]
    )
    ranks = pd.DataFrame(matrix.T).rank(method="dense", na_option="bottom").to_numpy().T
    ordered_pairs = np.argwhere(~np.eye(len(matrix), dtype=bool))
    yield _Combination(np.add, group_codes * len(frame), ranks, ordered_pairs, is_grouped=True)


def _standardize_rows(matrix: np.ndarray) -> np.ndarray:
    """Return each row of `matrix` with mean 0 and variance 1. A value that is not finite becomes 0."""
    masked = np.ma.masked_invalid(matrix)
    centered = (masked - masked.mean(1, keepdims=True)).filled(0)
    return np.nan_to_num(centered / centered.std(1, keepdims=True))


def _compute_group_codes(values: np.ndarray, is_category: bool, response: np.ndarray) -> np.ndarray:
    """Return a code per row: the rank of its value or, for many `values`, its side of the best split for `response`."""
    ranks, distinct_values = pd.factorize(values, sort=True, use_na_sentinel=False)
    if is_category or len(distinct_values) <= _MAX_GROUP_COUNT:
        return ranks
    counts, sums = (np.cumsum(np.bincount(ranks, weights))[:-1] for weights in (None, response - response.mean()))
    return ranks > np.argmax(sums**2 / counts / (len(ranks) - counts))


def _score_pair(
    frame: pd.DataFrame, target: TargetColumn, combination: _Combination, pair: np.ndarray
) -> tuple[Rule, float] | None:
    """Return the rule for the column indices `pair` and its median margin, or None unless it predicts `target`."""
    columns = frame.iloc[:, pair]
    row_indices = np.flatnonzero(columns.notna().all(axis=1))
    if len(row_indices) <= len(frame) / 2:
        return None
    keys, target = combination.compute_keys(pair[None], row_indices)[0], target.select_rows(row_indices)
    error = float(target.measure_error(keys))
    if not target.is_predicted_by(error, frame.shape[1] ** 2):
        return None
    # A rule on only categorical or binary columns is a legitimate one to learn, as in the UCI mushroom data set.
    is_quantitative = any(is_quantitative_column(column) for _, column in columns.items())
    group_codes = np.zeros(len(row_indices))
    if combination.is_grouped:
        group_codes, keys = combination.left[pair[0], row_indices], convert_to_numbers(columns.iloc[row_indices, 1])
        is_quantitative = is_quantitative_column(columns.iloc[:, 1]) and len(np.unique(keys)) > _MAX_GROUP_COUNT
    groups = [(keys[group_codes == code], target.select_rows(group_codes == code)) for code in np.unique(group_codes)]
    # A fitted decision boundary shows only that the classes are separable.
    is_fitted_boundary = target.is_discrete and combination.weights is not None
    # Among many informative columns, some pair separates a few rows by chance. An exact rule raises an error, so it
    # requires twice the evidence.
    is_significant = target.is_predicted_by(error, frame.shape[1] ** 4)
    is_exact = is_quantitative and is_significant and not is_fitted_boundary
    is_exact = is_exact and all(is_functional_dependency(*group, monotone=True) for group in groups)
    margins = [margin for group in groups for margin in _measure_margins(*group)] if is_exact else []
    return Rule(error, tuple(columns.columns), is_exact), float(np.median(margins)) if margins else 0


def _measure_margins(keys: np.ndarray, target: TargetColumn) -> Iterator[float]:
    """Yield the spacing of `keys` at each boundary between classes of `target`, relative to a class's typical spacing.

    A threshold rule divides one continuous distribution, so its margin is about 1. Classes that are merely separable,
    as species are, have a lower density near the boundary, and so a larger margin.
    """
    if not target.is_discrete:
        return
    is_finite = np.isfinite(keys)
    keys_by_class = pd.Series(keys[is_finite].astype(np.float32)).groupby(target.values[is_finite]).unique()
    for lower, upper in itertools.pairwise(sorted(map(np.sort, keys_by_class), key=lambda class_keys: class_keys[0])):
        yield min(_measure_sparsity(upper - lower[-1]), _measure_sparsity(upper[0] - lower[::-1]))


def _measure_sparsity(distances: np.ndarray) -> float:
    """Return the spacing of the smallest of the sorted `distances`, relative to that in their interquartile range."""
    if len(distances) < 2:
        return np.inf
    neighbor_count = min(10, len(distances) // 4 + 1)
    typical_spacing = 2 * np.ptp(np.quantile(distances, [0.25, 0.75])) / (len(distances) - 1)
    return float(distances[neighbor_count - 1] / neighbor_count / typical_spacing)
