"""Mixed precision within a training step. The weights, the last layer, all scores and the saved model stay float32."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras

from pipeline.config.schema import RunConfig
from pipeline.models.architecture import get_architecture


def select_bfloat16_layers(config: RunConfig, model: keras.Model) -> list[keras.Layer]:
    """Return the layers of `model` that compute in bfloat16: none unless `config.runtime.precision` is bfloat16."""
    is_enabled = config.runtime.precision == "bfloat16"
    return get_architecture(config.model).select_bfloat16_layers(model) if is_enabled else []


@contextmanager
def compute_in_bfloat16(layers: list[keras.Layer]) -> Iterator[None]:
    """Give `layers` the mixed bfloat16 policy within the block."""
    policies = [layer.dtype_policy for layer in layers]
    for layer in layers:
        layer.dtype_policy = "mixed_bfloat16"
    try:
        yield
    finally:
        for layer, policy in zip(layers, policies, strict=True):
            layer.dtype_policy = policy
