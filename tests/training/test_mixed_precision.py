"""bfloat16 applies only to training steps, and never to category codes, which it holds exactly only up to 256."""

import keras
import numpy as np
import pandas as pd
import pytest

from pipeline.config.schema import CustomModelConfig
from pipeline.models.builder import build_model
from pipeline.models.stacked_folds import stack_fold_models
from pipeline.training.mixed_precision import compute_in_bfloat16, select_bfloat16_layers
from tests.support import prepare_config_and_dataset
from tests.training.support import execute_test_run

CODE_COUNT = 1000


def count_distinct_outputs(config, model, inputs):
    """Return the number of distinct output rows of `model` for `inputs`, under runtime.precision=bfloat16."""
    layers = select_bfloat16_layers(config.replace_keys(runtime={"precision": "bfloat16"}), model)
    assert layers
    with compute_in_bfloat16(layers):
        return len(np.unique(np.asarray(model(inputs)).reshape(CODE_COUNT, -1), axis=0))


@pytest.fixture(scope="module")
def shop_table(module_store):
    """Return the config and the data set of a table whose only input has `CODE_COUNT` categories."""
    shops = [f"shop {index}" for index in range(CODE_COUNT)] * 8
    frame = pd.DataFrame({"shop": shops, "y": np.random.default_rng(0).normal(size=len(shops))})
    frame.to_csv(path := module_store / "shops.csv", index=False)
    data_overrides = ("data=table", f"data.path={path}", "data.target=y", "data.group_identical=false")
    return prepare_config_and_dataset(module_store, *data_overrides, "model=table")


def test_table_embedding_distinguishes_all_categories(shop_table):
    config, dataset = shop_table
    inputs = np.unique(dataset.load_array("x"), axis=0)[None]
    assert count_distinct_outputs(config, build_model(config, dataset.info), inputs) == CODE_COUNT


def test_custom_embedding_distinguishes_all_categories(shop_table):
    def build_network():
        layers = [keras.layers.Flatten(), keras.layers.Embedding(CODE_COUNT, 8), keras.layers.Flatten()]
        return keras.Sequential([keras.Input((1,)), *layers, keras.layers.Dense(8), keras.layers.Dense(4)])

    keras.utils.set_random_seed(0)
    config = shop_table[0].model_copy(update={"model": CustomModelConfig.model_construct()})
    codes = np.arange(CODE_COUNT, dtype=np.float32).reshape(1, -1, 1)
    assert count_distinct_outputs(config, stack_fold_models(build_network, 1, (1,)), codes) == CODE_COUNT


def test_bfloat16_applies_only_to_training_steps_and_is_deterministic(module_store):
    mixed_run, full_run, repeated_run = (
        execute_test_run(module_store, f"runtime.precision={precision}", "train.stop_epoch=3")
        for precision in ("bfloat16", "float32", "bfloat16")
    )
    mixed, full = mixed_run.record, full_run.record
    assert full.weights_sha256 != mixed.weights_sha256 == repeated_run.record.weights_sha256
    assert mixed.curves["val/loss"][0] == full.curves["val/loss"][0]
    assert mixed.get_score("val", "loss") == pytest.approx(full.get_score("val", "loss"), rel=0.02)
    saved_model = keras.saving.load_model(mixed_run.directory / "model.keras")
    assert {layer.compute_dtype for layer in saved_model.layers} == {"float32"}
