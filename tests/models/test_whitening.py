"""PCA whitening, compared with its definition, and the rule for model.whiten=auto."""

import numpy as np
import pytest

from pipeline.stages.train import train_model
from pipeline.training.auto_config import count_parameters
from pipeline.training.checkpoint import Checkpointer
from pipeline.training.trainer_cache import get_compiled_trainer
from tests.support import load_split_array, prepare_config_and_dataset
from tests.training.support import write_arrays


def test_whitening_decorrelates_the_training_rows_and_is_frozen(tmp_path):
    config, dataset = prepare_config_and_dataset(tmp_path, "model.whiten=20", "train.stop_epoch=1", "optimizer=adamw")
    trainer, x = get_compiled_trainer(config, dataset), load_split_array(dataset, "x", "train").reshape(-1, 64)
    layer = trainer.model.get_layer("whitening")
    whitened = layer(x).numpy()
    np.testing.assert_allclose(whitened.mean(0), 0, atol=1e-4)
    np.testing.assert_allclose(np.corrcoef(whitened.T), np.eye(20), atol=1e-3)
    top_eigenvalues = np.linalg.eigvalsh(np.cov(x.T))[-20:]
    assert whitened.var(0).max() / whitened.var(0).min() < (top_eigenvalues.max() / top_eigenvalues.min()) ** 0.75
    checkpointer = Checkpointer(tmp_path / "checkpoint.npz", config, np.inf)
    train_model(trainer, config, dataset, checkpointer, lambda _: None, None)
    np.testing.assert_array_equal(layer(x), whitened)
    assert trainer.parameter_count == count_parameters(config, dataset.info)


@pytest.mark.parametrize(("side", "component_count"), [(8, 0), (15, 135), (25, 250)])
def test_auto_whitens_all_but_small_images(tmp_path, side, component_count):
    images = np.random.default_rng(0).normal(size=(400, side, side, 3))
    data_overrides = write_arrays(tmp_path, images, np.arange(400) % 2)
    config, dataset = prepare_config_and_dataset(tmp_path, *data_overrides, "sweep=wide", "data.group_identical=false")
    assert config.model.whiten == component_count
    unresolved_config = config.replace_keys(model={"whiten": "auto"})
    assert count_parameters(unresolved_config, dataset.info) == count_parameters(config, dataset.info)
