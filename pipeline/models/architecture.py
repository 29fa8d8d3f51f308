"""The interface of a model architecture.

To add an architecture, give its config class an `architecture_name`, implement `Architecture` in a module of its own,
and list it in `_ARCHITECTURES`. That module imports Keras only within methods, since commands count parameters too.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from pipeline.config.schema import ModelConfig, RunConfig
from pipeline.models.custom import CustomArchitecture
from pipeline.models.mlp import MLPArchitecture

if TYPE_CHECKING:
    import keras

    from pipeline.data.dataset import DataInfo, Dataset


class Architecture(Protocol):
    """The operations that depend on the kind of network, for one `model` section of a config.

    A `network` is a result of `build_network`.
    """

    supports_xla: bool  # whether runtime.xla=auto may compile it
    supports_bfloat16: bool  # whether runtime.precision=auto may select bfloat16
    supports_calibration: bool  # whether it implements `scale_logits`
    supports_trainer_reuse: bool  # whether resetting its variables resets all of its state
    needs_autograph: bool  # whether its layers may use Python control flow on tensors

    def resolve_auto_values(self, info: DataInfo) -> dict[str, Any]:
        """Return the values for this data of the architecture's own `model` keys. Raise InputError if none works."""

    def count_parameters(self, info: DataInfo) -> int:
        """Return the parameter count of all folds together, without importing TensorFlow."""

    def build_network(self, config: RunConfig, info: DataInfo, *, is_trial_rerun: bool = False) -> keras.Model:
        """Return a new model from encoded rows to logits, with a leading fold axis on both if `info.has_fold_axis`.

        `config.seed` determines its initial weights and its dropout masks. `is_trial_rerun` means that a trial has
        trained this model, possibly under an earlier release, so checks that were added since are skipped.
        """

    def has_fitted_weights(self) -> bool:
        """Return whether `fit_frozen_weights` makes the initial weights depend on the training rows."""

    def fit_frozen_weights(self, network: keras.Model, dataset: Dataset) -> None:
        """Assign the non-trainable weights of `network` that are computed from the training rows, if it has any."""

    def scale_logits(self, network: keras.Model, weights: list[Any], factor: float) -> list[Any]:
        """Return `weights`, the trainable values and then the others, changed to multiply the logits by `factor`."""

    def find_muon_kernels(self, network: keras.Model, info: DataInfo) -> list[tuple[keras.Variable, tuple[int, ...]]]:
        """Return each kernel that Muon orthogonalizes, with its shape as a matrix: ([folds,] inputs, outputs)."""

    def select_bfloat16_layers(self, network: keras.Model) -> list[keras.Layer]:
        """Return the layers that may compute in bfloat16, which excludes the output layer.

        Such a layer rounds its inputs, and bfloat16 holds integers only up to 256, so none may receive category codes.
        """


_ARCHITECTURES: dict[str, Callable[[Any], Architecture]] = {"mlp": MLPArchitecture, "custom": CustomArchitecture}


def get_architecture(model_config: ModelConfig) -> Architecture:
    """Return the architecture that `model_config.architecture_name` names, bound to `model_config`."""
    return _ARCHITECTURES[model_config.architecture_name](model_config)
