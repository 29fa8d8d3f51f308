"""A reused trainer gives the same bits as a new one."""

import shutil

import numpy as np
import pytest

from pipeline.data.dataset import Dataset
from pipeline.training import trainer_cache
from pipeline.training.compiled_trainer import release_tensors
from pipeline.training.trainer_cache import get_compiled_trainer
from tests.support import prepare_config_and_dataset
from tests.training.support import execute_test_run


@pytest.fixture(autouse=True)
def empty_trainer_cache(monkeypatch):
    monkeypatch.setattr(trainer_cache, "_cached_trainers", {})


def train_two_epochs(store_directory, *overrides):
    """Return the trainer, and the bytes of its state, predictions and losses."""
    config, dataset = prepare_config_and_dataset(store_directory, "model.width=24", *overrides)
    trainer, row_indices = get_compiled_trainer(config, dataset), dataset.splits["train"][:100]
    row_order = np.tile(row_indices, (trainer.fold_count, 1)) if trainer.is_stacked else row_indices
    for _ in range(2):
        weights = trainer.train_epoch(row_order, 32, np.full(4, 0.01, "f"), average_weights=True)
    arrays = (*trainer.get_state(), *trainer.predict_with_losses(weights, row_indices))
    return trainer, [array.tobytes() for array in arrays]


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.activation=relu"],
        ["model.activation=leaky_relu", "model.depth=3", "model.taper=0.6", "optimizer=adamw"],
        ["model.activation=tanh", "optimizer=sgd", "model.input_dropout=0.1", "model.head=linear"],
        ["model.activation=sigmoid", "optimizer=rmsprop", "augment=digits", "model.whiten=9"],
        ["runtime.precision=bfloat16", "optimizer=sgd", "optimizer.momentum=0"],
        ["model.depth=2", "model.taper=0.05"],  # a layer of one unit
        ["model.dropout=0.2", "model.batch_norm=true", "model.l2=0.1"],
        ["data.folds=2"],
    ],
    ids=" ".join,
)
def test_trainer_reused_after_another_seed_gives_identical_bits(module_store, overrides):
    new_trainer, expected = train_two_epochs(module_store, *overrides)
    assert train_two_epochs(module_store, *overrides, "seed=1")[1] != expected
    reused_trainer, actual = train_two_epochs(module_store, *overrides)
    assert reused_trainer is new_trainer
    assert actual == expected


def test_run_does_not_depend_on_earlier_runs(module_store):
    overrides = ["model.width=24", "model.dropout=0.2", "train.stop_epoch=2"]
    first = execute_test_run(module_store, *overrides).record
    other = execute_test_run(module_store, *overrides, "seed=1", "optimizer.learning_rate=0.1").record
    repeated = execute_test_run(module_store, *overrides).record
    assert (repeated.weights_sha256, repeated.curves) == (first.weights_sha256, first.curves)
    assert other.curves["val/loss"][0] != first.curves["val/loss"][0]


def test_trainer_outlives_its_store(tmp_path):
    new_trainer, expected = train_two_epochs(tmp_path / "first", "model.whiten=9")
    release_tensors()
    shutil.rmtree(tmp_path / "first")
    reused_trainer, actual = train_two_epochs(tmp_path / "second", "model.whiten=9")
    assert reused_trainer is new_trainer
    assert actual == expected


def test_trainer_is_not_reused_for_another_width_split_or_preprocessing(module_store):
    config, dataset = prepare_config_and_dataset(module_store, "model.whiten=9")
    features = dataset.info.features.model_copy(update={"divisor": [3.0]})
    trainers = [
        get_compiled_trainer(config, dataset),
        get_compiled_trainer(config.replace_keys(model={"width": 7}), dataset),
        get_compiled_trainer(*prepare_config_and_dataset(module_store, "model.whiten=9", "data.fold=1")),
        get_compiled_trainer(
            config, Dataset(dataset.directory, dataset.info.model_copy(update={"features": features}))
        ),
    ]
    assert len(set(trainers)) == len(trainers)
