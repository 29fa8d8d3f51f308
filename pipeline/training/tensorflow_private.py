"""The undocumented parts of TensorFlow that training relies on. tests/training/ pins each."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.util._pywrap_util_port import IsMklEnabled


def is_runtime_initialized() -> bool:
    """Return whether TensorFlow has run an operation in this process, which fixes its thread pools and devices."""
    return context.context()._context_handle is not None


def is_onednn_enabled() -> bool:
    """Return whether TensorFlow uses oneDNN's kernels. It reads TF_ENABLE_ONEDNN_OPTS only once per process."""
    return IsMklEnabled()


class TracedFunction:
    """A `tf.function` of one `signature`, called without argument checks, which take longer than a small epoch."""

    def __init__(self, function: Callable[..., Any], signature: list[Any], **options: Any) -> None:
        self.function = tf.function(function, signature, **options)
        self._dtypes = [spec.dtype for spec in tf.nest.flatten(signature)]

    @functools.cached_property
    def concrete_function(self) -> Any:
        return self.function.get_concrete_function()

    @functools.cached_property
    def _captured_inputs(self) -> list[tf.Tensor]:
        return self.concrete_function.captured_inputs

    def __call__(self, *arguments: Any) -> Any:
        tensors = [
            argument if isinstance(argument, tf.Tensor) else tf.constant(argument, dtype)
            for argument, dtype in zip(tf.nest.flatten(arguments), self._dtypes, strict=True)
        ]
        return self.concrete_function._call_flat(tensors, self._captured_inputs)
