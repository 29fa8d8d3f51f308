"""Input and output shapes that the architectures and the rules for `auto` share. Importing it loads no pandas."""

from typing import TYPE_CHECKING

from pipeline.config.schema import ModelConfig

if TYPE_CHECKING:
    from pipeline.data.dataset import DataInfo
    from pipeline.serving.target import Target


def count_output_units(model_config: ModelConfig, target: Target) -> int:
    """Return the number of logits per row: one for a binary `target` under a sigmoid head, else one per output."""
    return 1 if model_config.head == "sigmoid" and len(target.classes) == 2 else len(target.output_names)


def has_image_inputs(info: DataInfo) -> bool:
    """Return whether each row has the shape of an image with a height and a width above 1."""
    from pipeline.serving.features import is_image  # imports pandas, which would delay a config error

    return is_image(info.features.shape) and min(info.features.shape[:2]) > 1
