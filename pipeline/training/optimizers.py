"""Building the Keras optimizer that the `optimizer` section of a config describes."""

import keras

from pipeline.config.schema import OptimizerConfig
from pipeline.training.keras_private import FusedAdam, FusedMomentum, Muon


def build_optimizer(config: OptimizerConfig) -> keras.Optimizer:
    """Return a new optimizer, without variables yet. The keys of `config` are its constructor's arguments."""
    options = config.model_dump(exclude={"name"}) | {"weight_decay": config.weight_decay or None}
    optimizer_classes = {
        "adam": FusedAdam,
        "adamw": FusedAdam,  # Keras's AdamW is its Adam with a weight decay
        "sgd": FusedMomentum if options.get("momentum") else keras.optimizers.SGD,
        "rmsprop": keras.optimizers.RMSprop,
        "muon": Muon,
    }
    return optimizer_classes[config.name](**options)
