"""Custom models and a metric as a user would write them, including some that fail on purpose."""

import os
import signal
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import keras

if TYPE_CHECKING:
    from collections.abc import Sequence


@dataclass
class KernelOptions:
    size: "int" = 3  # noqa: UP037 - a string annotation makes `dataclass` look this module up in sys.modules


class DoublingLayer(keras.layers.Layer):
    def call(self, x):
        return 2 * x


def convolutional(input_shape: Sequence[int], outputs, filters=8, activation="relu"):
    """Return a convolutional network with a custom layer and dropout."""
    return keras.Sequential(
        [
            keras.Input(input_shape),
            keras.layers.Reshape((*input_shape, 1)),
            keras.layers.Conv2D(filters, KernelOptions().size, activation=activation),
            DoublingLayer(),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.1),
            keras.layers.Dense(outputs),
        ]
    )


def build_faulty(input_shape, outputs, fault="none"):
    """Return a linear model, or fail by `fault`: raise, kill, hang (idle), spin (busy) or softmax (no logits).

    Before a kill, it appends one character to the file that the environment variable CRASH_LOG_PATH names.
    """
    if fault == "raise":
        raise RuntimeError("this model is broken")
    if fault == "kill":
        with Path(os.environ["CRASH_LOG_PATH"]).open("a") as file:
            file.write("x")
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        threading.Event().wait()
    while fault == "spin":
        pass
    activation = "softmax" if fault == "softmax" else None
    return keras.Sequential([keras.Input(input_shape), keras.layers.Flatten(), keras.layers.Dense(outputs, activation)])


def not_a_number(y_true, y_pred):
    """Return NaN, as an invalid metric."""
    return float("nan")


class DigammaLayer(keras.Layer):
    """Applies an operation that ONNX lacks."""

    def call(self, x):
        import tensorflow as tf

        return tf.math.digamma(2 + tf.abs(x))


def unconvertible(input_shape, outputs):
    """Return a model that cannot be converted to ONNX."""
    return keras.Sequential(
        [keras.Input(input_shape), keras.layers.Flatten(), DigammaLayer(), keras.layers.Dense(outputs)]
    )


def build_compiled(input_shape, outputs):
    """Return a compiled model, which training rejects."""
    model = build_faulty(input_shape, outputs)
    model.compile("sgd", "hinge")
    return model
