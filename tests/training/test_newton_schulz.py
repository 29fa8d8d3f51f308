"""Newton-Schulz orthogonalization, compared with the singular value decomposition."""

import numpy as np
import tensorflow as tf

from pipeline.training.newton_schulz import orthogonalize_matrices


def test_orthogonalization_preserves_singular_vectors_and_moves_singular_values_towards_one():
    matrices = np.random.default_rng(0).normal(size=(2, 40, 12)).astype("f") * np.linspace(1, 6, 12, dtype="f")
    left, _, right = np.linalg.svd(matrices, full_matrices=False)
    projected = left.mT @ orthogonalize_matrices(tf.constant(matrices)).numpy() @ right.mT
    singular_values = np.diagonal(projected, axis1=1, axis2=2)
    np.testing.assert_allclose(projected, singular_values[:, None] * np.eye(12), atol=1e-3)
    assert 0.6 < singular_values.min() < singular_values.max() < 1.3
