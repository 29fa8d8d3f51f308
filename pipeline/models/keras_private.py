"""The undocumented part of Keras that models rely on: the counter behind default layer names. tests/models/ pins it."""

from keras.src.utils.naming import reset_uids

__all__ = ["reset_uids"]
