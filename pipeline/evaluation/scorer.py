"""Score one set of rows by every metric that a run records."""

import numpy as np

from pipeline.config.schema import RunConfig
from pipeline.data.dataset import Dataset
from pipeline.evaluation.calibration import fit_prior_correction
from pipeline.evaluation.metrics import (
    MetricInputs,
    compute_row_scores,
    list_default_metrics,
    tune_decision_rule,
    uses_probabilities,
)
from pipeline.serving.target import Target


class Scorer:
    """Score model outputs for the rows of `dataset` at `row_indices`, by the default metrics and the objective."""

    def __init__(self, config: RunConfig, dataset: Dataset, row_indices: np.ndarray) -> None:
        self.target, self.objective = dataset.info.target, config.train.metric
        self.y, weights = dataset.y[row_indices], dataset.load_sample_weights()
        self.sample_weights = (
            None if weights is None else weights[row_indices] / weights[row_indices].mean(dtype=np.float64)
        )
        self.metric_names = list(dict.fromkeys([*list_default_metrics(self.target), *filter(None, [self.objective])]))
        self._threshold = config.train.threshold
        # Other heads output raw scores, which are not corrected.
        self._is_correctable = self.target.uses_prior_correction and config.model.head in ("softmax", "sigmoid")
        self.needs_correction = self.target.metrics_use_correction and uses_probabilities(self.objective)

    def correct_target(self, outputs: np.ndarray) -> Target:
        """Return the target with the correction for class weights, fitted on `outputs` for these rows."""
        return fit_prior_correction(self.target, outputs, self.y) if self._is_correctable else self.target

    def tune_decision_rule(self, outputs: np.ndarray, target: Target) -> Target:
        """Return `target` with the decision rule that maximizes the run's objective on `outputs` for these rows."""
        if self._threshold is not None:
            return target.model_copy(update={"threshold": self._threshold})
        return tune_decision_rule(MetricInputs(self.y, outputs, target, self.sample_weights), self.objective)

    def compute_row_scores(self, outputs: np.ndarray, losses: np.ndarray, target: Target) -> dict[str, np.ndarray]:
        """Return each row's loss and scores, by metric. `target` supplies the decision rule and the correction."""
        inputs = MetricInputs(self.y, outputs, target, self.sample_weights)
        return {"loss": inputs.apply_weights(losses)} | compute_row_scores(inputs, self.metric_names)
