"""Encoding of the target, class weights, and decoding of a network's outputs into probabilities and predictions."""

from typing import Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel

from .stored_keys import STORED_MODEL_CONFIG

Label = bool | int | float | str
Task = Literal["classification", "multilabel", "regression"]
IMBALANCE_RATIO = 3  # classes are imbalanced from this ratio of the largest class count to the smallest


class Target(BaseModel, frozen=True):
    """The fitted encoding of the target. Each default reproduces the behaviour of stored models that lack the field."""

    model_config = STORED_MODEL_CONFIG

    task: Task
    columns: list[str]
    classes: list[Label] = []
    class_spellings: list[str] = []  # each class's original text, if it was parsed from text
    # The remaining fields are fitted on the training split.
    class_counts: list[int] = []
    has_rare_labels: bool = False  # for a multi-label target
    uses_class_weights: bool = False
    uses_prior_correction: bool = False  # the trained network's probabilities are corrected for the class weights
    metrics_use_correction: bool = False  # metrics are computed from those corrected probabilities
    prior_correction: list[float] = []  # the factor by which the network overstates the odds of each class or label
    uses_balanced_decision: bool = False  # class weights apply to the decision rule instead of the loss
    threshold: float | None = None  # for two classes: the second is predicted above this probability
    log_scale: bool = False
    prediction_limits: tuple[float | None, float | None] | None = None  # regression predictions are clipped to these
    mean: list[float] = []
    std: list[float] = []
    target_offset: list[float] = []  # subtracted from regression targets; empty for zero
    low: float = 0
    high: float = 1

    @property
    def output_names(self) -> list[str]:
        """Return the name of each output: the class names, or else the target columns."""
        return self.class_spellings or [str(label) for label in self.classes] or self.columns

    @property
    def is_imbalanced(self) -> bool:
        return self.has_rare_labels or (
            bool(self.class_counts) and max(self.class_counts) >= IMBALANCE_RATIO * min(self.class_counts)
        )

    @property
    def encoded_mean(self) -> list[float]:
        """Return the mean of each target column after `target_offset` is subtracted."""
        return (np.array(self.mean) - (self.target_offset or 0)).tolist()

    def compute_class_weights(self) -> np.ndarray:
        """Return inverse-frequency weights: one per class or, for multi-label, shape (2, labels) for values 0 and 1."""
        if self.task == "multilabel":
            positive_rates = np.clip(self.mean, 1e-4, 1 - 1e-4)
            return (0.5 / np.stack([1 - positive_rates, positive_rates])).astype(np.float32)
        return (sum(self.class_counts) / len(self.class_counts) / np.array(self.class_counts)).astype(np.float32)

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` as they are stored: a class index per row, or a float32 column per target."""
        if self.task == "classification":
            return values.astype(np.int32)
        return (values - (self.target_offset or 0)).astype(np.float32)

    def expand_labels(self, encoded: np.ndarray) -> np.ndarray:
        """Return the `encoded` targets with one column per output, which one-hot encodes class indices."""
        if self.task != "classification":
            return encoded
        return (encoded[:, None] == np.arange(len(self.classes))).astype(np.float32)

    def to_original_units(self, outputs: np.ndarray) -> np.ndarray:
        """Return regression `outputs` as float64, with `target_offset` added back."""
        return outputs.astype(np.float64) + (self.target_offset or 0)

    def to_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """Return the probabilities `outputs`, with the bias from class weights removed by any `prior_correction`."""
        if not self.prior_correction:
            return outputs
        corrected = outputs / np.array(self.prior_correction, np.float32)
        total = corrected + 1 - outputs if self.task == "multilabel" else corrected.sum(1, keepdims=True)
        return corrected / total.clip(min=1e-30)

    def expand_binary_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Return `outputs` with one column per class, expanding a single sigmoid output p to (1 - p, p)."""
        return np.concatenate([1 - outputs, outputs], -1) if outputs.shape[-1] < len(self.classes) else outputs

    def predict_labels(self, outputs: np.ndarray) -> np.ndarray:
        """Return each row's class index or, for multi-label, its booleans, from the uncorrected `outputs`."""
        if self.threshold is not None:
            return (outputs[:, 1] > self.threshold).astype(int)
        if self.task == "multilabel":
            return outputs > (np.array(self.mean) if self.uses_balanced_decision else 0.5)
        return (outputs * self.compute_class_weights() if self.uses_balanced_decision else outputs).argmax(1)

    def decode_outputs(self, outputs: np.ndarray) -> pd.DataFrame:
        """Return a network's `outputs` as one prediction column per target, then any `probability_NAME` columns."""
        outputs = self.expand_binary_outputs(outputs)
        columns = ["prediction"] if len(self.columns) == 1 else [f"prediction_{name}" for name in self.columns]
        if self.task == "regression":
            # float32 rounding may put a prediction just outside its limits.
            low, high = self.prediction_limits or (None, None)
            return pd.DataFrame(np.clip(self.to_original_units(outputs), low, high), columns=columns)
        if self.task == "classification":
            labels = {"prediction": pd.Index(self.classes).take(self.predict_labels(outputs))}
        else:
            labels = dict(zip(columns, self.predict_labels(outputs).astype(int).T, strict=True))
        probability_names = (f"probability_{name}" for name in self.output_names)
        return pd.DataFrame(labels | dict(zip(probability_names, self.to_probabilities(outputs).T, strict=True)))
