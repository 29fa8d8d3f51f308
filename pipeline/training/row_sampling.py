"""The rows that each cross-validation fold trains on, and their shuffled order in each epoch."""

import numpy as np

from pipeline.config.schema import RunConfig
from pipeline.data.dataset import Dataset
from pipeline.training.auto_config import count_training_rows


def get_fold_row_indices(config: RunConfig, dataset: Dataset) -> list[np.ndarray]:
    """Return, per fold, the indices of the training rows that it does not hold out, limited to `train.fraction`."""
    row_indices, fold_count = dataset.splits["train"], dataset.info.fold_count
    if fold_count > 1:
        folds = [row_indices[dataset.load_fold_indices() != fold_index] for fold_index in range(fold_count)]
    else:
        folds = [row_indices]
    return [indices[: max(1, round(len(indices) * config.train.fraction))] for indices in folds]


def shuffle_rows(config: RunConfig, dataset: Dataset, fold_row_indices: list[np.ndarray], epoch: int) -> np.ndarray:
    """Return `fold_row_indices` in the order for `epoch`, of shape ([folds,] rows). `config.seed` determines it."""
    generator, row_count = np.random.RandomState([config.seed, epoch]), count_training_rows(config, dataset.info)
    # Folds differ slightly in size, so one may repeat or skip a row in an epoch.
    orders = [np.resize(indices[generator.permutation(len(indices))], row_count) for indices in fold_row_indices]
    return np.stack(orders) if dataset.info.has_fold_axis else orders[0]
