"""The fixtures of tests/training/, since these tests run TensorFlow in their own process too."""

from tests.training.conftest import configured_tensorflow, module_store

__all__ = ["configured_tensorflow", "module_store"]
