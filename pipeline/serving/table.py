"""Preprocessing of a whole table: matching its columns by name, and concatenating their encodings."""

import collections
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel

from . import cells
from .columns import BIN_COUNT, CATEGORY_EMBEDDING_DIM, Column
from .errors import InputError, suggest_name
from .stored_keys import STORED_MODEL_CONFIG

_MAX_BINNED_COLUMNS = 256  # with more non-categorical columns, numbers are scaled but not embedded


class TableFeatures(BaseModel, frozen=True):
    """The fitted preprocessing of a table.

    An encoded row has each column's inputs, then the embedding indices of `binned_numbers` and `embedded_categories`.
    """

    model_config = STORED_MODEL_CONFIG

    kind: Literal["table"] = "table"
    columns: list[Column]
    header: list[str]  # of the training file, so that a file without a header can be matched by position
    decimal: str  # the decimal mark: "point" or "comma"
    footer_row_counts: tuple[int, int] = (0, 0)  # rows skipped at the end of the training file, and of the test file
    uses_embeddings: bool = False
    subtotal_row_indices: list[int] = []  # rows skipped within the training file
    reader_version: int = 2  # data.reader in training, which also applies to the files passed to `predict`

    @property
    def shape(self) -> list[int]:
        """Return the shape of one encoded row, including its embedding indices."""
        return [sum(column.encoded_width for column in self.columns) + len(self._indexed_columns)]

    @property
    def binned_numbers(self) -> list[Column]:
        return [column for column in self.columns if column.bin_edges]

    @property
    def embedded_categories(self) -> list[Column]:
        return [column for column in self.columns if column.is_embedded]

    @property
    def _indexed_columns(self) -> list[Column]:
        """Return the columns that have an embedding index, in the order of those indices in an encoded row."""
        return self.binned_numbers + self.embedded_categories

    @property
    def feature_names(self) -> list[str]:
        """Return the column name of each input in an encoded row, excluding the embedding indices."""
        return [column.name for column in self.columns for _ in range(column.encoded_width)]

    def compute_embedding_size(self, numeric_embedding_dim: int) -> tuple[int, int]:
        """Return the embedding layer's output width and parameter count per fold, for `numeric_embedding_dim`."""
        numeric_count, categorical_columns = len(self.binned_numbers), self.embedded_categories
        output_width = (
            self.shape[0]
            + numeric_count * (numeric_embedding_dim - 1)
            + len(categorical_columns) * (CATEGORY_EMBEDDING_DIM - 1)
        )
        category_parameters = CATEGORY_EMBEDDING_DIM * sum(1 + len(column.categories) for column in categorical_columns)
        numeric_parameters = numeric_count * numeric_embedding_dim * (BIN_COUNT - 1)
        return output_width, numeric_parameters + category_parameters + output_width  # each output has a learnt scale

    def fit(self, parsed: pd.DataFrame, row_indices: np.ndarray, scale: str) -> TableFeatures:
        """Return a copy that is fitted to the training `row_indices` of `parsed`. `scale` is `data.scale`."""
        row_indices = np.sort(row_indices)
        columns = [column.fit(parsed[column.name].take(row_indices), scale) for column in self.columns]
        return self.model_copy(update={"columns": columns})

    def fit_embedding(self, parsed: pd.DataFrame, row_indices: np.ndarray, scale: str) -> TableFeatures:
        """Return these fitted features adapted to a network with embeddings. The parameters are those of `fit`."""
        row_indices = np.sort(row_indices)
        use_bins = sum(column.kind != "category" for column in self.columns) <= _MAX_BINNED_COLUMNS
        columns = [
            column.fit_embedding(parsed[column.name].take(row_indices), scale == "auto", use_bins)
            for column in self.columns
        ]
        return self.model_copy(update={"columns": columns, "uses_embeddings": True})

    def iter_column_slices(self) -> Iterator[tuple[Column, slice]]:
        """Yield each column with the slice of its inputs in an encoded row, excluding its embedding index."""
        start = 0
        for column in self.columns:
            yield column, slice(start, start + column.encoded_width)
            start += column.encoded_width

    def get_input_indices(self) -> dict[str, list[int]]:
        """Return, by column name, the indices of its inputs in an encoded row, with any embedding index last."""
        indices = {column.name: list(range(span.start, span.stop)) for column, span in self.iter_column_slices()}
        indexed_columns = self._indexed_columns
        for index, column in enumerate(indexed_columns, self.shape[0] - len(indexed_columns)):
            indices[column.name].append(index)
        return indices

    def match_columns(self, raw: pd.DataFrame) -> Iterator[tuple[Column, pd.Series]]:
        """Pair each of the model's columns with its cells in `raw`, as `find_column_indices` matches them."""
        indices = self.find_column_indices(raw.columns.tolist())
        return ((column, raw.iloc[:, index]) for column, index in zip(self.columns, indices, strict=True))

    def find_column_indices(self, header: list[Any]) -> list[int]:
        """Return the index in `header` of each of the model's columns, matched by normalized name or alias.

        Raises `InputError` if a column is missing or duplicated.
        """
        indices_by_key, column_indices = collections.defaultdict(list), []
        for index, name in enumerate(header):
            indices_by_key[cells.normalize_column_name(name)].append(index)
        for column in self.columns:
            keys = map(cells.normalize_column_name, [column.name, *column.aliases])
            matches = next((indices_by_key[key] for key in keys if key in indices_by_key), [])
            if not matches:
                raise InputError(f"The input has no column {column.name}.{suggest_name(column.name, map(str, header))}")
            if len(matches) > 1:
                raise InputError(f"The input has {len(matches)} columns named {column.name}. Remove or rename one.")
            column_indices += matches
        return column_indices

    def parse_rows(self, raw: pd.DataFrame, decimal: str) -> pd.DataFrame:
        """Return the model's columns of `raw`, parsed with the decimal mark `decimal`. See `Column.parse_cells`."""
        if not isinstance(raw, pd.DataFrame):
            names = ", ".join(column.name for column in self.columns)
            raise InputError(f"The model takes a pandas DataFrame with the columns {names}.")
        parsed = {column.name: column.parse_cells(values, decimal) for column, values in self.match_columns(raw)}
        return pd.DataFrame(parsed, raw.index, copy=False)

    def encode_rows(self, parsed: pd.DataFrame) -> np.ndarray:
        """Return the network inputs for `parsed`, the result of `parse_rows`, as float32 of shape (rows, *`shape`)."""
        encoded = np.zeros((len(parsed), *self.shape), np.float32, order="F")
        for column, span in self.iter_column_slices():
            column.encode_values(parsed[column.name], encoded[:, span])
        indexed_columns = self._indexed_columns
        for index, column in enumerate(indexed_columns, encoded.shape[1] - len(indexed_columns)):
            encoded[:, index] = column.compute_embedding_indices(parsed[column.name])
        return encoded

    def unscale_rows(self, encoded: np.ndarray) -> np.ndarray:
        """Return the `encoded` rows, which have no embedding indices, with each column's linear scaling inverted."""
        input_columns = [column for column in self.columns for _ in range(column.encoded_width)]
        return encoded * [column.divisor for column in input_columns] + [column.offset for column in input_columns]

    def build_example(self) -> pd.DataFrame:
        """Return one synthetic raw row, as an exported model's input example."""
        return pd.DataFrame({column.name: [column.build_example()] for column in self.columns})
