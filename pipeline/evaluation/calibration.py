"""Probability calibration: temperature scaling, and the prior correction that undoes class weights."""

import numpy as np

from pipeline.serving.features import slice_rows
from pipeline.serving.target import Target

_MIN_LOGIT_SCALE = 0.1
# If every validation row is classified correctly, the optimal scale is infinite, so it is capped.
_MAX_LOGIT_SCALE = 1.5
_MAX_SMOOTHED_LOGIT_SCALE = 3.0  # label smoothing makes a network underconfident
_MAX_NEWTON_STEPS = 8
_PRIOR_CORRECTION_STEPS = 20


def fit_logit_scale(
    probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None, smoothed: bool = False
) -> float:
    """Return the factor on the logits that minimizes the cross-entropy (Guo et al., 2017), by Newton's method.

    `probabilities` has shape (rows, classes), `labels` holds each row's class index, and `weights` its sample weight.
    `smoothed` says that the network was trained with label smoothing, which raises the cap on the factor.
    """
    logits = probabilities.clip(min=1e-30)
    np.log(logits, out=logits)
    logits -= logits.max(1, keepdims=True)
    true_logits, row_slices = logits[np.arange(len(labels)), labels], slice_rows(*logits.shape)
    scale, max_scale = 0.5, _MAX_SMOOTHED_LOGIT_SCALE if smoothed else _MAX_LOGIT_SCALE
    for _ in range(_MAX_NEWTON_STEPS):
        means, variances = np.hstack([_compute_logit_moments(logits[row_slice], scale) for row_slice in row_slices])
        gradient, curvature = np.average(means - true_logits, weights=weights), np.average(variances, weights=weights)
        # Where the curvature is near zero, a full Newton step would overshoot.
        step = np.clip(gradient / (curvature + 1e-12), -scale, scale / 2)
        scale = float(np.clip(scale - step, _MIN_LOGIT_SCALE, max_scale))
        if abs(step) < 0.003:
            break
    return scale


def _compute_logit_moments(logits: np.ndarray, scale: float) -> np.ndarray:
    """Return each row's mean and variance of `logits` under softmax(`scale` * `logits`), with shape (2, rows)."""
    probabilities = np.exp(np.float32(scale) * logits)
    probabilities /= probabilities.sum(1, keepdims=True)
    means = (probabilities * logits).sum(1)
    return np.stack([means, (probabilities * (logits - means[:, None]) ** 2).sum(1)])


def fit_prior_correction(target: Target, outputs: np.ndarray, y: np.ndarray) -> Target:
    """Return `target` with the correction that makes the mean probabilities of `outputs` equal the frequencies in `y`.

    Iterative scaling finds it, starting from the class weights, which would be exact for a perfectly fitted model.
    """
    weights, row_slices = target.compute_class_weights(), slice_rows(*outputs.shape)
    correction = weights[1] / weights[0] if target.task == "multilabel" else weights
    counts = np.bincount(y, minlength=len(target.classes)) if target.classes else y.sum(0, np.float64)
    for _ in range(_PRIOR_CORRECTION_STEPS):
        target = target.model_copy(update={"prior_correction": correction.tolist()})
        predicted_counts = sum(
            target.to_probabilities(outputs[row_slice]).sum(0, np.float64) for row_slice in row_slices
        )
        correction = correction * (predicted_counts + 0.5) / (counts + 0.5)
    return target
