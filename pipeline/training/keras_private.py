"""The undocumented parts of Keras that training relies on, chiefly for fused optimizers. tests/training/ pins each."""

import functools
from typing import Any

import keras
import tensorflow as tf
from keras.src.saving import saving_lib

from pipeline.models.hidden_kernels import get_matrix_shape
from pipeline.training.newton_schulz import orthogonalize_matrices

type _BetaPowers = tuple[tf.Tensor, tf.Tensor]  # beta_1 and beta_2 to the step number, for Adam's bias correction


def has_batch_statistics(model: keras.Model) -> bool:
    """Return whether `model` contains batch normalization, at any depth."""
    return any(variable.name == "moving_mean" for variable in model.non_trainable_variables)


@functools.cache  # a second call must not wrap the function again
def cache_saving_attributes() -> None:
    """Speed up `Model.save`, whose own cache of skipped attributes is read under another key than it is written."""
    saving_lib.get_attr_skipset = functools.cache(saving_lib.get_attr_skipset)


class FusedAdam(keras.optimizers.Adam):
    """Adam with TensorFlow's fused kernel, which makes one pass over the weights where Keras makes a dozen."""

    def _backend_update_step(
        self, gradients: list[tf.Tensor], variables: list[keras.Variable], learning_rate: tf.Tensor
    ) -> None:
        step = tf.cast(self.iterations + 1, tf.float32)
        powers = tf.pow(self.beta_1, step), tf.pow(self.beta_2, step)  # once per step, not per variable
        for gradient, variable in zip(gradients, variables, strict=True):
            self._update_variable(gradient, variable.value, self._get_variable_index(variable), learning_rate, powers)

    def _update_variable(
        self, gradient: tf.Tensor, variable: tf.Variable, index: int, learning_rate: tf.Tensor, powers: _BetaPowers
    ) -> None:
        """Apply `gradient` to `variable`, whose moments are at `index`."""
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].value.handle,
            v=self._velocities[index].value.handle,
            beta1_power=powers[0],
            beta2_power=powers[1],
            lr=learning_rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )


class Muon(FusedAdam):
    """Updates hidden kernels by their orthogonalized momentum (Jordan et al., 2024), and other variables by Adam."""

    def __init__(self, momentum: float, **options: Any) -> None:
        super().__init__(beta_1=momentum, beta_2=0.95, **options)

    def build(self, variables: list[keras.Variable]) -> None:
        self._matrix_shapes = [get_matrix_shape(variable) for variable in variables]
        super().build(variables)

    def _update_variable(
        self, gradient: tf.Tensor, variable: tf.Variable, index: int, learning_rate: tf.Tensor, powers: _BetaPowers
    ) -> None:
        if (matrix_shape := self._matrix_shapes[index]) is None:
            super()._update_variable(gradient, variable, index, learning_rate, powers)
            return
        momentum = self._momentums[index].value
        momentum.assign(new_momentum := self.beta_1 * momentum + gradient)
        scale = (
            0.2 * max(matrix_shape[-2:]) ** 0.5
        )  # matches the size of Adam's update, so one learning rate suits both
        direction = orthogonalize_matrices(tf.reshape(self.beta_1 * new_momentum + gradient, matrix_shape))
        variable.assign_sub(learning_rate * scale * tf.reshape(direction, variable.shape))


class FusedMomentum(keras.optimizers.SGD):
    """SGD with momentum, with TensorFlow's fused kernel."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle,
            accum=self.momentums[self._get_variable_index(variable)].value.handle,
            lr=learning_rate,
            grad=gradient,
            momentum=self.momentum,
            use_nesterov=self.nesterov,
        )
