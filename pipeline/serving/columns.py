"""Fitting and encoding of one table column: imputation, scaling, one-hot and cyclical encoding, and binning."""

from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from .column_parser import ColumnParser, ColumnType
from .outliers import OUTLIER_GAP_FACTOR, compute_inlier_range
from .scaling import Scaling

__all__ = ["BIN_COUNT", "CATEGORY_EMBEDDING_DIM", "Column", "ColumnType"]

type ParsedValues = pd.Series | np.ndarray | pd.Categorical  # the result of `parse_cells`
BIN_COUNT = 128  # per numeric column, for its embedding
CATEGORY_EMBEDDING_DIM = 8
_MAX_CATEGORIES = 200  # per one-hot column; the less frequent ones are grouped into one input
_MAX_ONE_HOT_CATEGORIES = 16  # in a network with embeddings, a column with more is embedded
_MAX_EMBEDDED_CATEGORIES = 100_000
_DATE_CYCLE_DAYS = (365.2425, 7.0, 1.0)


class Column(ColumnParser, BaseModel, frozen=True):  # BaseModel is repeated for ruff, which reads one file at a time
    """One column's parsing options, and the encoding that was fitted on the training split.

    Each default reproduces the behaviour of stored models that lack the field.
    """

    has_missing_indicator: bool = False  # has an input that is 1 for a missing cell
    fill_value: float = 0  # imputed for a missing number
    offset: float = 0
    divisor: float = 1
    inlier_range: tuple[float, float] | None = None
    has_outliers: bool = False  # has an input that is -1 or 1 for an outlier below or above `inlier_range`
    cycle_periods: list[float] = []  # each adds a sine and a cosine input
    categories: list[str] = []
    merged_spellings: list[str] = []  # up to three examples, such as "01 as 1"
    has_infrequent_category: bool = False  # has one input for all infrequent and unseen categories
    # `fit_embedding` sets the remaining fields.
    soft_clipped: bool = False  # scaled by the interquartile range, and smoothly clipped to (-3, 3)
    bin_edges: list[float] = []  # the BIN_COUNT - 1 boundaries between bins
    is_embedded: bool = False  # the category is an embedding index, and has no one-hot inputs

    @property
    def encoded_width(self) -> int:
        """Return the number of inputs that `encode_values` writes, which excludes the embedding index."""
        if self.kind == "category":
            one_hot_width = 0 if self.is_embedded else len(self.categories) + self.has_infrequent_category
            return self.has_missing_indicator + one_hot_width
        return 1 + 2 * len(self.cycle_periods) + self.has_outliers + self.has_missing_indicator

    @property
    def has_embedding_index(self) -> bool:
        return bool(self.bin_edges) or self.is_embedded

    @property
    def scaling(self) -> Scaling:
        """Return the imputation, outlier clipping and scaling of this column's numeric values."""
        low, high = self.inlier_range or (-np.inf, np.inf)
        span, threshold_spans = high - low or max(abs(high), 1), 1 if self.has_outliers else OUTLIER_GAP_FACTOR
        return Scaling(self.fill_value, low, high, span, threshold_spans, self.offset, self.divisor, self.soft_clipped)

    def fit(self, values: pd.Series, scale: str) -> Self:
        """Return a copy that is fitted to the parsed training `values`. `scale` is the value of `data.scale`."""
        column = self.replace_fields(has_missing_indicator=bool(values.hasnans))
        non_missing = values.dropna() if column.has_missing_indicator else values
        if self.kind == "category":
            return column._fit_categories(non_missing, min_frequency=5 if len(values) >= 500 else 2)
        return column._fit_numbers(non_missing.to_numpy(np.float64), scale) if len(non_missing) else column

    def _fit_categories(self, values: pd.Series, min_frequency: int, max_categories: int = _MAX_CATEGORIES) -> Self:
        """Return a copy with the `max_categories` most frequent `values` that occur `min_frequency` times or more."""
        counts = values.value_counts(sort=False).sort_values(ascending=False, kind="stable")
        # Spellings such as 01 and 1 are one category, named by the most frequent spelling.
        name_by_key: dict[str, str] = {}
        names = [name_by_key.setdefault(self.get_category_key(spelling), spelling) for spelling in counts.index]
        merges = [
            f"{spelling} as {name}" for spelling, name in zip(counts.index, names, strict=True) if spelling != name
        ]
        counts = counts.groupby(np.array(names, object), sort=False).sum().sort_values(ascending=False, kind="stable")
        frequent_counts = counts[counts >= min_frequency].iloc[:max_categories]
        return self.replace_fields(
            categories=sorted(frequent_counts.index),
            merged_spellings=merges[:3],
            has_infrequent_category=bool(frequent_counts.sum() < len(values)),
        )

    def _fit_numbers(self, values: np.ndarray, scale: str) -> Self:
        """Return a copy with the inlier range, mean, scaling and cycles of `values`, which contain no NaN."""
        low, high = compute_inlier_range(values)
        has_outliers = bool(low > values.min() or high < values.max())
        if has_outliers:
            values = values.clip(low, high)
        mean = float(values.mean())
        fitted = self.replace_fields(fill_value=mean, inlier_range=(low, high), has_outliers=has_outliers)
        if scale in ("auto", "standardize") or self.kind == "date":
            fitted = fitted.replace_fields(offset=mean, divisor=float(values.std()) if high > low else 1.0)
        elif scale == "pixels":
            fitted = fitted.replace_fields(offset=low, divisor=high - low or 1.0)
        if self.kind == "date":
            periods = [period for period in _DATE_CYCLE_DAYS if high - low > period and np.ptp(values % period) > 0]
            return fitted.replace_fields(cycle_periods=periods)
        return fitted.replace_fields(cycle_periods=[24.0]) if self.kind == "clock" else fitted

    def fit_embedding(self, values: pd.Series, use_robust_scaling: bool, use_bins: bool) -> Self:
        """Return this fitted column adapted to a network with embeddings, using the parsed training `values`.

        A column with many categories is embedded. A numeric one with over two distinct values is scaled by its median
        and interquartile range if `use_robust_scaling`, and gets bin edges if `use_bins`.
        """
        if self.kind == "category":
            if len(self.categories) <= _MAX_ONE_HOT_CATEGORIES and not (
                self.has_infrequent_category and values.nunique() > 2 * _MAX_ONE_HOT_CATEGORIES
            ):
                return self
            # A minimum frequency above 1 would count the row being validated, which inflates the validation score.
            return self._fit_categories(values.dropna(), 1, _MAX_EMBEDDED_CATEGORIES).replace_fields(is_embedded=True)
        sample = values.iloc[:: 1 + len(values) // 50_000].dropna().to_numpy(np.float64)
        unique_values, counts = np.unique(sample, return_counts=True)
        if len(unique_values) <= 2:
            return self
        column = self
        if use_robust_scaling:
            low, median, high = np.quantile(sample, [0.25, 0.5, 0.75]).tolist()
            column = column.replace_fields(
                fill_value=median, offset=median, divisor=high - low or self.divisor, soft_clipped=True
            )
        if not use_bins:
            return column
        # Average the quantile among rows and among distinct values, so that a dominant value leaves bins for the rest.
        quantiles = ((np.cumsum(counts) - counts / 2) / len(sample) + (np.arange(len(counts)) + 0.5) / len(counts)) / 2
        upper_indices = np.searchsorted(quantiles, np.arange(1, BIN_COUNT) / BIN_COUNT).clip(1, len(unique_values) - 1)
        bin_edges = (unique_values[upper_indices - 1] + unique_values[upper_indices]) / 2
        return column.replace_fields(bin_edges=bin_edges.tolist())

    def compute_embedding_indices(self, values: ParsedValues) -> np.ndarray:
        """Return the bin of each number in `values`, or each category's code plus 1 (0 if unseen or missing)."""
        if self.is_embedded:
            return self.compute_category_codes(values) + 1
        numbers = np.asarray(values, np.float64)
        return np.searchsorted(self.bin_edges, np.where(np.isnan(numbers), self.fill_value, numbers))

    def compute_category_codes(self, values: ParsedValues) -> np.ndarray:
        """Return the index in `categories` of each of `values`, or -1 for an infrequent, unseen or missing one."""
        values, code_by_name = pd.Categorical(values), {name: code for code, name in enumerate(self.categories)}
        codes = [code_by_name.get(name, -1) for name in values.categories]
        if -1 in codes:
            code_by_key = {self.get_category_key(name): code for name, code in code_by_name.items()}
            pairs = zip(codes, values.categories, strict=True)
            codes = [code if code >= 0 else code_by_key.get(self.get_category_key(name), -1) for code, name in pairs]
        return np.array([*codes, -1])[values.codes]

    def encode_values(self, values: ParsedValues, out: np.ndarray) -> None:
        """Write the network inputs for `values` into `out`, a zero-filled array of shape (rows, `encoded_width`)."""
        is_missing = np.asarray(pd.isna(values))
        if self.kind == "category" and not self.is_embedded:
            codes = self.compute_category_codes(values)
            out[np.flatnonzero(codes >= 0), codes[codes >= 0]] = 1
            if self.has_infrequent_category:
                out[:, len(self.categories)] = (codes < 0) & ~is_missing
        elif self.kind != "category":
            numbers, outlier_signs, out[:, 0] = self.scaling.scale_values(np.asarray(values, np.float64))
            if self.has_outliers:
                out[:, 1 + 2 * len(self.cycle_periods)] = outlier_signs
            for index, period in enumerate(self.cycle_periods):
                angles = 2 * np.pi * (numbers / period % 1)
                out[:, 1 + 2 * index] = np.sin(angles) * ~is_missing
                out[:, 2 + 2 * index] = np.cos(angles) * ~is_missing
        if self.has_missing_indicator:
            out[:, -1] = is_missing

    def build_example(self) -> object:
        """Return a valid synthetic cell, so that an exported model's input example contains no training row."""
        if len(self.unit_factors) > 1:
            return f"{round(self.fill_value)} {self.unit}"
        if self.kind == "number":
            return round(self.fill_value) if self.dot_thousands else self.fill_value
        example_by_kind = {"date": "2024-01-31", "clock": "12:00", "duration": "1h 30m"}
        if self.time_format:  # these parse identically under any format
            example_by_kind |= {"date": "2024-01-31T00:00:00", "clock": "12:00:00"}
        return example_by_kind.get(self.kind) or next(iter(self.categories), "")

    def _get_max_training_magnitude(self) -> float:
        return np.abs(self.inlier_range or 0).max()
