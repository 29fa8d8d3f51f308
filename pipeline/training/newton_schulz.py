"""Approximate orthogonalization by Newton-Schulz iteration, for the Muon optimizer."""

import tensorflow as tf

# Each step maps a singular value s to a s + b s^3 + c s^5. Muon's coefficients raise small values quickly.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_STEP_COUNT = 3


def orthogonalize_matrices(matrices: tf.Tensor) -> tf.Tensor:
    """Return `matrices` (..., rows, columns) with the same singular vectors, and singular values moved towards 1."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]  # selects the smaller of the two Gram matrices
    x = matrices * tf.math.rsqrt(tf.reduce_sum(tf.square(matrices), (-2, -1), keepdims=True) + 1e-20)
    diagonal = _A * tf.eye(min(matrices.shape[-2:]))
    for _ in range(_STEP_COUNT):
        gram = tf.matmul(x, x, transpose_a=is_tall, transpose_b=not is_tall)
        polynomial = diagonal + _B * gram + _C * tf.matmul(gram, gram)
        x = tf.matmul(x, polynomial) if is_tall else tf.matmul(polynomial, x)
    return x
