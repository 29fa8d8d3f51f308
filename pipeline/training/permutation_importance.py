"""Permutation importance: the increase in validation loss when one column of a table is shuffled."""

import numpy as np
import tensorflow as tf

from pipeline.data.dataset import Dataset
from pipeline.serving.table import TableFeatures
from pipeline.training.compiled_trainer import CompiledTrainer, DatasetTensors

_MAX_COLUMN_COUNT = 500
_ROW_BUDGET = 20_000  # divided among the columns, within the next two limits
_MIN_ROW_COUNT, _MAX_ROW_COUNT = 200, 1000


def compute_permutation_importance(trainer: CompiledTrainer, dataset: Dataset) -> dict[str, float]:
    """Return each column's importance by name, from out-of-fold predictions for a sample of the validation rows.

    The result is empty unless `dataset` is a table with validation rows and at most 500 columns.
    """
    features, val_indices = dataset.info.features, dataset.splits["val"]
    if not isinstance(features, TableFeatures) or len(features.columns) > _MAX_COLUMN_COUNT or not len(val_indices):
        return {}
    generator = np.random.RandomState(0)
    sample_size = np.clip(_ROW_BUDGET // len(features.columns), _MIN_ROW_COUNT, _MAX_ROW_COUNT)
    positions = generator.permutation(len(val_indices))[:sample_size]
    row_indices, sample_weights = val_indices[positions], dataset.load_sample_weights()
    fold_indices = dataset.load_fold_indices()[positions] if dataset.info.fold_count > 1 else None
    row_weights = None if sample_weights is None else sample_weights[row_indices] + 1e-30  # their sum must not be 0
    x, y = dataset.load_array("x")[row_indices], tf.constant(dataset.y[row_indices])
    shuffled_x, weights = x[generator.permutation(len(x))], trainer.get_weights()

    def compute_permuted_loss(input_indices: list[int]) -> float:
        permuted_x = x.copy()
        permuted_x[:, input_indices] = shuffled_x[:, input_indices]
        tensors = DatasetTensors(tf.constant(permuted_x), y, tf.zeros(0))
        _, losses = trainer.predict_with_losses(weights, np.arange(len(x), dtype=np.int32), fold_indices, tensors)
        return float(np.average(losses, weights=row_weights))

    base_loss = compute_permuted_loss([])
    return {name: compute_permuted_loss(indices) - base_loss for name, indices in features.get_input_indices().items()}
