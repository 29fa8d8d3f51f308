"""Custom models: which are rejected, their layer names, and which of their kernels Muon orthogonalizes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from pipeline.config.compose import ConfigRequest
from pipeline.config.schema import CustomModelConfig
from pipeline.config.training_overrides import find_source_override
from pipeline.errors import InputError
from pipeline.models.builder import build_model
from pipeline.models.hidden_kernels import get_matrix_shape
from pipeline.training.optimizers import build_optimizer
from tests.support import USER_CONF_DIRECTORY, prepare_config_and_dataset


@pytest.fixture(scope="module")
def build_custom_model(module_store):
    """Return a function that builds a model of this module for digits, as a worker does, and returns its config too."""
    overrides = ("optimizer=muon", "optimizer.weight_decay=0")
    prepared = {count: prepare_config_and_dataset(module_store, *overrides, f"data.folds={count}") for count in (1, 2)}

    def build_from_function(function, fold_count=1, is_trial_rerun=False, **data_keys):
        config, dataset = prepared[fold_count]
        head_keys = config.model.model_dump(include={"head", "loss", "label_smoothing"})
        model_config = CustomModelConfig(_target_=f"{__name__}.{function.__name__}", source_sha256="", **head_keys)
        config = config.model_copy(update={"model": model_config}).replace_keys(data=data_keys)
        return build_model(config, dataset.info, is_trial_rerun=is_trial_rerun), config

    return build_from_function


class CustomStepModel(keras.Sequential):
    def train_step(self, data):
        return {}


class CustomLossModel(keras.Sequential):
    def compute_loss(self, *args, **kwargs):
        return 0.0


class InheritedLossModel(CustomLossModel):
    pass


def build_linear(input_shape, outputs, model_class=keras.Sequential):
    return model_class([keras.Input(input_shape), layers.Flatten(), layers.Dense(outputs)])


def build_compiled(input_shape, outputs):
    model = build_linear(input_shape, outputs)
    model.compile("sgd", "hinge")
    return model


def build_compiled_indirectly(input_shape, outputs):
    return build_compiled(input_shape, outputs)


def build_custom_step(input_shape, outputs):
    return CustomStepModel([keras.Input(input_shape), layers.Flatten(), layers.Dense(outputs)])


def build_inherited_loss(input_shape, outputs):
    return build_linear(input_shape, outputs, InheritedLossModel)


def build_patched_step(input_shape, outputs):
    model = build_linear(input_shape, outputs)
    model.train_step = lambda data: {}
    return model


def build_on_compiled_backbone(input_shape, outputs, is_compiled=False):
    model = build_linear(input_shape, 4)
    model.compile("sgd", "mse")
    model = keras.Sequential([keras.Input(input_shape), model, layers.Dense(outputs)])
    if is_compiled:
        model.compile("sgd", "hinge")
    return model


@pytest.mark.parametrize(
    ("function", "cause", "is_evident_in_source"),
    [
        (build_compiled, "is compiled", True),
        (build_compiled_indirectly, "is compiled", False),
        (build_custom_step, "overrides train_step", True),
        (build_inherited_loss, "overrides compute_loss", False),
        (build_patched_step, "overrides train_step", False),
    ],
)
def test_training_overrides_are_rejected(build_custom_model, function, cause, is_evident_in_source):
    with pytest.raises(InputError, match=f"{cause}.*model.loss, optimizer="):
        build_custom_model(function)
    assert find_source_override(function) == (cause if is_evident_in_source else None)


def test_compiled_backbone_is_accepted(build_custom_model):
    assert find_source_override(build_on_compiled_backbone) is None
    assert build_custom_model(build_on_compiled_backbone)


def test_compiled_model_of_an_earlier_release_still_builds(build_custom_model):
    assert build_custom_model(build_compiled, reader=2)
    # A resumed sweep can have the current reader, and `confirm` then repeats its older trials under that reader.
    assert build_custom_model(build_compiled, is_trial_rerun=True)


@pytest.mark.slow  # a subprocess imports Keras
def test_compiled_model_is_rejected_when_the_config_is_composed():
    request = ConfigRequest.from_overrides(["model._target_=user_models.build_compiled"], USER_CONF_DIRECTORY)
    with pytest.raises(InputError, match=r"is compiled.*model\.loss"):
        request.compose_config()


def test_default_layer_names_are_equal_in_every_run(build_custom_model):
    first_names, second_names = ([layer.name for layer in build_custom_model(build_linear)[0].layers] for _ in range(2))
    assert "dense" in first_names
    assert first_names == second_names


class SubclassedModel(keras.Model):
    """Its output layer is created first, and has the name of an MLP's hidden layer."""

    def __init__(self, outputs):
        super().__init__()
        self.last, self.first = layers.Dense(outputs, name="hidden_1"), layers.Dense(outputs, "relu", name="first")

    def call(self, x):
        return self.last(self.first(keras.ops.reshape(x, (keras.ops.shape(x)[0], 64))))


