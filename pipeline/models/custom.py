"""A custom model: the Keras model that the user's function `model._target_` returns."""

import functools
import math
from typing import TYPE_CHECKING, Any

from pipeline.config import custom_code
from pipeline.config.schema import CustomModelConfig, RunConfig
from pipeline.config.training_overrides import find_model_override, require_no_override
from pipeline.errors import InputError
from pipeline.models.shapes import count_output_units

if TYPE_CHECKING:
    import keras

    from pipeline.data.dataset import DataInfo, Dataset


class CustomArchitecture:
    """The `Architecture` of a model whose layers are unknown until it is built."""

    supports_xla = supports_bfloat16 = False
    supports_calibration = False  # its output layer is not known
    supports_trainer_reuse = False  # its layers may hold state outside their variables
    needs_autograph = True

    def __init__(self, model_config: CustomModelConfig) -> None:
        self.model_config = model_config

    def resolve_auto_values(self, info: DataInfo) -> dict[str, Any]:
        return {}

    def count_parameters(self, info: DataInfo) -> int:
        """Return the count of a linear model, since the true one needs TensorFlow."""
        output_count = count_output_units(self.model_config, info.target)
        return info.fold_count * (math.prod(info.features.shape) + 1) * output_count

    def build_network(self, config: RunConfig, info: DataInfo, *, is_trial_rerun: bool = False) -> keras.Model:
        import keras

        from pipeline.models.keras_private import reset_uids
        from pipeline.models.stacked_folds import stack_fold_models

        keras.utils.set_random_seed(config.seed)
        reset_uids()  # or default layer names would be numbered on from earlier runs
        input_shape, output_count = tuple(info.features.shape), count_output_units(self.model_config, info.target)
        allow_overrides = is_trial_rerun or custom_code.is_legacy_config(config.data.reader)
        build_fold = functools.partial(self._build_fold_network, input_shape, output_count, allow_overrides)
        return stack_fold_models(build_fold, info.fold_count, input_shape) if info.has_fold_axis else build_fold()

    def _build_fold_network(
        self, input_shape: tuple[int, ...], output_count: int, allow_overrides: bool
    ) -> keras.Model:
        """Call the user's function, and return its model with defined inputs. Raise InputError unless it gives logits.

        With `allow_overrides`, a model that is compiled or overrides a training method is accepted.
        """
        import keras

        from pipeline.models.activations import get_activation_name

        target, arguments = self.model_config.target, self.model_config.model_extra or {}
        network = custom_code.import_target(target)(input_shape=input_shape, outputs=output_count, **arguments)
        if not isinstance(network, keras.Model):
            raise InputError(f"{target} returned {type(network).__name__}, not a keras.Model.")
        if not allow_overrides:
            require_no_override(target, find_model_override(network))
        inputs = keras.Input(input_shape, name="features")
        logits = network(inputs)
        if tuple(logits.shape) != (None, output_count):
            raise InputError(f"{target} gives outputs of shape {logits.shape}; expected (None, {output_count}).")
        last_layer = network.layers[-1] if network.layers else None
        if isinstance(last_layer, keras.layers.Softmax) or get_activation_name(last_layer) in ("softmax", "sigmoid"):
            raise InputError(f"{target} must return logits: remove its last activation, which model.head adds.")
        return network if getattr(network, "inputs", None) else keras.Model(inputs, logits)

    def has_fitted_weights(self) -> bool:
        return False

    def fit_frozen_weights(self, network: keras.Model, dataset: Dataset) -> None:
        """Do nothing: the user's function sets all weights."""

    def scale_logits(self, network: keras.Model, weights: list[Any], factor: float) -> list[Any]:
        raise NotImplementedError("A custom model does not support train.calibrate.")

    def find_muon_kernels(self, network: keras.Model, info: DataInfo) -> list[tuple[keras.Variable, tuple[int, ...]]]:
        from pipeline.models.hidden_kernels import trace_hidden_kernels

        fold_axis = [info.fold_count] if info.has_fold_axis else []
        return trace_hidden_kernels(network, [*fold_axis, None, *info.features.shape])

    def select_bfloat16_layers(self, network: keras.Model) -> list[keras.Layer]:
        """Return the Dense, EinsumDense and Conv1D/2D layers but each nested model's last. Others may pass on codes."""
        import keras

        product_types = (keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Conv1D, keras.layers.Conv2D)
        layers = [layer for layer in network.layers[:-1] if isinstance(layer, product_types)]
        for layer in network.layers:
            if isinstance(layer, keras.Model):
                layers += self.select_bfloat16_layers(layer)
        return layers
