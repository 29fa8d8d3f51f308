"""Every network that the schema allows converts to ONNX. The networks are untrained."""

from typing import get_args

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from pipeline.config.schema import Activation, EnsembleMemberConfig
from pipeline.models.onnx_conversion import convert_function, convert_run
from pipeline.serving.features import Preprocessing
from pipeline.serving.onnx_runtime import create_onnx_runner
from pipeline.serving.predictor import Predictor
from pipeline.store.conversion_status import should_convert_to_onnx
from pipeline.system.files import write_checksums
from pipeline.training.trained_model import TrainedEnsemble
from pipeline.training.trainer_cache import get_compiled_trainer
from tests.support import load_split_array, prepare_config_and_dataset

SMALL_MODEL = ("model.width=8", "model.depth=2")


@pytest.fixture(scope="module")
def digits(module_store):
    """Return a config and a data set for each layout: one network, and stacked folds."""
    return {
        layout: prepare_config_and_dataset(module_store, *SMALL_MODEL, f"data.folds={fold_count}")
        for layout, fold_count in (("single", 1), ("stacked", 2))
    }


def build_network(config, dataset, **model_keys):
    return get_compiled_trainer(config.replace_keys(model=model_keys), dataset).inference_model


def assert_converts(networks, dataset):
    """Assert that `networks` predict the same in ONNX. They are converted as one graph, which is faster."""
    signature = [tf.TensorSpec([None, *dataset.info.features.shape])]
    forward = tf.function(lambda x: tf.concat([network(x) for network in networks], 1), signature, autograph=False)
    rows = np.ascontiguousarray(load_split_array(dataset, "x", "test"))
    actual = create_onnx_runner(convert_function(forward, dataset.info.features))(rows)
    np.testing.assert_allclose(actual, forward(rows), rtol=1e-3, atol=1e-5)


def save_run(run_directory, network, dataset):
    """Create `run_directory` with the files from which `Predictor` loads `network`, and return it."""
    run_directory.mkdir()
    network.save(run_directory / "model.keras")
    preprocessing = Preprocessing(features=dataset.info.features, target=dataset.info.target)
    (run_directory / "preprocessing.json").write_text(preprocessing.model_dump_json())
    return run_directory


@pytest.mark.parametrize("layout", ["single", pytest.param("stacked", marks=pytest.mark.slow)])
def test_every_activation_converts(digits, layout):
    config, dataset = digits[layout]
    assert_converts(
        [build_network(config, dataset, activation=name, depth=1) for name in get_args(Activation)], dataset
    )


@pytest.mark.parametrize(
    "model_keys",
    [
        {"batch_norm": True, "dropout": 0.2, "input_dropout": 0.1, "l1": 0.1, "l2": 0.1, "taper": 0.5},
        {"whiten": 5, "head": "sigmoid"},
        {"depth": 0, "head": "tanh", "loss": "mse"},
        {"width": 1, "head": "linear", "loss": "mse"},
    ],
    ids=str,
)
def test_layers_and_heads_convert(digits, model_keys):
    networks = [build_network(config, dataset, **model_keys) for config, dataset in digits.values()]
    assert_converts(networks, digits["single"][1])


@pytest.mark.parametrize(
    "overrides",
    [
        ("data.target=binary", "data.folds=1"),
        ("data.target=binary", "model=table", "data.folds=2", "model.activation=gelu"),
        ("data.target=binary", "model=table", "data.folds=1", "model.embedding=0"),
        ("data.target=[binary,flag]", "data.folds=2"),
        ("data.target=skewed", "data.transform=log", "model=table", "data.folds=2"),
        ("data.target=clipped", "data.folds=1"),
        ("data.target=[offset,clipped]", "data.folds=2"),
    ],
    ids=" ".join,
)
def test_table_embeddings_and_targets_convert(tmp_path, overrides):
    generator, row_count = np.random.default_rng(0), 400
    columns = {
        "city": generator.choice([f"city {index}" for index in range(20)], row_count),
        "binary": generator.integers(0, 2, row_count),
        "flag": generator.integers(0, 2, row_count),
        "skewed": generator.lognormal(0, 2, row_count),
        "clipped": generator.normal(size=row_count).clip(-0.1, 0.1),
        "offset": 1e9 + generator.normal(size=row_count),
    }
    pd.DataFrame(columns).to_csv(path := tmp_path / "table.csv", index=False)
    config, dataset = prepare_config_and_dataset(tmp_path, "data=table", f"data.path={path}", *SMALL_MODEL, *overrides)
    assert_converts([build_network(config, dataset)], dataset)


def test_ensemble_converts(digits, tmp_path):
    config, dataset = digits["stacked"]
    member_directories = [
        save_run(tmp_path / name, build_network(config, dataset, activation=name, width=7), dataset)
        for name in ("gelu", "glu")
    ]
    members = [EnsembleMemberConfig(weight=weight, settings={}) for weight in (1.0, 3.0)]
    ensemble = TrainedEnsemble(config.model_copy(update={"ensemble": members}), dataset, member_directories, {})
    assert_converts([ensemble.model], dataset)


def test_rows_that_overflow_do_not_prevent_conversion(digits):
    forward = tf.function(lambda x: tf.exp(80 * x[:, 0, :2]) * 0.0 + x[:, 1, :2], [tf.TensorSpec([None, 8, 8])])
    assert convert_function(forward, digits["single"][1].info.features)


def test_different_outputs_prevent_conversion(digits, monkeypatch):
    monkeypatch.setattr("pipeline.models.onnx_conversion._EXPANSIONS", {"Erfc": (("Erf", "x"),)})
    forward = tf.function(lambda x: tf.math.erfc(x[:, 0]), [tf.TensorSpec([None, 8, 8])])
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        convert_function(forward, digits["single"][1].info.features)


def test_failure_recorded_by_an_earlier_release_is_retried(digits, tmp_path):
    config, dataset = digits["single"]
    run_directory = save_run(tmp_path / "run", build_network(config, dataset, activation="gelu"), dataset)
    (run_directory / "onnx").mkdir()
    (run_directory / "onnx/why-not.txt").write_text("No Op registered for Erfc")
    write_checksums(run_directory / "onnx")
    convert_run(run_directory)
    assert Predictor(run_directory).uses_onnx
    assert not (run_directory / "onnx/why-not.txt").exists()


def test_failure_of_this_converter_is_not_retried(digits, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.models.onnx_conversion._EXPANSIONS", {})
    network = keras.Sequential([keras.Input((8, 8)), keras.layers.Flatten(), keras.layers.Dense(10, "gelu")])
    convert_run(run_directory := save_run(tmp_path / "run", network, digits["single"][1]))
    assert "Erfc" in (run_directory / "onnx/why-not.txt").read_text()
    assert not should_convert_to_onnx(run_directory)
