"""Cross-validation with one stacked model: each fold trains independently, and no data leaks between folds."""

import keras
import numpy as np
import pandas as pd
import pytest

from pipeline.serving.predictor import Predictor
from pipeline.training.row_sampling import get_fold_row_indices
from pipeline.training.trainer_cache import get_compiled_trainer
from tests.support import USER_CONF_DIRECTORY, load_split_array, prepare_config_and_dataset
from tests.training.support import execute_test_run, write_table


def test_stacked_fold_trains_like_a_separate_network(module_store):
    config, dataset = prepare_config_and_dataset(
        module_store, "data.folds=3", "model.width=8", "optimizer=sgd", "model.l2=0.01", "train.calibrate=false"
    )
    trainer = get_compiled_trainer(config, dataset)
    row_order = np.stack([indices[:70] for indices in get_fold_row_indices(config, dataset)])
    initial_weights = trainer.model.get_weights()
    trainer.train_epoch(row_order, 32, np.full(3, 0.01, "f"), average_weights=False)

    regularizer = keras.regularizers.L2(0.01)
    layers = [keras.layers.Dense(*arguments, kernel_regularizer=regularizer) for arguments in ((8, "relu"), (10,))]
    reference = keras.Sequential([keras.Input((8, 8)), keras.layers.Flatten(), *layers])
    reference.set_weights([weights[1].squeeze() for weights in initial_weights])
    reference.compile(keras.optimizers.SGD(0.01, 0.9), keras.losses.CategoricalCrossentropy(from_logits=True))
    for start in (0, 32, 64):
        row_indices = row_order[1, start : start + 32]
        reference.train_on_batch(dataset.load_array("x")[row_indices], dataset.load_targets(row_indices))
    for actual, expected in zip(trainer.model.get_weights(), reference.get_weights(), strict=True):
        np.testing.assert_allclose(actual[1].squeeze(), expected, atol=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [[], ["model.batch_norm=true"], pytest.param(["model._target_=user_models.convolutional"], marks=pytest.mark.slow)],
    ids=["mlp", "batch_norm", "custom"],
)
def test_saved_model_averages_the_folds_and_reproduces_the_logged_score(module_store, monkeypatch, overrides):
    monkeypatch.chdir(USER_CONF_DIRECTORY)
    monkeypatch.syspath_prepend(USER_CONF_DIRECTORY)
    record, run_directory, dataset = execute_test_run(module_store, "data.folds=3", "train.stop_epoch=3", *overrides)
    predictions = Predictor(run_directory).load_keras_model()(load_split_array(dataset, "x", "test")).numpy()
    y = load_split_array(dataset, "y", "test")
    assert record.get_score("test", "loss") == pytest.approx(-np.log(predictions[y == 1]).mean(), rel=1e-4)
    assert record.get_score("test", "accuracy") > 0.7
    assert record.curves["val/loss"][-1] == record.get_score("val", "loss")


def test_no_row_validates_a_network_trained_on_it_or_its_group(tmp_path):
    """The labels are random, so they can only be memorized, and are constant within each group."""
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(150, 10))).add_prefix("x").assign(y=generator.random(150) > 0.5)
    frame = frame.loc[frame.index.repeat(3)].reset_index(names="patient")
    frame["x0"] += generator.normal(0, 0.01, 450)
    record = execute_test_run(tmp_path, *write_table(tmp_path, frame), "data.group=patient", "train.keep=last").record
    assert record.curves["train/accuracy"][-1] > 0.9
    assert record.get_score("val", "accuracy") < 0.65


def test_rare_categories_do_not_inflate_the_validation_score(tmp_path):
    generator = np.random.default_rng(0)
    shop_codes, x = generator.integers(0, 1000, 4800), generator.normal(size=4800)
    y = x + generator.normal(0, 2, 1000)[shop_codes] + generator.normal(0, 0.3, 4800)
    frame = pd.DataFrame({"a": x, "shop": [f"s{code}" for code in shop_codes], "y": y})
    record = execute_test_run(tmp_path, *write_table(tmp_path, frame), "data.folds=5", "data.test_fraction=0.5").record
    assert record.get_score("test", "rmse") < record.get_score("val", "rmse") < 1.3
