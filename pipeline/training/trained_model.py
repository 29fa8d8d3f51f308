"""The two Keras implementations of `TrainedModel`: one trainer's network, and an ensemble of stored runs."""

import functools
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from pipeline.config.schema import RunConfig
from pipeline.data.dataset import Dataset
from pipeline.evaluation.result import Evaluation, LayerStats
from pipeline.models.head import OutputHead
from pipeline.serving.predictor import Predictor
from pipeline.training.compiled_trainer import CompiledTrainer
from pipeline.training.layer_stats import compute_layer_stats, summarize_layers
from pipeline.training.permutation_importance import compute_permutation_importance

_LAYER_STATS_ROW_COUNT = 512  # of all folds together


class _KerasModel:
    """The methods of `TrainedModel` that need only the Keras model from encoded rows to predictions."""

    @property
    def model(self) -> keras.Model:
        raise NotImplementedError

    def predict_encoded(self, inputs: np.ndarray) -> np.ndarray:
        return np.asarray(self.model(inputs))

    def summarize_layers(self) -> list[tuple[str, str, str, int]]:
        return summarize_layers(self.model)

    def count_parameters(self) -> int:
        return self.model.count_params()

    def save_model(self, path: Path) -> None:
        self.model.save(path)


class TrainedNetwork(_KerasModel):
    """The network of `trainer`, at its current weights."""

    def __init__(self, trainer: CompiledTrainer, dataset: Dataset) -> None:
        self.trainer, self.dataset = trainer, dataset

    def predict_with_losses(self, split: str, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_out_of_fold = split == "val" and self.dataset.info.fold_count > 1
        fold_indices = self.dataset.load_fold_indices() if is_out_of_fold else None
        return self.trainer.predict_with_losses(self.trainer.get_weights(), row_indices, fold_indices)

    def get_layer_stats(self) -> list[LayerStats]:
        row_indices, fold_count = self.dataset.splits["train"][:_LAYER_STATS_ROW_COUNT], self.trainer.fold_count
        if self.trainer.is_stacked:
            row_indices = np.tile(row_indices[: _LAYER_STATS_ROW_COUNT // fold_count], (fold_count, 1))
        return compute_layer_stats(self.trainer, self.dataset.load_array("x")[row_indices], self.dataset.y[row_indices])

    def compute_feature_importance(self) -> dict[str, float]:
        return compute_permutation_importance(self.trainer, self.dataset)

    def summarize_layers(self) -> list[tuple[str, str, str, int]]:
        # The inference model would show the stacked networks as a single layer.
        return summarize_layers(self.trainer.model if self.trainer.is_stacked else self.model)

    @property
    def model(self) -> keras.Model:
        return self.trainer.inference_model


class TrainedEnsemble(_KerasModel):
    """The weighted mean of the runs in `member_directories`. `predictions` holds that mean for each split."""

    def __init__(
        self,
        config: RunConfig,
        dataset: Dataset,
        member_directories: Sequence[Path],
        predictions: dict[str, np.ndarray],
    ) -> None:
        self.config, self.dataset, self.member_directories = config, dataset, member_directories
        self._predictions, self._member_weights = predictions, [member.weight for member in config.ensemble]

    def predict_with_losses(self, split: str, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        head, predictions = OutputHead(self.config.model, self.dataset.info.target), self._predictions[split]
        y, logits = tf.constant(self.dataset.y[row_indices]), tf.constant(head.invert_predictions(predictions))
        return predictions, head.compute_losses(y, logits).numpy()

    def get_layer_stats(self) -> list[LayerStats]:
        """Return the statistics of the first member."""
        return Evaluation.from_directory(self.member_directories[0]).layers

    def compute_feature_importance(self) -> dict[str, float]:
        """Return the weighted mean of the members' importances."""
        importances = [Evaluation.from_directory(path).permutation_importances for path in self.member_directories]
        return {
            name: float(np.average([member.get(name, 0) for member in importances], weights=self._member_weights))
            for name in importances[0]
        }

    @functools.cached_property
    def model(self) -> keras.Model:
        inputs, weighted_outputs = keras.Input(self.dataset.info.features.shape, name="rows"), []
        for number, (directory, weight) in enumerate(
            zip(self.member_directories, self._member_weights, strict=True), 1
        ):
            network = Predictor(directory).load_keras_model()
            network.name = f"member_{number}"
            rescaling = keras.layers.Rescaling(weight / sum(self._member_weights), name=f"weight_{number}")
            weighted_outputs.append(rescaling(network(inputs)))
        return keras.Model(inputs, keras.layers.Add(name="sum")(weighted_outputs), name="ensemble")
