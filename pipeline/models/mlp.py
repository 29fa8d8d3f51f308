"""The multilayer perceptron (MLP) of `model=dense` and `model=table`."""

import itertools
import math
import random
from typing import TYPE_CHECKING, Any

from pipeline.config.schema import DenseModelConfig, RunConfig
from pipeline.models.shapes import count_output_units
from pipeline.models.whitening import count_whitening_components, fit_whitening_weights

if TYPE_CHECKING:
    import keras

    from pipeline.data.dataset import DataInfo, Dataset
    from pipeline.models.dense_layers import LayerBuilder

# Saved models and reports contain these layer names.
_WHITENING_LAYER_NAME, _HIDDEN_LAYER_PREFIX, _OUTPUT_LAYER_NAME = "whitening", "hidden_", "output"
# Keras's default of 0.99 lags hundreds of steps behind, which is several epochs of a small data set.
_BATCH_NORM_MOMENTUM = 0.9


class MLPArchitecture:
    """The `Architecture` of optional embeddings or whitening, `model.depth` hidden layers, and an output layer."""

    supports_xla = supports_bfloat16 = supports_calibration = supports_trainer_reuse = True
    needs_autograph = False

    def __init__(self, model_config: DenseModelConfig) -> None:
        self.model_config = model_config

    def resolve_auto_values(self, info: DataInfo) -> dict[str, Any]:
        requested = self.model_config.whiten
        return {"whiten": count_whitening_components(requested, info)} if requested else {}

    def count_parameters(self, info: DataInfo) -> int:
        model_config, hidden_widths = self.model_config, self.model_config.get_hidden_widths()
        input_count, embedding_count, whitening_count = math.prod(info.features.shape), 0, 0
        if info.features.kind == "table" and info.features.uses_embeddings:
            input_count, embedding_count = info.features.compute_embedding_size(model_config.embedding)
        if component_count := count_whitening_components(model_config.whiten, info):
            whitening_count, input_count = (input_count + 1) * component_count, component_count  # shared by all folds
        widths = [input_count, *hidden_widths, count_output_units(model_config, info.target)]
        dense_count = sum((fan_in + 1) * fan_out for fan_in, fan_out in itertools.pairwise(widths))
        batch_norm_count = 4 * sum(hidden_widths) * model_config.batch_norm
        return whitening_count + info.fold_count * (embedding_count + batch_norm_count + dense_count)

    def build_network(self, config: RunConfig, info: DataInfo, *, is_trial_rerun: bool = False) -> keras.Model:
        import keras

        from pipeline.models.dense_layers import SingleLayerBuilder, StackedLayerBuilder

        # Keras's initializers and dropout draw their seeds here. Seeding TensorFlow too would clear its kernel cache.
        random.seed(config.seed)
        model_config, l1, l2 = self.model_config, self.model_config.l1, self.model_config.l2
        regularizer = keras.regularizers.L1L2(l1, l2) if l1 or l2 else None
        builder: LayerBuilder = SingleLayerBuilder(model_config)
        if info.has_fold_axis:
            builder = StackedLayerBuilder(model_config, info.fold_count)

        inputs, x = builder.build_inputs(info)
        if model_config.whiten:  # `fit_frozen_weights` assigns its weights
            options = {"kernel_initializer": "zeros", "trainable": False, "name": _WHITENING_LAYER_NAME}
            x = keras.layers.Dense(model_config.whiten, **options)(x)
        if model_config.input_dropout:
            x = keras.layers.Dropout(model_config.input_dropout, name="input_dropout")(x)
        for layer_number, width in enumerate(model_config.get_hidden_widths(), 1):
            x = builder.apply_dense(x, width, f"{_HIDDEN_LAYER_PREFIX}{layer_number}", regularizer)
            if model_config.batch_norm:
                name = f"batch_norm_{layer_number}"
                normalization = keras.layers.BatchNormalization(momentum=_BATCH_NORM_MOMENTUM, name=name)
                x = builder.apply_normalization(x, normalization)
            x = self._apply_activation(x, width, layer_number)
            if model_config.dropout:
                x = keras.layers.Dropout(model_config.dropout, name=f"dropout_{layer_number}")(x)
        logits = builder.apply_dense(x, count_output_units(model_config, info.target), _OUTPUT_LAYER_NAME, regularizer)
        return keras.Model(inputs, logits, name="dense")

    def _apply_activation(self, x: keras.KerasTensor, width: int, layer_number: int) -> keras.KerasTensor:
        """Return `model.activation` of `x`, the output of the hidden layer `layer_number`, which has `width` units."""
        import keras

        activation = self.model_config.activation
        if activation == "leaky_relu":
            return keras.layers.LeakyReLU(self.model_config.slope, name=f"leaky_relu_{layer_number}")(x)
        if activation == "glu":
            # Keras's Activation layer misreports the halved width. The halves of an odd width share its middle unit.
            half_width = (width + 1) // 2
            return x[..., :half_width] * keras.ops.sigmoid(x[..., -half_width:])
        return keras.layers.Activation(activation, name=f"{activation}_{layer_number}")(x)

    def has_fitted_weights(self) -> bool:
        return bool(self.model_config.whiten)

    def fit_frozen_weights(self, network: keras.Model, dataset: Dataset) -> None:
        if self.model_config.whiten:
            weights = fit_whitening_weights(dataset, int(self.model_config.whiten))
            network.get_layer(_WHITENING_LAYER_NAME).set_weights(weights)

    def scale_logits(self, network: keras.Model, weights: list[Any], factor: float) -> list[Any]:
        # The factor is folded into the output layer, so the saved model needs no further operation.
        output_ids = {id(variable) for variable in network.get_layer(_OUTPUT_LAYER_NAME).weights}
        variables = network.trainable_variables + network.non_trainable_variables
        return [
            value * factor if id(variable) in output_ids else value
            for variable, value in zip(variables, weights, strict=True)
        ]

    def find_muon_kernels(self, network: keras.Model, info: DataInfo) -> list[tuple[keras.Variable, tuple[int, ...]]]:
        hidden_layers = [layer for layer in network.layers if layer.name.startswith(_HIDDEN_LAYER_PREFIX)]
        return [(layer.kernel, tuple(layer.kernel.shape)) for layer in hidden_layers]

    def select_bfloat16_layers(self, network: keras.Model) -> list[keras.Layer]:
        from pipeline.serving.embedding import TableEmbedding

        return [layer for layer in network.layers[:-1] if not isinstance(layer, TableEmbedding)]
