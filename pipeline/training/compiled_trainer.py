"""The compiled epoch: a loop over batches that never returns to Python, for any Keras model and optimizer."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from pipeline.config.schema import RunConfig
from pipeline.data.dataset import Dataset
from pipeline.models.architecture import get_architecture
from pipeline.models.head import OutputHead
from pipeline.training.augmentation import augment_images
from pipeline.training.backend import Weights
from pipeline.training.keras_private import has_batch_statistics
from pipeline.training.mixed_precision import compute_in_bfloat16, select_bfloat16_layers
from pipeline.training.optimizers import build_optimizer
from pipeline.training.tensorflow_private import TracedFunction

# Of the weights, per epoch of weight averaging. Consecutive steps are nearly equal, and a snapshot reads all weights.
_MAX_SNAPSHOT_COUNT = 32
_PREDICTION_BATCH_SIZE = 1024
_MAX_CHUNK_LOGITS = 4_000_000  # of all folds, held in memory at once
_STATISTICS_BATCH_COUNT = 40  # leaves 1.5% of the old batch statistics, at a momentum of 0.9


class DatasetTensors(NamedTuple):
    """All rows of a data set."""

    x: tf.Tensor
    y: tf.Tensor
    sample_weights: tf.Tensor  # empty if the rows are unweighted


class CompiledTrainer:
    """The `Trainer` of a Keras `model` from `build_model`. Each of its graphs is traced at its first call."""

    def __init__(self, config: RunConfig, dataset: Dataset, model: keras.Model) -> None:
        info = dataset.info
        self.data_directory = dataset.directory  # not `dataset`, whose memory maps would outlive the run in the cache
        self.model, self.head = model, OutputHead(config.model, info.target)
        self.is_stacked, self.fold_count, self.input_shape = info.has_fold_axis, info.fold_count, info.features.shape
        self.variables = model.trainable_variables + model.non_trainable_variables
        self.parameter_count = model.count_params()
        self._architecture, self._augment_config = get_architecture(config.model), config.augment
        self._uses_xla = config.runtime.xla is True
        self._bfloat16_layers = select_bfloat16_layers(config, model)
        self._has_batch_statistics = has_batch_statistics(model)
        self._has_sample_weights = bool(getattr(config.data, "weight", None))

        self.optimizer = build_optimizer(config.optimizer)
        self.optimizer.build(model.trainable_variables)
        self._initial_optimizer_state = [tf.identity(variable.value) for variable in self.optimizer.variables]
        self._weight_sums = [tf.Variable(tf.zeros(variable.shape)) for variable in model.trainable_variables]
        self._augmentation_seed = tf.Variable(config.seed, dtype=tf.int64)
        self.set_initial_weights(model, config.seed)

        x_spec, vector_spec = tf.TensorSpec([None, *info.features.shape]), tf.TensorSpec([None])
        if info.target.classes:
            y_spec = tf.TensorSpec([None], tf.int32)
        else:
            y_spec = tf.TensorSpec([None, len(info.target.output_names)])
        weight_specs = [tf.TensorSpec(variable.shape, variable.dtype) for variable in self.variables]
        batch_shape = [info.fold_count, None] if info.has_fold_axis else [None]  # of row indices
        batch_spec, batches_spec = tf.TensorSpec(batch_shape, tf.int32), tf.TensorSpec([None, *batch_shape], tf.int32)
        trace_function = functools.partial(TracedFunction, autograph=self._architecture.needs_autograph)
        self.train_steps = trace_function(
            self._trace_train_steps,
            [x_spec, y_spec, vector_spec, batches_spec, vector_spec, vector_spec],
            jit_compile=config.runtime.xla,
        )
        self._predict_batch = trace_function(self._trace_predict_batch, [weight_specs, x_spec, y_spec, batch_spec])
        self._update_statistics = trace_function(self._trace_update_statistics, [weight_specs, x_spec, batches_spec])
        self._pop_mean_weights = trace_function(self._trace_pop_mean_weights, [])

    def _trace_train_steps(
        self,
        x: tf.Tensor,
        y: tf.Tensor,
        sample_weights: tf.Tensor,
        batches: tf.Tensor,
        learning_rates: tf.Tensor,
        snapshot_factors: tf.Tensor,
    ) -> None:
        """Take one optimizer step per entry of `batches`, which holds row indices: (steps, [folds,] batch size).

        After each step, add the weights times that step's entry of `snapshot_factors` to the running sums.
        """
        trainable = self.model.trainable_variables

        def add_snapshot(factor: tf.Tensor) -> None:
            for weight_sum, variable in zip(self._weight_sums, trainable, strict=True):
                weight_sum.assign_add(factor * variable.value)

        def train_step(step: tf.Tensor) -> list[tf.Tensor]:
            row_indices, factor = tf.gather(batches, step), tf.gather(snapshot_factors, step)
            inputs = tf.gather(x, row_indices)
            if self._augment_config.is_enabled:
                seed = tf.stack([self._augmentation_seed, tf.cast(self.optimizer.iterations, tf.int64)])
                augmented = augment_images(self._augment_config, inputs, self.input_shape, seed)
                inputs = tf.ensure_shape(augmented, inputs.shape)
            with tf.GradientTape() as tape, compute_in_bfloat16(self._bfloat16_layers):
                logits = tf.cast(self.model(inputs, training=True), tf.float32)
                smoothing = float(self.head.model_config.label_smoothing)
                losses = self.head.compute_losses(tf.gather(y, row_indices), logits, smoothing, self._uses_xla)
                if self._has_sample_weights:
                    losses *= tf.gather(sample_weights, row_indices)
                penalties = self.model.losses
            # The total loss is the mean over rows, summed over folds, plus the penalties. Its value is never used, and
            # passing its gradient with respect to each term saves the forty small operations that would compute it.
            loss_gradients = tf.fill(shape := tf.shape(row_indices), 1 / tf.cast(shape[-1], tf.float32))
            gradients = tape.gradient([losses, *penalties], trainable, [loss_gradients, *map(tf.ones_like, penalties)])
            self.optimizer.learning_rate = tf.gather(learning_rates, step)
            self.optimizer.apply(gradients, trainable)
            tf.cond(factor > 0, lambda: add_snapshot(factor), lambda: None)
            return [step + 1]

        tf.while_loop(lambda step: step < tf.shape(batches)[0], train_step, [0], parallel_iterations=1)

    def _trace_pop_mean_weights(self) -> Weights:
        """Return the running sums as `Weights`, with the current non-trainable values, and reset the sums to zero."""
        means = [weight_sum.read_value() for weight_sum in self._weight_sums]
        for weight_sum, mean in zip(self._weight_sums, means, strict=True):
            weight_sum.assign(tf.raw_ops.ZerosLike(x=mean))  # tf.zeros_like would put a constant into the graph
        return means + [variable.value.read_value() for variable in self.model.non_trainable_variables]

    def _call_stateless(self, weights: Weights, inputs: tf.Tensor, training: bool) -> tuple[tf.Tensor, Weights]:
        """Return the logits for `inputs` under `weights`, and `weights` with the non-trainable values updated."""
        trainable, non_trainable = weights[: len(self._weight_sums)], weights[len(self._weight_sums) :]
        logits, non_trainable = self.model.stateless_call(trainable, non_trainable, inputs, training=training)
        return logits, trainable + non_trainable

    def _trace_predict_batch(
        self, weights: Weights, x: tf.Tensor, y: tf.Tensor, row_indices: tf.Tensor
    ) -> list[tf.Tensor]:
        """Return the predictions, losses and logits of `row_indices`, whose shape is ([folds,] rows)."""
        logits, _ = self._call_stateless(weights, tf.gather(x, row_indices), training=False)
        predictions = self.head.compute_predictions(logits)
        return [predictions, self.head.compute_losses(tf.gather(y, row_indices), logits), logits]

    def _trace_update_statistics(self, weights: Weights, x: tf.Tensor, batches: tf.Tensor) -> Weights:
        """Return `weights` with the batch normalization statistics updated by a forward pass on each of `batches`."""

        def run_forward_pass(weights: Weights, row_indices: tf.Tensor) -> Weights:
            return self._call_stateless(weights, tf.gather(x, row_indices), training=True)[1]

        return tf.foldl(run_forward_pass, batches, weights, parallel_iterations=1)

    def train_epoch(
        self, row_order: np.ndarray, batch_size: int, learning_rates: np.ndarray, average_weights: bool
    ) -> Weights:
        """Train for one epoch, and return the weights to evaluate. See `Trainer.train_epoch`."""
        tensors, step_count = load_tensors(self.data_directory), len(learning_rates)
        snapshot_factors = np.zeros(step_count, np.float32)
        if average_weights:
            snapshot_factors[:: -int(np.ceil(step_count / _MAX_SNAPSHOT_COUNT))] = 1  # counted from the last step
            snapshot_factors /= snapshot_factors.sum()
        full_count = row_order.shape[-1] // batch_size
        batches = row_order[..., : full_count * batch_size].reshape(*row_order.shape[:-1], full_count, batch_size)
        batches = np.moveaxis(batches, -2, 0)
        self.train_steps(*tensors, batches, learning_rates[:full_count], snapshot_factors[:full_count])
        if full_count < step_count:  # a partial batch needs a separate call, since XLA requires one shape per loop
            partial_batch = row_order[None, ..., full_count * batch_size :]
            self.train_steps(*tensors, partial_batch, learning_rates[full_count:], snapshot_factors[full_count:])
        if not average_weights:
            return self.get_weights()
        mean_weights = self._pop_mean_weights()
        if not self._has_batch_statistics:
            return mean_weights
        # Averaged weights give other activations than those of any step, so the batch statistics are recomputed.
        statistics_batches = np.resize(batches, (_STATISTICS_BATCH_COUNT, *batches.shape[1:]))
        return self._update_statistics(mean_weights, tensors.x, statistics_batches)

    def predict_with_losses(
        self,
        weights: Weights,
        row_indices: np.ndarray,
        fold_indices: np.ndarray | None = None,
        tensors: DatasetTensors | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return what `Trainer.predict_with_losses` specifies. `tensors`, unless None, replaces the data set."""
        x, y, _ = tensors or load_tensors(self.data_directory)
        row_count, target = len(row_indices), self.head.target
        if fold_indices is None or not self.is_stacked:
            positions = np.arange(row_count)
            batch_indices = (
                np.broadcast_to(row_indices, (self.fold_count, row_count)) if self.is_stacked else row_indices
            )
        else:
            # Group the row indices by fold, and pad each group with index 0 to the length of the longest.
            positions = pd.Series(fold_indices).groupby(fold_indices).cumcount().to_numpy()
            batch_indices = np.zeros((self.fold_count, positions.max() + 1), np.int32)
            batch_indices[fold_indices, positions] = row_indices

        output_count = len(target.output_names)
        predictions, losses = np.empty((row_count, output_count), np.float32), np.empty(row_count, np.float32)
        batches_per_chunk = max(1, _MAX_CHUNK_LOGITS // (_PREDICTION_BATCH_SIZE * self.fold_count * output_count))
        chunk_size = _PREDICTION_BATCH_SIZE * batches_per_chunk
        for start in range(0, batch_indices.shape[-1], chunk_size):
            selected = np.flatnonzero((start <= positions) & (positions < start + chunk_size))
            *results, logits = self._predict_chunk(weights, x, y, batch_indices[..., start : start + chunk_size])
            if self.is_stacked and fold_indices is None:
                mean_logits = tf.constant(logits.mean(0))
                results = [
                    self.head.compute_predictions(mean_logits),
                    self.head.compute_losses(tf.gather(y, row_indices[selected]), mean_logits),
                ]
            elif self.is_stacked and fold_indices is not None:
                results = [values[fold_indices[selected], positions[selected] - start] for values in results]
            predictions[selected], losses[selected] = target.expand_binary_outputs(np.asarray(results[0])), results[1]
        return predictions, losses

    def _predict_chunk(self, weights: Weights, x: tf.Tensor, y: tf.Tensor, row_indices: np.ndarray) -> list[np.ndarray]:
        """Return the predictions, losses and logits of `row_indices` ([folds,] rows), computed batch by batch."""
        batch_results = [
            self._predict_batch(weights, x, y, row_indices[..., start : start + _PREDICTION_BATCH_SIZE])
            for start in range(0, row_indices.shape[-1], _PREDICTION_BATCH_SIZE)
        ]
        return [
            np.concatenate([tensor.numpy() for tensor in tensors], row_indices.ndim - 1)
            for tensors in zip(*batch_results, strict=True)
        ]

    def get_weights(self) -> Weights:
        return [variable.value.read_value() for variable in self.variables]

    def scale_output_weights(self, weights: Weights, factor: float) -> Weights:
        """Return `weights` with the logits multiplied by `factor`. The architecture must support calibration."""
        return self._architecture.scale_logits(self.model, weights, factor)

    def get_state(self) -> list[np.ndarray]:
        """Return all that is needed to resume training: weights, dropout's counters and the optimizer's variables."""
        return [variable.numpy() for variable in self.variables + self.optimizer.variables]

    def restore_state(self, values: Sequence[Any]) -> None:
        """Assign all variables if `values` comes from `get_state`, or only the model's if from `get_weights`."""
        for variable, value in zip(self.variables + self.optimizer.variables, values, strict=False):
            variable.value.assign(value)

    def get_captured_variables(self) -> list[tf.Variable]:
        """Return every variable that `train_steps` reads or writes."""
        keras_variables = self.variables + self.optimizer.variables
        return [*(variable.value for variable in keras_variables), *self._weight_sums, self._augmentation_seed]

    def set_initial_weights(self, model: keras.Model, seed: int) -> None:
        """Make `reset_state` restore the current weights of `model`, which was built with `seed`."""
        self.seed = seed
        variables = model.trainable_variables + model.non_trainable_variables
        self._initial_weights = [variable.value.read_value() for variable in variables]

    def reset_state(self) -> None:
        """Restore the initial weights, the initial optimizer state and the augmentation seed, for a new run."""
        self.restore_state(self._initial_weights + self._initial_optimizer_state)
        self._augmentation_seed.assign(self.seed)
        for weight_sum in self._weight_sums:
            weight_sum.assign(tf.zeros(weight_sum.shape))

    def hash_weights(self) -> str:
        return hashlib.sha256(b"".join(array.tobytes() for array in self.model.get_weights())).hexdigest()

    @functools.cached_property
    def inference_model(self) -> keras.Model:
        """The model from encoded rows to predictions. It averages logits, as mean probabilities are underconfident."""
        if not self.is_stacked:
            predictions = self.head.compute_predictions(self.model.outputs[0])
            return keras.Model(self.model.inputs[0], predictions, name=self.model.name)
        inputs = keras.Input(self.input_shape, name="rows")
        logits = self.model(keras.ops.stack([inputs for _ in range(self.fold_count)]))
        return keras.Model(inputs, self.head.compute_predictions(keras.ops.mean(logits, axis=0)), name="mean_of_folds")


@functools.lru_cache(maxsize=1)
def load_tensors(prepared_directory: Path) -> DatasetTensors:
    """Return the data set in `prepared_directory` on the current device, cached until `release_tensors`.

    On a CPU, `x` is backed by the memory-mapped file, so all workers share one copy. A GPU copies it once.
    """
    dataset = Dataset.from_directory(prepared_directory)
    x = tf.identity(tf.experimental.dlpack.from_dlpack(dataset.load_array("x").__dlpack__()))
    y, sample_weights = tf.constant(dataset.y), dataset.load_sample_weights()
    return DatasetTensors(x, y, tf.zeros(0) if sample_weights is None else tf.constant(sample_weights))


def release_tensors() -> None:
    """Unmap the data set's files, which a network file system cannot delete while they are in use."""
    load_tensors.cache_clear()
