"""Resuming from a checkpoint."""

import pytest

from pipeline.stages.train import train_model
from pipeline.training.checkpoint import Checkpointer
from pipeline.training.trainer_cache import get_compiled_trainer
from tests.support import prepare_config_and_dataset

STATEFUL_OVERRIDES = ("model.dropout=0.2", "model.batch_norm=true", "train.keep=best", "train.schedule=cosine")


@pytest.mark.parametrize(
    ("is_truncated", "overrides"),
    [(False, []), (True, []), (False, ["data.folds=3", "optimizer=muon", "train.calibrate=true"])],
    ids=["single", "truncated", "stacked"],
)
def test_resumed_training_gives_identical_bits(module_store, tmp_path, is_truncated, overrides):
    config, dataset = prepare_config_and_dataset(module_store, *overrides, "train.stop_epoch=6", *STATEFUL_OVERRIDES)

    def train_with_checkpoint(path, interrupt_epoch=None):
        """Return the epoch at which training started, and its results."""
        epochs = []

        def on_epoch(curves):
            epochs.append(len(curves["val/loss"]) - 1)
            if epochs[-1] == interrupt_epoch:
                raise KeyboardInterrupt

        trainer = get_compiled_trainer(config, dataset)
        _, state = train_model(trainer, config, dataset, Checkpointer(path, config, 0), on_epoch, None)
        return epochs[0], (state.curves, state.logit_factor, trainer.hash_weights())

    with pytest.raises(KeyboardInterrupt):
        train_with_checkpoint(path := tmp_path / "interrupted.npz", interrupt_epoch=4)
    if is_truncated:
        path.write_bytes(path.read_bytes()[:5000])
    start_epoch, actual = train_with_checkpoint(path)
    assert start_epoch == (0 if is_truncated else 3)
    assert actual == train_with_checkpoint(tmp_path / "uninterrupted.npz")[1]
