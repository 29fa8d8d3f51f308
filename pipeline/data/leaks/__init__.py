"""Detect data leakage (target leakage): features that determine the target, so that scores overstate accuracy."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pipeline.config.schema import DataConfig, TableDataConfig
from pipeline.data.leaks.linear import find_linear_combination
from pipeline.data.leaks.pairs import find_pair_rule
from pipeline.data.leaks.rules import TargetColumn, fit_column_rule
from pipeline.errors import InputError, format_truncated_list
from pipeline.serving.target import Target

_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS = 10_000, 5_000_000
_MAX_SEARCHED_TARGETS = 8  # further targets of a table are checked against single columns and linear combinations only


@dataclass(frozen=True)
class Leak:
    """Feature columns that predict one target column exactly or almost perfectly."""

    target_name: str
    columns: list[str]
    is_exact: bool

    @property
    def description(self) -> str:
        """Return a sentence, without its period, that names the target and the columns."""
        if self.is_exact:
            return f"The target {self.target_name} follows exactly from {', '.join(self.columns)}"
        column_list = format_truncated_list(self.columns, 8)
        return f"The target {self.target_name} can be predicted almost perfectly from {column_list} alone"


def check_leaks(
    x: pd.DataFrame | np.ndarray,
    target: Target,
    y: np.ndarray,
    row_indices: np.ndarray,
    data_config: DataConfig,
    *,
    strict: bool,
) -> list[str]:
    """Return a warning for each target in `y` that leaks into the features `x`, judged on a sample of `row_indices`.

    Raises InputError for an exact leak in a table, if `strict` and not `data.allow_leak`.
    """
    if x.ndim > 2:  # no single pixel is a recorded outcome
        return []
    sample_size = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // x.shape[1])
    row_indices = np.random.RandomState(0).permutation(row_indices)[:sample_size]
    if isinstance(x, pd.DataFrame):
        frame, target_names = x.take(row_indices), target.columns
    else:
        frame = pd.DataFrame(x[row_indices], dtype=np.float64).add_prefix("feature ")
        target_names = target.columns[:_MAX_SEARCHED_TARGETS]
    warnings = []
    for leak in _find_leaks(frame, target, target_names, y[row_indices]):
        if leak.is_exact and strict and isinstance(data_config, TableDataConfig) and not data_config.allow_leak:
            raise InputError(_format_leak_error(leak, frame, data_config))
        warnings.append(
            f"{leak.description}. Unless that input is known before the target, this is target leakage, "
            "and the scores are misleading."
        )
    return warnings


def _find_leaks(frame: pd.DataFrame, target: Target, target_names: list[str], y: np.ndarray) -> Iterator[Leak]:
    """Yield the leak in `frame` of each of `target_names` that has one. `y` holds the targets' values."""
    for index, (name, values) in enumerate(zip(target_names, y.reshape(len(y), -1).T, strict=False)):
        target_column = TargetColumn(values.astype(np.float64), is_discrete=target.task != "regression")
        if not target_column.baseline_error:
            continue
        rules = [fit_column_rule(frame[feature], target_column) for feature in frame]
        exact_columns = [rule.columns[0] for rule in rules if rule.is_exact]
        has_numeric_labels = target.classes and all(isinstance(label, int | float) for label in target.classes)
        numeric_target = np.array(target.classes, np.float64)[values] if has_numeric_labels else target_column.values
        exact_columns += find_linear_combination(frame.drop(columns=exact_columns), numeric_target)
        if exact_columns:
            yield Leak(name, exact_columns, is_exact=True)
            continue
        pair_rule = find_pair_rule(frame, target_column, rules) if index < _MAX_SEARCHED_TARGETS else None
        predictive_columns = [
            rule.columns[0] for rule in sorted(rules) if target_column.is_predicted_by(rule.error, len(rules))
        ]
        if pair_rule and (pair_rule.is_exact or not predictive_columns):
            yield Leak(name, [feature for feature in frame if feature in pair_rule.columns], pair_rule.is_exact)
        elif predictive_columns:
            yield Leak(name, predictive_columns, is_exact=False)


def _format_leak_error(leak: Leak, frame: pd.DataFrame, data_config: TableDataConfig) -> str:
    """Return the message for an exact `leak`, with the overrides that resolve it."""
    drop_list = ",".join(f'"{name}"' if "," in name else name for name in [*data_config.drop, *leak.columns])
    overrides = [f"data.drop=[{drop_list}]", "data.allow_leak=true"]
    column = frame[leak.columns[0]]
    if len(leak.columns) == 1 and column.dtype == "category" and column.nunique() > 20 and not data_config.group:
        overrides.append(f"data.group={column.name}")  # an entity, such as a patient, with one label for all its rows
    summary = f"{leak.description}: this target leakage would give a perfect but meaningless score. Add one of these:"
    return "\n  ".join([summary, *map(shlex.quote, overrides)])
