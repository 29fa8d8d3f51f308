"""The training stage on the stub trainer: schedule truncations, and checkpoints of another config."""

import pytest

from pipeline.stages.train import train_model
from pipeline.training.checkpoint import Checkpointer
from tests.stub_backend import StubTrainer
from tests.support import prepare_config_and_dataset


@pytest.fixture(scope="module")
def config_and_dataset(tmp_path_factory):
    return prepare_config_and_dataset(tmp_path_factory.mktemp("store"), "train.stop_epoch=5")


def list_reported_epochs(config, dataset, checkpoint_path):
    """Train with a checkpoint at every epoch. Return the epoch at which training started, then each trained epoch."""
    epochs, checkpointer = [], Checkpointer(checkpoint_path, config, 0)

    def record_epoch(curves):
        epochs.append(len(curves["train/loss"]) - 1)

    train_model(StubTrainer(config, dataset), config, dataset, checkpointer, record_epoch, None)
    return epochs


def test_truncation_to_the_current_epoch_stops_training_immediately(config_and_dataset, tmp_path):
    config, dataset = config_and_dataset
    truncated_config = config.replace_keys(train={"shortened": [[2, 2]]})
    assert list_reported_epochs(truncated_config, dataset, tmp_path / "checkpoint.npz") == [0, 1, 2]


@pytest.mark.parametrize(("learning_rate_factor", "expected_start_epoch"), [(1, 4), (2, 0)])
def test_checkpoint_is_resumed_only_with_an_equal_config(
    config_and_dataset, tmp_path, learning_rate_factor, expected_start_epoch
):
    config, dataset = config_and_dataset
    list_reported_epochs(config, dataset, checkpoint_path := tmp_path / "checkpoint.npz")
    next_config = config.replace_keys(
        optimizer={"learning_rate": config.optimizer.learning_rate * learning_rate_factor}
    )
    assert list_reported_epochs(next_config, dataset, checkpoint_path)[0] == expected_start_epoch
