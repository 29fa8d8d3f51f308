"""The compiled epoch, compared with Keras's own training step."""

import keras
import numpy as np
import pytest
from keras.losses import BinaryCrossentropy, CategoricalCrossentropy, MeanSquaredError
from keras.optimizers import SGD, Adam, AdamW, RMSprop

from pipeline.models.builder import build_model
from pipeline.training.trainer_cache import get_compiled_trainer
from tests.support import load_split_array, prepare_config_and_dataset
from tests.training.support import execute_test_run

CROSS_ENTROPY = CategoricalCrossentropy(from_logits=True)
REGULARIZATION = "model.l1=0.001 model.l2=0.01 model.label_smoothing=0.2 model.dropout=0.3 model.batch_norm=true"


@pytest.mark.parametrize(
    ("overrides", "create_optimizer", "loss"),
    [
        ("optimizer=adam", Adam, CROSS_ENTROPY),
        ("optimizer=adam runtime.xla=true", Adam, CROSS_ENTROPY),
        ("optimizer=adamw optimizer.weight_decay=0.5", lambda: AdamW(weight_decay=0.5), CROSS_ENTROPY),
        ("optimizer=sgd", lambda: SGD(0.01, 0.9), CROSS_ENTROPY),
        ("optimizer=sgd optimizer.nesterov=true", lambda: SGD(0.01, 0.9, nesterov=True), CROSS_ENTROPY),
        ("optimizer=sgd optimizer.momentum=0", lambda: SGD(0.01), CROSS_ENTROPY),
        ("optimizer=rmsprop", RMSprop, CROSS_ENTROPY),
        (
            f"optimizer=sgd {REGULARIZATION}",
            lambda: SGD(0.01, 0.9),
            CategoricalCrossentropy(from_logits=True, label_smoothing=0.2),
        ),
        ("model.head=sigmoid", Adam, BinaryCrossentropy(from_logits=True)),
        ("model.head=linear", Adam, MeanSquaredError()),
    ],
)
def test_compiled_epoch_matches_train_on_batch(module_store, overrides, create_optimizer, loss):
    config, dataset = prepare_config_and_dataset(
        module_store, "model.width=16", "model.activation=tanh", *overrides.split()
    )
    trainer, reference = get_compiled_trainer(config, dataset), build_model(config, dataset.info)
    initial_kernel = reference.get_weights()[0]
    reference.compile(create_optimizer(), loss, jit_compile=False)
    x, y = dataset.load_array("x"), dataset.load_targets(np.arange(len(dataset.y)))
    row_order = np.random.default_rng(0).permutation(len(x))[:150].astype(np.int32)  # four batches and a partial one
    for _ in range(2):
        trainer.train_epoch(row_order, 32, np.full(5, config.optimizer.learning_rate, "f"), average_weights=True)
        for start in range(0, 150, 32):
            reference.train_on_batch(x[row_order[start : start + 32]], y[row_order[start : start + 32]])
    assert np.abs(reference.get_weights()[0] - initial_kernel).max() > 1e-3
    for actual, expected in zip(trainer.model.get_weights(), reference.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_averaged_weights_are_the_mean_over_steps(module_store):
    config, dataset = prepare_config_and_dataset(module_store, "model.width=8")
    row_order, learning_rates = np.arange(100, dtype=np.int32), np.full(4, 0.01, "f")
    trainer = get_compiled_trainer(config, dataset)
    step_kernels = [
        trainer.train_epoch(batch, len(batch), learning_rates[:1], average_weights=False)[0].numpy()
        for batch in np.split(row_order, [32, 64, 96])
    ]
    mean_weights = get_compiled_trainer(config, dataset).train_epoch(
        row_order, 32, learning_rates, average_weights=True
    )
    np.testing.assert_allclose(mean_weights[0], np.mean(step_kernels, 0), atol=1e-6)


def test_batch_statistics_match_the_averaged_weights(module_store):
    overrides = ("model.batch_norm=true", "optimizer.learning_rate=0.05", "train.stop_epoch=1", "train.schedule=cosine")
    _, run_directory, dataset = execute_test_run(module_store, *overrides)
    model = keras.saving.load_model(run_directory / "model.keras")
    preactivations = model.get_layer("hidden_1")(load_split_array(dataset, "x", "train").reshape(-1, 64)).numpy()
    errors = model.get_layer("batch_norm_1").moving_mean.numpy() - preactivations.mean(0)
    assert np.abs(errors / preactivations.std(0)).mean() < 0.1


def test_saved_model_reproduces_the_logged_scores_without_regularization(module_store):
    record, run_directory, dataset = execute_test_run(
        module_store, "train.stop_epoch=3", "model.l2=0.01", "model.dropout=0.3", "model.label_smoothing=0.1"
    )
    model = keras.saving.load_model(run_directory / "model.keras")
    for split in ("train", "val", "test"):
        predictions, y = model(load_split_array(dataset, "x", split)).numpy(), load_split_array(dataset, "y", split)
        assert record.get_score(split, "accuracy") == (predictions.argmax(1) == y.argmax(1)).mean()
        assert record.get_score(split, "loss") == pytest.approx(-np.log(predictions[y == 1]).mean(), rel=1e-5)
    assert record.curves["val/loss"][3] == record.get_score("val", "loss")
