"""The multilayer perceptron: its shapes, initializers, activations and embeddings, and what it can represent."""

import typing

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from pipeline.config.schema import Activation
from pipeline.evaluation.result import Evaluation
from pipeline.models.builder import build_model
from pipeline.models.hidden_kernels import get_matrix_shape
from pipeline.serving.predictor import Predictor
from pipeline.stages.evaluate import compute_decision_regions
from pipeline.training.trainer_cache import get_compiled_trainer
from tests.support import load_split_array, prepare_config_and_dataset
from tests.training.support import execute_test_run, write_table


def build_digits_model(store_directory, *overrides):
    config, dataset = prepare_config_and_dataset(store_directory, *overrides)
    return build_model(config, dataset.info)


@pytest.mark.parametrize(
    ("overrides", "expected_shapes"),
    [
        (["model.width=256", "model.depth=2", "model.taper=0.5"], [(64, 256), (256, 128), (128, 10)]),
        (["model.depth=0"], [(64, 10)]),
    ],
)
def test_width_depth_and_taper_determine_the_kernel_shapes(module_store, overrides, expected_shapes):
    kernels = build_digits_model(module_store, *overrides).get_weights()[::2]
    assert [kernel.shape for kernel in kernels] == expected_shapes


@pytest.mark.parametrize(
    ("init", "expected_deviation"), [("glorot", (2 / 576) ** 0.5), ("he", (2 / 64) ** 0.5), ("normal", 0.1)]
)
def test_initializer_has_its_standard_deviation(module_store, init, expected_deviation):
    model = build_digits_model(module_store, f"model.init={init}", "model.init_std=0.1", "model.width=512")
    kernel, bias, *_ = model.get_weights()
    assert kernel.std() == pytest.approx(expected_deviation, rel=0.03)
    assert not bias.any()


def test_only_hidden_kernels_are_marked_for_muon(module_store):
    model = build_digits_model(module_store, "optimizer=muon", "model.width=8", "model.depth=2", "data.folds=2")
    matrix_shapes = [get_matrix_shape(variable) for variable in model.trainable_variables]
    assert matrix_shapes == [(2, 64, 8), None, (2, 8, 8), None, None, None]


def test_schema_offers_every_keras_activation():
    keras_names = {name for name in dir(keras.activations) if name[0] != "_"} - {"get", "serialize", "deserialize"}
    assert keras_names - set(typing.get_args(Activation)) == {"threshold"}  # which has no default arguments
    assert set(typing.get_args(Activation)) <= keras_names


def test_glu_gates_one_half_of_a_layer_by_the_other(module_store):
    config, dataset = prepare_config_and_dataset(module_store, "model.width=8", "model.activation=glu")
    model, x = get_compiled_trainer(config, dataset).inference_model, load_split_array(dataset, "x", "test")
    hidden = keras.activations.glu(model.get_layer("hidden_1")(x.reshape(-1, 64)))
    np.testing.assert_allclose(model(x), tf.nn.softmax(model.get_layer("output")(hidden)), rtol=1e-5)


def test_embeddings_learn_a_spike_in_a_number_and_a_high_cardinality_column(tmp_path):
    generator = np.random.default_rng(0)
    gains, shop_codes = generator.integers(0, 60, 6000), generator.integers(0, 400, 6000)
    y = 5 * np.isin(gains, [17, 40]) + generator.normal(size=400)[shop_codes] + generator.normal(0, 0.1, 6000)
    frame = pd.DataFrame({"gain": gains, "shop": [f"s{code}" for code in shop_codes], "y": y})
    record, run_directory, _ = execute_test_run(tmp_path, *write_table(tmp_path, frame))
    assert record.get_score("test", "r2") > 0.9
    assert np.abs(Predictor(run_directory).predict(frame)["prediction"] - y).mean() < 0.4


def test_circles_need_a_hidden_layer(module_store):
    linear_run = execute_test_run(module_store, "data=circles", "model.depth=0")
    hidden_run = execute_test_run(module_store, "data=circles")
    assert linear_run.record.get_score("test", "accuracy") < 0.65
    assert hidden_run.record.get_score("test", "accuracy") > 0.97
    regions = np.load(hidden_run.directory / "samples.npz")["regions"]
    assert (regions[60, 60], regions[0, 0]) == (1, 0)
    assert Evaluation.from_directory(hidden_run.directory).trivial_baseline_scores == {"accuracy": 0.5}


def test_three_relu_units_enclose_a_triangle(module_store):
    config, dataset = prepare_config_and_dataset(module_store, "data=circles", "model.width=3")
    model = get_compiled_trainer(config, dataset).inference_model
    # Each unit is positive outside one side: y > x, x + y > 12, y < 1.
    model.set_weights([np.array([[-1, 1, 0], [1, 1, -1]]), np.array([0, -12, 1]), -np.ones((3, 1)), np.array([0.5])])
    regions = compute_decision_regions(
        lambda grid: dataset.info.target.expand_binary_outputs(model(grid).numpy()), np.arange(13), np.arange(7)
    )
    assert regions.sum() == 36
    assert regions[1].tolist() == [0, *[1] * 11, 0]
