"""Stacking one network per cross-validation fold into a single model, which is traced and run as one graph."""

from collections.abc import Callable

import keras


def stack_fold_models(
    build_network: Callable[[], keras.Model], fold_count: int, input_shape: tuple[int, ...]
) -> keras.Model:
    """Return a model from (folds, rows, *input_shape) to (folds, rows, outputs), calling `build_network` per fold."""
    inputs = keras.Input(batch_shape=(fold_count, None, *input_shape), name="features")
    logits = []
    for fold_index, fold_inputs in enumerate(keras.ops.unstack(inputs, fold_count)):
        network = build_network()
        network.name = f"fold_{fold_index}"
        logits.append(network(fold_inputs))
    return keras.Model(inputs, keras.ops.stack(logits))
