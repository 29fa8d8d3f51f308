"""Identifying the activation function of a Keras layer."""

import keras


def get_activation_name(layer: keras.Layer | None) -> str | None:
    """Return the name of the activation that `layer` applies, such as "relu", or None if it has none or is None."""
    if isinstance(layer, keras.layers.LeakyReLU | keras.layers.ReLU):
        return "leaky_relu" if layer.negative_slope else "relu"
    return getattr(getattr(layer, "activation", None), "__name__", None)