def build_subclassed(input_shape, outputs):
    return SubclassedModel(outputs)


def build_wide_and_deep(input_shape, outputs):
    x = layers.Flatten()(inputs := keras.Input(input_shape))
    deep = keras.Sequential([layers.Dense(6, "relu", name="first"), layers.LayerNormalization()])(x)
    deep += layers.Dense(6, name="residual")(deep)
    return keras.Model(inputs, layers.Dense(outputs)(deep) + layers.Dense(outputs)(x))


def build_convolutional(input_shape, outputs):
    backbone = [layers.Embedding(17, 2), layers.Conv2D(4, 3, name="first"), layers.GlobalAveragePooling2D()]
    return keras.Sequential([keras.Input(input_shape), *backbone, layers.Dense(outputs)])


def build_recurrent(input_shape, outputs):
    return keras.Sequential([keras.Input(input_shape), layers.GRU(4), layers.Dense(outputs)])


@pytest.mark.parametrize(
    ("function", "fold_count", "expected_paths"),
    [
        (build_linear, 1, []),
        (build_linear, 2, []),
        (build_subclassed, 1, ["first/kernel"]),
        (build_subclassed, 2, ["first/kernel"] * 2),
        (build_wide_and_deep, 1, ["first/kernel", "residual/kernel"]),
        (build_convolutional, 1, ["first/kernel"]),
        (build_recurrent, 1, ["gru_cell/kernel", "gru_cell/recurrent_kernel"]),
        (build_recurrent, 2, ["gru_cell/kernel", "gru_cell/recurrent_kernel"] * 2),
    ],
)
def test_hidden_kernels_are_marked_for_muon(build_custom_model, function, fold_count, expected_paths):
    model, _ = build_custom_model(function, fold_count)
    kernels = [variable for variable in model.trainable_variables if get_matrix_shape(variable)]
    assert ["/".join(kernel.path.split("/")[-2:]) for kernel in kernels] == expected_paths


def test_muon_orthogonalizes_the_update_of_a_hidden_kernel(build_custom_model):
    model, config = build_custom_model(build_convolutional)
    (optimizer := build_optimizer(config.optimizer)).build(variables := model.trainable_variables)
    generator, initial_values = np.random.default_rng(0), [variable.numpy() for variable in variables]
    gradients = [generator.normal(size=variable.shape).astype("float32") for variable in variables]
    optimizer.apply(list(map(tf.constant, gradients)), variables)
    left, _, right = np.linalg.svd(gradients[1].reshape(18, 4), full_matrices=False)
    assert np.corrcoef((initial_values[1] - variables[1].numpy()).ravel(), (left @ right).ravel())[0, 1] > 0.97
    # The output kernel gets Adam's first step: the learning rate times the gradient's sign.
    expected_update = config.optimizer.learning_rate * np.sign(gradients[3])
    np.testing.assert_allclose(initial_values[3] - variables[3].numpy(), expected_update, rtol=1e-2)
