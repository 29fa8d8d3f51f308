"""Conditional hyperparameters: keys of the dense network that have an effect only for some values of another key."""

from collections.abc import Callable, Mapping
from typing import Any

_HIDDEN_LAYER_FIELDS = ("width", "activation", "slope", "dropout", "batch_norm")
# Each entry is a conditional key, its controlling key, and the predicate that the controlling value must satisfy.
_CONDITIONS: list[tuple[str, str, Callable[[Any], bool]]] = [
    *((f"model.{name}", "model.depth", lambda depth: depth != 0) for name in _HIDDEN_LAYER_FIELDS),
    ("model.taper", "model.depth", lambda depth: depth not in (0, 1)),
    ("model.slope", "model.activation", lambda activation: activation == "leaky_relu"),
    ("model.init_std", "model.init", lambda init: init == "normal"),
    ("model.detail", "model.embedding", lambda embedding: embedding != 0),
]
# In dependency order: each is conditional only on those before it.
CONTROLLING_KEYS = ("model.depth", "model.activation", "model.init", "model.embedding")


def is_key_active(key: str, possible_values: Mapping[str, list[Any]]) -> bool:
    """Return whether `key` can affect training, given the `possible_values` of each dotted key of the config.

    Interpolations are unresolved, so a key that is the source of one, or is controlled by one, counts as active.
    Every key of a custom model is active.
    """
    conditions = [(controlling_key, predicate) for name, controlling_key, predicate in _CONDITIONS if name == key]
    if not conditions or "model._target_" in possible_values or f"${{{key}}}" in repr(possible_values):
        return True
    return all(
        any("${" in str(value) or predicate(value) for value in possible_values.get(controlling_key, [None]))
        for controlling_key, predicate in conditions
    )
