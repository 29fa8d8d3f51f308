"""Building the Keras model of a run, from encoded rows to logits."""

import keras

from pipeline.config.schema import RunConfig
from pipeline.data.dataset import DataInfo
from pipeline.models.architecture import get_architecture
from pipeline.models.hidden_kernels import mark_hidden_kernel


def build_model(config: RunConfig, info: DataInfo, *, is_trial_rerun: bool = False) -> keras.Model:
    """Return the network of the resolved `config`, with its hidden kernels marked if the optimizer is Muon.

    Equal configs give equal initial weights and dropout masks. See `Architecture.build_network` for `is_trial_rerun`.
    """
    architecture = get_architecture(config.model)
    network = architecture.build_network(config, info, is_trial_rerun=is_trial_rerun)
    if config.optimizer.name == "muon":
        for kernel, matrix_shape in architecture.find_muon_kernels(network, info):
            mark_hidden_kernel(kernel, matrix_shape)
    return network
