"""Conformal prediction intervals for regression, from the residuals of held-out rows."""

import math
from numbers import Real

import numpy as np

from .errors import InputError
from .target import Target

RESIDUALS_FILENAME = "errors.npy"
_MAX_RESIDUAL_COUNT = 2000


def _compute_residual_scale(target: Target, predictions: np.ndarray) -> np.ndarray:
    """Return the divisor of each residual: 1, or the prediction for a log-scale `target`, whose errors are relative."""
    return predictions.clip(min=1e-3 * np.array(target.mean)) if target.log_scale else np.ones_like(predictions)


def compute_sorted_residuals(target: Target, y: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Return the sorted absolute residuals of `outputs` against the encoded targets `y`, with one column per target.

    Above `_MAX_RESIDUAL_COUNT` rows, that many evenly spaced order statistics are returned.
    """
    scale = _compute_residual_scale(target, target.to_original_units(outputs))
    residuals = np.sort(np.abs(y - outputs) / scale, axis=0)
    count = min(len(residuals), _MAX_RESIDUAL_COUNT)
    return residuals[np.ceil(np.arange(1, count + 1) * len(residuals) / count).astype(int) - 1]


def compute_prediction_interval(
    target: Target, predictions: np.ndarray, residuals: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds around `predictions` (in original units), from the sorted `residuals`.

    They cover the fraction `level` of new rows that are distributed like the training rows. Raises `InputError` if
    `level` is outside (0, 1), or too high for the number of residuals.
    """
    if not (isinstance(level, Real) and 0 < level < 1):
        raise InputError(f"interval must be a number between 0 and 1, such as 0.9, and not {level!r}.")
    if (rank := math.ceil(round((len(residuals) + 1) * level, 9))) > len(residuals):
        raise InputError(
            f"interval={level:g} needs more than the {len(residuals):,} validation residuals that this run stores. "
            f"Use {math.floor(1e4 * len(residuals) / (len(residuals) + 1)) / 1e4:g} at most."
        )
    margin = residuals[rank - 1] * _compute_residual_scale(target, predictions)
    low, high = target.prediction_limits or (None, None)
    return (predictions - margin).clip(low, high), (predictions + margin).clip(low, high)
