"""Layer diagnostics of a trained network: gradient norms, dead and saturated units, and a summary table."""

import keras
import numpy as np
import tensorflow as tf

from pipeline.evaluation.result import LayerStats
from pipeline.models.activations import get_activation_name
from pipeline.training.compiled_trainer import CompiledTrainer

_RECTIFIERS = ("relu", "relu6", "leaky_relu")
_OUTPUT_RANGES = {
    "tanh": (-1, 1),
    "sigmoid": (0, 1),
    "hard_tanh": (-1, 1),
    "hard_sigmoid": (0, 1),
    "softsign": (-1, 1),
}


def compute_layer_stats(trainer: CompiledTrainer, inputs: np.ndarray, targets: np.ndarray) -> list[LayerStats]:
    """Return statistics on one batch for each trainable layer, except for normalization and table embeddings.

    `inputs` and `targets` have a leading fold axis if the trainer is stacked.
    """
    x, y, model = tf.constant(inputs), tf.constant(targets), trainer.model
    activation_layers = [
        layer for layer in model.layers if get_activation_name(layer) in (*_RECTIFIERS, *_OUTPUT_RANGES)
    ]
    outputs = [model.outputs[0], *(layer.output for layer in activation_layers)] if activation_layers else None
    probe = keras.Model(model.inputs[0], outputs) if outputs else None
    with tf.GradientTape() as tape:
        logits, *activations = probe(x, training=False) if probe else [model(x, training=False)]
        loss = tf.reduce_mean(trainer.head.compute_losses(y, logits))
    kernel_layers = [
        layer
        for layer in model.layers
        if layer.trainable_weights and not type(layer).__name__.endswith(("Normalization", "TableEmbedding"))
    ]
    kernels = [layer.trainable_weights[0] for layer in kernel_layers]
    gradients = tape.gradient(loss, kernels, unconnected_gradients="zero")

    stats: list[LayerStats] = []
    for layer in model.layers:
        if layer in kernel_layers:
            gradient_norm = float(tf.linalg.global_norm([gradients[kernel_layers.index(layer)]]))
            stats.append(LayerStats(name=layer.name, gradient_norm=gradient_norm))
        if layer in activation_layers and stats:  # an activation is reported with the trainable layer before it
            values = activations[activation_layers.index(layer)].numpy()
            if trainer.is_stacked:  # each fold has separate units
                values = np.concatenate(values, -1)
            fractions = _measure_inactive_units(str(get_activation_name(layer)), values.reshape(-1, values.shape[-1]))
            stats[-1] = stats[-1].model_copy(update=fractions)
    return stats


def _measure_inactive_units(activation_name: str, values: np.ndarray) -> dict[str, float]:
    """Return the fraction of dead or of saturated units in `values` (rows, units), keyed by its `LayerStats` field.

    A dead unit is never positive. A saturated unit is within 1% of a bound of its range on at least 90% of the rows.
    """
    if activation_name in _RECTIFIERS:
        return {"dead_fraction": float((values.max(0) <= 0).mean())}
    low, high = _OUTPUT_RANGES[activation_name]
    margin = (high - low) / 100
    is_near_bound = (values < low + margin) | (values > high - margin)
    return {"saturated_fraction": float((is_near_bound.mean(0) >= 0.9).mean())}


def summarize_layers(model: keras.Model) -> list[tuple[str, str, str, int]]:
    """Return the name, type, output shape per row and parameter count of each top-level layer of `model`."""
    return [
        (
            layer.name,
            type(layer).__name__,
            " x ".join(map(str, getattr(layer.output, "shape", "")[1:])).removeprefix("None x "),
            layer.count_params(),
        )
        for layer in model.layers
    ]
