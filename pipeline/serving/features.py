"""Fitted preprocessing, which is stored as JSON and reused for prediction, and the scaling of array inputs."""

import math
from typing import Annotated, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field

from .array_checks import FeatureBounds, PixelRange
from .errors import InputError
from .stored_keys import STORED_MODEL_CONFIG
from .table import TableFeatures
from .target import Target

_CHUNK_CELLS = 4_000_000  # small enough that no step holds a second copy of a large data set


def chunk_row_indices(row_indices: np.ndarray, width: int) -> list[np.ndarray]:
    """Split `row_indices` into chunks of at most about `_CHUNK_CELLS` cells, for rows of `width` cells."""
    chunk_count = max(1, min(len(row_indices), math.ceil(len(row_indices) * width / _CHUNK_CELLS)))
    return np.array_split(row_indices, chunk_count)


def slice_rows(row_count: int, width: int) -> list[slice]:
    """Return the `chunk_row_indices` of all `row_count` rows as slices, which index an array without copying it."""
    return [slice(int(indices[0]), int(indices[-1]) + 1) for indices in chunk_row_indices(np.arange(row_count), width)]


def is_image(shape: list[int]) -> bool:
    """Return whether one example's `shape` is (height, width), or (height, width, channels) with 1, 3 or 4 channels."""
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))


class ArrayFeatures(BaseModel, frozen=True):
    """The fitted preprocessing of arrays and images: `(x - offset) / divisor`, after range checks."""

    model_config = STORED_MODEL_CONFIG

    kind: Literal["array"] = "array"
    shape: list[int]  # of one example
    dtype: str
    scale: str
    offset: list[float]  # shaped like `divisor`, or a flattened mean image
    divisor: list[float]  # one number, or one per index of the last axis
    bit_depth: int = 8  # of pixels that are read from image files
    # Each default below reproduces the behaviour of stored models that lack the field.
    background_level: int | None = None  # the grey level under transparent pixels; None: white, no visibility check
    bounds: FeatureBounds | None = None
    pixel_range: PixelRange | None = None  # a row on another scale is rejected

    @property
    def feature_names(self) -> list[str]:
        return [f"feature {index}" for index in range(math.prod(self.shape))]

    def encode_rows(self, raw: np.ndarray | pd.DataFrame) -> np.ndarray:
        """Return the examples in `raw`, which may be flattened, as scaled float32 of shape (rows, *`shape`).

        Raises `InputError` if `raw` is not numeric, has another shape, or has pixels on another scale.
        """
        x = np.asarray(raw)
        flat_shape = (math.prod(self.shape),)
        if (
            x.dtype.kind not in "buif"
            or not x.ndim
            or (_squeeze_shape(x.shape[1:]) not in (_squeeze_shape(self.shape), _squeeze_shape(flat_shape)))
        ):
            raise InputError(
                f"The input is {x.dtype} of shape {x.shape}; the model takes numbers of shape {('rows', *self.shape)}."
            )
        x = x.reshape(len(x), *self.shape)
        if self.pixel_range and len(x) and (mismatches := self.pixel_range.find_mismatches(x)).any():
            raise InputError(f"An input row {self.pixel_range.describe_mismatch(x[mismatches.argmax()])}")
        if self.bounds:
            x = self.bounds.clip_outliers(x)
        # Use float32 if it represents the training dtype exactly, so that the result is independent of `raw`'s dtype.
        dtype = np.result_type(self.dtype, np.float32)
        offset, divisor = (
            np.resize(np.array(values, dtype), flat_shape).reshape(self.shape) for values in (self.offset, self.divisor)
        )
        encoded = np.subtract(x, offset, dtype=dtype)
        encoded /= divisor
        return encoded.astype(np.float32, copy=False)

    def unscale_rows(self, encoded: np.ndarray) -> np.ndarray:
        """Return the `encoded` rows in their original units, inverting the scaling of `encode_rows`."""
        offset = np.reshape(self.offset, self.shape if len(self.offset) > len(self.divisor) else -1)
        return encoded * np.array(self.divisor) + offset

    def build_example(self) -> np.ndarray:
        """Return one row of zeros, as an exported model's input example."""
        return np.zeros((1, *self.shape), self.dtype)


def _squeeze_shape(shape: tuple[int, ...] | list[int]) -> list[int]:
    return [size for size in shape if size != 1]


class Preprocessing(BaseModel, frozen=True):
    """The content of preprocessing.json: the fitted encodings of a model's inputs and of its target."""

    model_config = STORED_MODEL_CONFIG

    features: Annotated[ArrayFeatures | TableFeatures, Field(discriminator="kind")]
    target: Target
