"""The `TrainingBackend` of TensorFlow and Keras."""

from pipeline.models.onnx_conversion import convert_run
from pipeline.training.augmentation import augment_images
from pipeline.training.compiled_trainer import release_tensors
from pipeline.training.device import configure_device
from pipeline.training.trained_model import TrainedEnsemble as wrap_trained_ensemble
from pipeline.training.trained_model import TrainedNetwork as wrap_trained_network
from pipeline.training.trainer_cache import get_compiled_trainer as create_trainer

__all__ = [
    "augment_images",
    "configure_device",
    "convert_run",
    "create_trainer",
    "release_tensors",
    "wrap_trained_ensemble",
    "wrap_trained_network",
]
