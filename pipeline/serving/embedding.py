"""Numeric and categorical embeddings: the first layer of a network for tables.

Saved models store this module's name, the class name and the config keys. Import it before loading one.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from .columns import CATEGORY_EMBEDDING_DIM

# Adam updates every weight by about the same step size, so these factors act as learning rate multipliers.
_CURVE_MULTIPLIER, _CATEGORY_MULTIPLIER, _SCALE_MULTIPLIER = 1.0, 3.0, 10.0


@keras.saving.register_keras_serializable("densesweep")
class TableEmbedding(keras.layers.Layer):
    """Replaces the embedding indices that end each row by their vectors, and multiplies each output by a learnt scale.

    The input has shape (folds, rows, inputs). A row ends with `numbers` bin indices below `bins`, then one code per
    entry of `categories`, which lists the vocabulary sizes. Each fold has separate weights.

    A number's vector is the value of `width` learnt curves at its bin. A curve is a sum of cosines whose amplitudes
    decay above the frequency `detail`, so it is smooth unless the data requires a step or a spike.
    """

    def __init__(
        self, numbers: int, bins: int, categories: list[int], width: int, detail: float, **layer_options: Any
    ) -> None:
        super().__init__(**layer_options)
        self.numbers, self.bins, self.categories, self.width, self.detail = numbers, bins, categories, width, detail

    def build(self, input_shape: tuple[int, ...]) -> None:
        """Create the weights: cosine coefficients (`curves`), category `vectors` and output `scales`."""
        self.fold_count, self.passthrough_width = input_shape[0], input_shape[-1] - self.numbers - len(self.categories)
        if self.numbers and self.width:
            frequencies = np.arange(1, self.bins)
            amplitudes = 1 / np.hypot(1, frequencies / self.detail)
            cosines = np.cos(np.pi * np.outer((np.arange(self.bins) + 0.5) / self.bins, frequencies))
            self._basis = (_CURVE_MULTIPLIER * cosines * amplitudes / np.linalg.norm(amplitudes)).astype("float32")
            shape = (self.bins - 1, self.fold_count * self.numbers * self.width)
            self.curves = self.add_weight(shape, keras.initializers.RandomNormal(stddev=0.03), name="curves")
        if self.categories:
            shape = (self.fold_count * sum(self.categories), CATEGORY_EMBEDDING_DIM)
            self.vectors = self.add_weight(shape, keras.initializers.RandomNormal(stddev=0.01), name="vectors")
        output_width = self.compute_output_shape(input_shape)[-1]
        self.scales = self.add_weight((self.fold_count, 1, output_width), "zeros", name="scales")

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        passthrough_width = input_shape[-1] - self.numbers - len(self.categories)
        embedded_width = self.numbers * self.width + len(self.categories) * CATEGORY_EMBEDDING_DIM
        return *input_shape[:-1], passthrough_width + embedded_width

    def call(self, x: Any) -> Any:
        outputs, folds = [x[..., : self.passthrough_width]], np.arange(self.fold_count, dtype="int32")[:, None, None]
        indices = ops.cast(x[..., self.passthrough_width :], "int32")
        if self.numbers and self.width:
            # The table has one row per bin, fold and column, in that order.
            table = ops.reshape(ops.matmul(self._basis, self.curves), (-1, self.width))
            offsets = folds * self.numbers + np.arange(self.numbers, dtype="int32")
            table_rows = indices[..., : self.numbers] * (self.fold_count * self.numbers) + offsets
            outputs.append(self._gather_vectors(table, table_rows))
        if self.categories:
            offsets = folds * sum(self.categories) + np.cumsum([0, *self.categories[:-1]], dtype="int32")
            table = _CATEGORY_MULTIPLIER * self.vectors
            outputs.append(self._gather_vectors(table, indices[..., self.numbers :] + offsets))
        return ops.concatenate(outputs, -1) * (1 + _SCALE_MULTIPLIER * self.scales)

    def _gather_vectors(self, table: Any, indices: Any) -> Any:
        """Return the rows of `table` at `indices` (folds, rows, columns), with shape (folds, rows, columns * dim)."""
        import tensorflow as tf  # Keras's `take` would first normalize negative indices, in several passes

        return tf.reshape(tf.gather(table, indices), (self.fold_count, -1, indices.shape[-1] * table.shape[-1]))

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments by name, which Keras stores in model.keras to rebuild the layer."""
        config_keys = ("numbers", "bins", "categories", "width", "detail")
        return super().get_config() | {key: getattr(self, key) for key in config_keys}
