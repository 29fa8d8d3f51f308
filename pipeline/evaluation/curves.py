"""Learning curves: a run's scores by epoch."""

import math

LearningCurves = dict[str, list[float]]  # keyed like "val/loss", indexed by epoch; epoch 0 is the untrained network

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


def get_held_out_split(curves: LearningCurves) -> str:
    """Return the split in `curves` to compare with the training split: "val", else "test", else "train" itself."""
    return next(split for split in ("val", "test", "train") if f"{split}/loss" in curves)


def find_best_epoch(curves: LearningCurves) -> int:
    """Return the epoch, from 1, with the lowest validation loss in `curves`. NaN counts as the worst loss."""
    losses = curves["val/loss"]
    return min(range(1, len(losses)), key=lambda epoch: math.inf if math.isnan(losses[epoch]) else losses[epoch])
