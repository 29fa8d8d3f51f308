"""The layers of a multilayer perceptron in two layouts: one network, or one per fold along a leading axis."""

import math
from typing import Protocol

import keras

from pipeline.config.schema import DenseModelConfig
from pipeline.data.dataset import DataInfo
from pipeline.serving.columns import BIN_COUNT
from pipeline.serving.embedding import TableEmbedding
from pipeline.serving.table import TableFeatures


class LayerBuilder(Protocol):
    """The layers that depend on the layout. Their inputs and outputs have the shape ([folds,] rows, units)."""

    def build_inputs(self, info: DataInfo) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        """Return the network's input, and that input flattened or embedded for the first dense layer."""

    def apply_dense(
        self, x: keras.KerasTensor, unit_count: int, name: str, regularizer: keras.Regularizer | None
    ) -> keras.KerasTensor:
        """Return the output for `x` of a new dense layer, initialized by `model.init`, with a kernel `regularizer`."""

    def apply_normalization(self, x: keras.KerasTensor, layer: keras.Layer) -> keras.KerasTensor:
        """Return `x` normalized by `layer`, with separate statistics for each unit of each fold."""


class SingleLayerBuilder:
    """The `LayerBuilder` of one network."""

    def __init__(self, model_config: DenseModelConfig) -> None:
        self.model_config = model_config

    def build_inputs(self, info: DataInfo) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        inputs = keras.Input(tuple(info.features.shape), name="features")
        return inputs, keras.layers.Flatten(name="flatten")(inputs) if len(info.features.shape) > 1 else inputs

    def apply_dense(
        self, x: keras.KerasTensor, unit_count: int, name: str, regularizer: keras.Regularizer | None
    ) -> keras.KerasTensor:
        initializer = {
            "glorot": keras.initializers.GlorotUniform,
            "he": keras.initializers.HeNormal,
            "normal": lambda: keras.initializers.RandomNormal(stddev=self.model_config.init_std),
        }[self.model_config.init]()
        options = {"kernel_initializer": initializer, "kernel_regularizer": regularizer, "name": name}
        return keras.layers.Dense(unit_count, **options)(x)

    def apply_normalization(self, x: keras.KerasTensor, layer: keras.Layer) -> keras.KerasTensor:
        return layer(x)


class StackedLayerBuilder:
    """The `LayerBuilder` of one network per cross-validation fold. A kernel has the shape (folds, inputs, outputs)."""

    def __init__(self, model_config: DenseModelConfig, fold_count: int) -> None:
        self.model_config, self.fold_count = model_config, fold_count

    def build_inputs(self, info: DataInfo) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        features = info.features
        x = inputs = keras.Input(batch_shape=(self.fold_count, None, *features.shape), name="features")
        if len(features.shape) > 1:
            x = keras.layers.Reshape((-1, math.prod(features.shape)), name="flatten")(x)
        if isinstance(features, TableFeatures) and features.uses_embeddings:
            vocabulary_sizes = [1 + len(column.categories) for column in features.embedded_categories]
            x = TableEmbedding(
                len(features.binned_numbers),
                BIN_COUNT,
                vocabulary_sizes,
                self.model_config.embedding,
                self.model_config.detail,
                name="embedding",
            )(x)
        return inputs, x

    def apply_dense(
        self, x: keras.KerasTensor, unit_count: int, name: str, regularizer: keras.Regularizer | None
    ) -> keras.KerasTensor:
        # Keras's Glorot and He initializers would include the fold axis in the fan-in.
        fan_in = x.shape[-1]
        if self.model_config.init == "glorot":
            limit = math.sqrt(6 / (fan_in + unit_count))
            initializer = keras.initializers.RandomUniform(-limit, limit)
        else:
            deviation = self.model_config.init_std if self.model_config.init == "normal" else math.sqrt(2 / fan_in)
            initializer = keras.initializers.RandomNormal(stddev=deviation)
        options = {"kernel_initializer": initializer, "kernel_regularizer": regularizer, "name": name}
        return keras.layers.EinsumDense("kri,kio->kro", (None, unit_count), bias_axes="ko", **options)(x)

    def apply_normalization(self, x: keras.KerasTensor, layer: keras.Layer) -> keras.KerasTensor:
        unit_count = x.shape[-1]
        concatenated = keras.ops.reshape(keras.ops.transpose(x, (1, 0, 2)), (-1, self.fold_count * unit_count))
        normalized = keras.ops.reshape(layer(concatenated), (-1, self.fold_count, unit_count))
        return keras.ops.transpose(normalized, (1, 0, 2))
