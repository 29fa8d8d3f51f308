"""The undocumented part of TensorFlow that models rely on: XLA's optimization barrier."""

from tensorflow.compiler.tf2xla.python.xla import optimization_barrier

__all__ = ["optimization_barrier"]
