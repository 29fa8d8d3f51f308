"""The interface that all architectures implement."""

import subprocess
import sys
import typing

import pytest

from pipeline.config.schema import ModelConfig
from pipeline.models.architecture import Architecture, get_architecture


@pytest.mark.parametrize("config_class", ModelConfig.__subclasses__())
def test_every_model_config_has_a_complete_architecture(config_class):
    architecture = get_architecture(config_class.model_construct())
    assert typing.get_protocol_members(Architecture) <= set(dir(architecture))


def test_auto_config_imports_neither_tensorflow_nor_pandas():
    script = "import sys, pipeline.training.auto_config; print({'tensorflow', 'keras', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
