"""Evaluation after each epoch: the points of the learning curves, and calibration by temperature scaling."""

import numpy as np

from pipeline.config.schema import RunConfig
from pipeline.data.dataset import Dataset
from pipeline.evaluation.calibration import fit_logit_scale
from pipeline.evaluation.curves import LearningCurves
from pipeline.evaluation.metrics import get_metric
from pipeline.evaluation.scorer import Scorer
from pipeline.training.auto_config import count_training_rows
from pipeline.training.backend import Trainer, Weights
from pipeline.training.row_sampling import get_fold_row_indices

_MAX_TRAIN_ROW_COUNT = 4096  # for the training curves, which use the same rows at every epoch


class EpochEvaluator:
    """Scores weights of `trainer` on a fixed sample of the training rows and on the monitored split."""

    def __init__(self, trainer: Trainer, config: RunConfig, dataset: Dataset) -> None:
        self._trainer, self._config, self._target = trainer, config, dataset.info.target
        self._samples = _select_samples(config, dataset)
        self._scorers = {split: Scorer(config, dataset, indices) for split, (indices, _) in self._samples.items()}

    def append_scores(self, curves: LearningCurves, weights: Weights) -> None:
        """Append the score of `weights` to each of `curves`, creating the curves that are missing."""
        target = self._target
        for split, scorer in self._scorers.items():
            predictions, losses = self._trainer.predict_with_losses(weights, *self._samples[split])
            if split == "train" and scorer.needs_correction:  # the correction then applies to the other split too
                target = scorer.correct_target(predictions)
            row_scores = scorer.compute_row_scores(predictions, losses, scorer.tune_decision_rule(predictions, target))
            for name, scores in row_scores.items():
                curves.setdefault(f"{split}/{name}", []).append(get_metric(name).aggregate_scores(scores))

    def fit_logit_factor(self, weights: Weights) -> float | None:
        """Return the factor on the logits that calibrates `weights` on the validation rows.

        If `train.calibrate` is a number, return that; if it is false, None.
        """
        calibrate = self._config.train.calibrate
        if calibrate is not True:
            return float(calibrate) if calibrate else None
        predictions, _ = self._trainer.predict_with_losses(weights, *self._samples["val"])
        scorer = self._scorers["val"]
        return fit_logit_scale(predictions, scorer.y, scorer.sample_weights, bool(self._config.model.label_smoothing))


def _select_samples(config: RunConfig, dataset: Dataset) -> dict[str, tuple[np.ndarray, np.ndarray | None]]:
    """Return, by split, the row indices to score and the fold that predicts each row (None if there is one fold)."""
    info = dataset.info
    if info.fold_count > 1:
        # A training row is scored by a network that was trained on it, and a validation row by the one that was not.
        fold_indices = dataset.load_fold_indices()
        row_count = min(count_training_rows(config, info), _MAX_TRAIN_ROW_COUNT)
        return {
            "train": (dataset.splits["train"][:row_count], (fold_indices[:row_count] + 1) % info.fold_count),
            "val": (dataset.splits["val"], fold_indices),
        }
    row_indices = {"train": get_fold_row_indices(config, dataset)[0][:_MAX_TRAIN_ROW_COUNT]}
    row_indices.setdefault(info.monitored_split, dataset.splits[info.monitored_split])
    return {split: (indices, None) for split, indices in row_indices.items()}
