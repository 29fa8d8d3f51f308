"""The interface between the stages and TensorFlow, so that tests can substitute a stub trainer."""

import importlib
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

from pipeline.config.schema import AugmentConfig, RunConfig
from pipeline.data.dataset import Dataset
from pipeline.evaluation.result import LayerStats

BACKEND_VARIABLE = "DENSESWEEP_TRAINING_BACKEND"  # the name of a module that implements `TrainingBackend`

type Weights = list[Any]  # one tensor per model variable: the trainable ones, then the others


class Trainer(Protocol):
    """One network, or one per cross-validation fold, with its optimizer and its data set."""

    parameter_count: int

    def train_epoch(
        self, row_order: np.ndarray, batch_size: int, learning_rates: np.ndarray, average_weights: bool
    ) -> Weights:
        """Train on the row indices in `row_order`, of shape ([folds,] rows), with one of `learning_rates` per step.

        Return the weights to evaluate: their mean over the epoch if `average_weights`, else those of the last step.
        """

    def predict_with_losses(
        self, weights: Weights, row_indices: np.ndarray, fold_indices: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return predictions (rows, outputs) and losses (rows,) under `weights`, without dropout or penalties.

        `fold_indices` selects each row's network; if None, logits are averaged over folds.
        """

    def get_weights(self) -> Weights: ...

    def scale_output_weights(self, weights: Weights, factor: float) -> Weights:
        """Return `weights` with the logits multiplied by `factor`, for temperature scaling."""

    def get_state(self) -> list[np.ndarray]:
        """Return all that a checkpoint needs: the weights, then the optimizer's variables."""

    def restore_state(self, values: Sequence[Any]) -> None:
        """Assign `values`, which come from `get_state` or from `get_weights`."""

    def hash_weights(self) -> str:
        """Return the SHA-256 of the current weights."""


class TrainedModel(Protocol):
    """A trained network or ensemble, as the evaluation stage uses it."""

    def predict_with_losses(self, split: str, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return predictions and losses for the `row_indices` of `split`. Validation predictions are out-of-fold."""

    def predict_encoded(self, inputs: np.ndarray) -> np.ndarray:
        """Return the model's outputs for the encoded rows in `inputs`."""

    def get_layer_stats(self) -> list[LayerStats]:
        """Return each layer's gradient norm and its fractions of dead and saturated units."""

    def compute_feature_importance(self) -> dict[str, float]:
        """Return the permutation importance of each table column, by name."""

    def summarize_layers(self) -> list[tuple[str, str, str, int]]:
        """Return each layer's name, type, output shape and parameter count."""

    def count_parameters(self) -> int: ...

    def save_model(self, path: Path) -> None:
        """Write the model, from encoded rows to predictions, to `path`."""


class TrainingBackend(Protocol):
    """The functions of a backend module."""

    def configure_device(self, thread_count: int, gpu_id: str | None, /) -> AbstractContextManager[None]:
        """Set up this process for the GPU `gpu_id`, or the CPU if None. Return the scope in which to train."""

    def create_trainer(self, config: RunConfig, dataset: Dataset, /, *, is_trial_rerun: bool = False) -> Trainer:
        """Return a trainer at the initial weights of `config`. See `Architecture.build_network` for the option."""

    def wrap_trained_network(self, trainer: Any, dataset: Dataset, /) -> TrainedModel:
        """Return the model that `trainer`, from `create_trainer`, holds now."""

    def wrap_trained_ensemble(
        self, config: RunConfig, dataset: Dataset, directories: Sequence[Path], predictions: dict[str, np.ndarray], /
    ) -> TrainedModel:
        """Return the ensemble of the runs in `directories`. `predictions` holds its predictions by split."""

    def augment_images(
        self, config: AugmentConfig, images: np.ndarray, shape: Sequence[int], seed: np.ndarray, /
    ) -> Any:
        """Return `images`, each of `shape`, with the random augmentation that the two integers in `seed` select."""

    def convert_run(self, run_directory: Path, /) -> None:
        """Write the ONNX version of the model in `run_directory`, or the reason why it has none."""

    def release_tensors(self) -> None:
        """Unmap the data set's files, which a network file system cannot delete while they are in use."""


def load_backend() -> TrainingBackend:
    """Import and return the backend. The default imports TensorFlow, which takes seconds and only workers need."""
    module_name = os.environ.get(BACKEND_VARIABLE, "pipeline.training.tensorflow_backend")
    return cast(TrainingBackend, importlib.import_module(module_name))
