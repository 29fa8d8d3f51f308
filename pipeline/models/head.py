"""The output head: from logits to predictions and losses. The last axis holds the outputs; a leading one, the folds."""

import keras
import numpy as np
import tensorflow as tf

from pipeline.config.schema import ModelConfig
from pipeline.models.tensorflow_private import optimization_barrier
from pipeline.serving.target import Target

_EPSILON = 1e-7
_MAX_LOG_LINK_LOGIT = 20.0  # keeps the exponential and its square finite in float32


class OutputHead:
    """The activation `model.head`, the target's units and the loss `model.loss`, of a resolved `model_config`."""

    def __init__(self, model_config: ModelConfig, target: Target) -> None:
        self.model_config, self.target = model_config, target
        # A linear head learns standardized targets, so that one range of learning rates suits any unit.
        self.is_target_scaled = target.task == "regression" and model_config.head == "linear"
        # With a log link, the prediction is the target's mean times exp(logit).
        self.has_log_link = self.is_target_scaled and (target.log_scale or model_config.loss == "poisson")

    def compute_predictions(self, logits: tf.Tensor) -> tf.Tensor:
        """Return probabilities, or values in the encoded target's units. `logits` may be a symbolic Keras tensor."""
        target = self.target
        if self.has_log_link:
            predictions = keras.ops.exp(keras.ops.minimum(logits, _MAX_LOG_LINK_LOGIT))
        else:
            predictions = keras.layers.Activation(self.model_config.head, name="head")(logits)
        if self.is_target_scaled or target.target_offset:
            scale, offset = self._get_scale_and_offset()
            predictions = keras.layers.Rescaling(scale.tolist(), offset.tolist(), name="target_units")(predictions)
        if self.is_target_scaled and target.prediction_limits and len(target.target_offset) <= 1:
            for limit, clip in zip(target.prediction_limits, (keras.ops.maximum, keras.ops.minimum), strict=True):
                if limit is not None:
                    predictions = clip(predictions, limit - sum(target.target_offset))
        return predictions

    def _get_scale_and_offset(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the scale and the offset that map the activation's output to the encoded target."""
        target, target_offset = self.target, np.array(self.target.target_offset or 0.0)
        if self.has_log_link:
            return np.array(target.mean), -target_offset
        if self.is_target_scaled:
            return np.array(target.std), np.array(target.encoded_mean)
        return np.array(1.0), -target_offset

    def invert_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """Return logits that give `predictions`, so that the loss of an ensemble's mean prediction can be computed."""
        values = predictions
        if self.is_target_scaled or self.target.target_offset:
            scale, offset = self._get_scale_and_offset()
            values = (values - offset) / scale
        if self.has_log_link or self.model_config.head == "softmax":
            values = np.log(values.clip(min=_EPSILON))
        elif self.model_config.head == "sigmoid":
            probabilities = values[:, 1:] if len(self.target.classes) == 2 else values
            values = np.log(probabilities.clip(min=_EPSILON)) - np.log((1 - probabilities).clip(min=_EPSILON))
        elif self.model_config.head == "tanh":
            values = np.arctanh(values.clip(_EPSILON - 1, 1 - _EPSILON))
        return values.astype(np.float32)

    def compute_losses(
        self, y: tf.Tensor, logits: tf.Tensor, label_smoothing: float = 0, uses_xla: bool = False
    ) -> tf.Tensor:
        """Return each row's loss, times its class weight. `y` holds class indices, or a column per target."""
        if self.target.classes:
            y = tf.one_hot(y, len(self.target.classes))
            if uses_xla:  # XLA would fuse the one-hot encoding into the loss, which rounds differently from stored runs
                (y,) = optimization_barrier(y)
        expected = y[..., 1:] if logits.shape[-1] < y.shape[-1] else y
        if self.is_target_scaled or self.target.target_offset:
            scale, offset = self._get_scale_and_offset()
            expected = (expected - offset.tolist()) / scale.tolist()
        if label_smoothing:
            class_count = max(2, len(self.target.classes))
            expected = expected * (1 - label_smoothing) + label_smoothing / class_count
        if self.model_config.head == "softmax" and self.model_config.loss == "cross_entropy":
            losses = -tf.reduce_sum(expected * tf.nn.log_softmax(logits), axis=-1)
        else:
            output_losses = self._compute_output_losses(expected, logits)
            if self.target.uses_class_weights and self.target.task == "multilabel":
                output_losses *= tf.where(y > 0.5, *self.target.compute_class_weights()[::-1])
            losses = tf.reduce_mean(output_losses, axis=-1)
        if self.target.uses_class_weights and self.target.classes:
            losses *= tf.linalg.matvec(y, self.target.compute_class_weights())
        return losses

    def _compute_output_losses(self, expected: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Return the loss of each element of `logits`. `expected` is in the units of the activation's output."""
        if self.model_config.loss == "cross_entropy":
            return tf.nn.softplus(logits) - logits * expected
        if self.has_log_link:
            actual = tf.exp(tf.minimum(logits, _MAX_LOG_LINK_LOGIT))
        else:
            actual = keras.activations.get(self.model_config.head)(logits)
        match self.model_config.loss:
            case "poisson":  # half the deviance, which is 0 for an exact prediction
                partial_sum = actual - expected + tf.math.xlogy(expected, expected)
                return partial_sum - expected * tf.minimum(logits, _MAX_LOG_LINK_LOGIT)
            case "mae":
                return tf.abs(actual - expected)
            case "huber":  # quadratic within one standard deviation of the target, and linear beyond
                clipped_error = tf.minimum(error := tf.abs(actual - expected), 1.0)
                return clipped_error * (2 * error - clipped_error)
        return tf.square(actual - expected)
