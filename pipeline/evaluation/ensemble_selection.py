"""Greedy ensemble selection on out-of-fold predictions (Caruana et al., 2004)."""

from dataclasses import dataclass

import numpy as np

_GREEDY_STEPS = 20


@dataclass(frozen=True)
class EnsembleSelection:
    """The weights of an ensemble's candidates, and predictions from which to estimate its score."""

    weights: np.ndarray  # by candidate; they sum to 1
    # Each row is predicted with weights that were selected without its block, so the score has no selection bias.
    held_out_predictions: np.ndarray


def select_ensemble(
    predictions: np.ndarray, y: np.ndarray, block_ids: np.ndarray, loss: str, row_weights: np.ndarray | None = None
) -> EnsembleSelection:
    """Select candidate weights greedily, once without each block of rows in `block_ids`, and return their mean.

    `predictions` has shape (candidates, rows, outputs) and `y` has shape (rows, outputs), one-hot for classes.
    `loss` is "classes" or "labels" for categorical or binary cross-entropy, or else "mae" or "mse".
    """
    # The loss depends only on the probability of the true label, or on the residual. Both are linear in the
    # predictions, so they can be averaged in place of the predictions.
    if loss == "classes":
        loss_inputs = (predictions * y).sum(-1, keepdims=True)
    elif loss == "labels":
        loss_inputs = np.where(y > 0.5, predictions, 1 - predictions)
    else:
        loss_inputs = predictions.astype(np.float64) - y
    row_weights = np.ones(len(y)) if row_weights is None else row_weights

    held_out_predictions, block_weights = np.zeros(predictions.shape[1:], np.float32), []
    for block_id in np.unique(block_ids):
        is_held_out = block_ids == block_id
        block_weights.append(_select_weights(loss_inputs[:, ~is_held_out], loss, row_weights[~is_held_out]))
        held_out_predictions[is_held_out] = average_predictions(predictions[:, is_held_out], block_weights[-1])
    return EnsembleSelection(np.mean(block_weights, 0).round(6), held_out_predictions)


def _select_weights(loss_inputs: np.ndarray, loss: str, row_weights: np.ndarray) -> np.ndarray:
    """Repeatedly add the candidate that minimizes `loss`, with replacement, and return each one's fraction."""
    counts, total = np.zeros(len(loss_inputs)), np.zeros(loss_inputs.shape[1:])
    for step in range(1, _GREEDY_STEPS + 1):
        means = (total + loss_inputs) / step
        losses = np.abs(means) if loss == "mae" else means**2 if loss == "mse" else -np.log(means.clip(min=1e-7))
        best_index = int((losses.mean(-1) * row_weights).sum(-1).argmin())
        counts[best_index] += 1
        total += loss_inputs[best_index]
    return counts / _GREEDY_STEPS


def average_predictions(predictions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the float32 mean of `predictions`, of shape (members, rows, outputs), weighted by member."""
    return np.average(predictions, 0, weights).astype(np.float32)
