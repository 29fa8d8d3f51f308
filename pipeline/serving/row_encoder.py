"""Low-latency encoding of a single table row, for online serving. pandas would take milliseconds per cell."""

import sys
from numbers import Real

import numpy as np
import pandas as pd

from .columns import BIN_COUNT, Column
from .scaling import Scaling
from .table import TableFeatures

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MAX_CACHE_BYTES = 16 * 2**20
_ENTRY_OVERHEAD_BYTES = 400  # the key's tuple, the array's headers and the dict's slot


class _NumericEncoder:
    """A vectorized encoder of plain numeric `columns`. `input_indices` maps their names to indices in a row."""

    def __init__(self, columns: list[Column], input_indices: dict[str, np.ndarray]) -> None:
        self.scaling = Scaling(*np.reshape([column.scaling for column in columns], (-1, len(Scaling._fields))).T)
        bin_edges = [column.bin_edges or [0] * (BIN_COUNT - 1) for column in columns]
        self.bin_edges = np.reshape(bin_edges, (-1, BIN_COUNT - 1))
        # A number has up to four inputs: its scaled value, outlier sign, missing indicator and bin index.
        input_mask = [
            (True, column.has_outliers, column.has_missing_indicator, column.has_embedding_index) for column in columns
        ]
        self.input_mask = np.array(input_mask, bool).reshape(-1, 4)
        self.input_indices = np.array([index for column in columns for index in input_indices[column.name]], int)

    def encode_values(self, values: np.ndarray, out: np.ndarray) -> None:
        """Write the inputs for `values`, one number per column, into the encoded row `out`."""
        _, outlier_signs, scaled = self.scaling.scale_values(values)
        is_missing = np.isnan(values)
        bins = (self.bin_edges < np.where(is_missing, self.scaling.fill_value, values)[:, None]).sum(1)
        out[self.input_indices] = np.stack([scaled, outlier_signs, is_missing, bins], 1)[self.input_mask]


class RowEncoder:
    """Encodes one row exactly as `features` does, with plain numbers vectorized and other cells' encodings cached."""

    def __init__(self, features: TableFeatures) -> None:
        self.features, self.encoded_width = features, features.shape[0]
        self.input_indices = {name: np.array(indices, int) for name, indices in features.get_input_indices().items()}
        self.is_plain_number = np.array([column.is_plain_number for column in features.columns])
        numeric_columns = [column for column in features.columns if column.is_plain_number]
        self.numeric_encoder = _NumericEncoder(numeric_columns, self.input_indices)
        # The last header, and the index in it of each of the model's columns.
        self.cached_header_indices: tuple[list[object], list[int]] = [], []
        self.cache: dict[tuple[str, str], np.ndarray] = {}  # by column name and the cell's repr
        self.cache_bytes = 0

    def encode_row(self, raw: pd.DataFrame) -> np.ndarray:
        """Return the one-row frame `raw` as float32 of shape (1, `encoded_width`). Raises `InputError` if invalid."""
        cached_header, column_indices = self.cached_header_indices
        if cached_header != (header := raw.columns.tolist()):
            self.cached_header_indices = header, (column_indices := self.features.find_column_indices(header))
        cells, encoded = raw.to_numpy(object)[0][column_indices], np.zeros((1, self.encoded_width), np.float32)
        is_number = [isinstance(cell, Real) and not abs(float(cell)) > _FLOAT32_MAX for cell in cells]
        is_parsed = self.is_plain_number & is_number
        numbers = np.where(is_parsed, cells, np.nan)[self.is_plain_number].astype(np.float64)
        self.numeric_encoder.encode_values(numbers, encoded[0])
        for index in np.flatnonzero(~is_parsed):
            column = self.features.columns[index]
            if (inputs := self.cache.get(key := (column.name, repr(cells[index])))) is None:
                parsed = column.parse_cells(raw.iloc[:, column_indices[index]], self.features.decimal)
                inputs = _encode_cell(column, parsed)
                if pd.api.types.is_scalar(cells[index]):  # an array's repr omits digits and elements
                    self._cache_inputs(key, inputs)
            encoded[0, self.input_indices[column.name]] = inputs
        return encoded

    def _cache_inputs(self, key: tuple[str, str], inputs: np.ndarray) -> None:
        """Cache `inputs` under `key`. A full cache is cleared first, so that values which never recur are evicted."""
        entry_bytes = sys.getsizeof(key[1]) + inputs.nbytes + _ENTRY_OVERHEAD_BYTES
        if entry_bytes > _MAX_CACHE_BYTES:
            return
        if self.cache_bytes + entry_bytes > _MAX_CACHE_BYTES:
            self.cache, self.cache_bytes = {}, 0
        self.cache[key] = inputs
        self.cache_bytes += entry_bytes


def _encode_cell(column: Column, parsed: np.ndarray | pd.Categorical) -> np.ndarray:
    """Return the inputs of `column` for the single value in `parsed`, followed by its embedding index if it has one."""
    inputs = np.zeros((1, column.encoded_width + column.has_embedding_index), np.float32)
    column.encode_values(parsed, inputs[:, : column.encoded_width])
    if column.has_embedding_index:
        inputs[:, -1] = column.compute_embedding_indices(parsed)
    return inputs[0]
