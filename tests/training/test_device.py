"""Configuring TensorFlow: repeated calls, settings that can no longer be applied, and device placement."""

import subprocess
import sys

import pytest
import tensorflow as tf

from pipeline.errors import DensesweepError
from pipeline.training import device
from pipeline.training.device import configure_device
from pipeline.training.tensorflow_private import is_onednn_enabled, is_runtime_initialized
from tests.support import REPOSITORY_ROOT


@pytest.fixture
def thread_count(monkeypatch):
    """Initialize TensorFlow as a user's process would have, and return its thread count."""
    tf.zeros(1)
    assert is_runtime_initialized()
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", str(int(is_onednn_enabled())))
    return device._get_active_thread_count()


def test_repeated_call_with_equal_settings_is_accepted(thread_count):
    for _ in range(2):
        with configure_device(thread_count, None):
            assert tf.zeros(1).device.endswith("CPU:0")


def test_other_thread_count_is_rejected_after_initialization(thread_count):
    with pytest.raises(DensesweepError, match=rf"launcher=local.*set runtime\.threads={thread_count}\.$"):
        configure_device(thread_count + 1, None)


def test_other_onednn_setting_is_rejected_after_import(thread_count, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", str(int(not is_onednn_enabled())))
    with pytest.raises(DensesweepError, match=rf"set runtime\.onednn={str(is_onednn_enabled()).lower()}\.$"):
        configure_device(thread_count, None)


def test_new_gpu_is_rejected_after_initialization(thread_count):
    with pytest.raises(DensesweepError, match=r"set runtime\.device=cpu\.$"):
        configure_device(thread_count, "0")


PLACEMENT_SCRIPT = """
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from pipeline.training.compiled_trainer import load_tensors
from pipeline.training.trainer_cache import get_compiled_trainer
from tests.support import prepare_config_and_dataset

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
config, dataset = prepare_config_and_dataset(Path(sys.argv[1]), "model.width=8")
with tf.device("/CPU:1"):
    trainer = get_compiled_trainer(config, dataset)
    weights = trainer.train_epoch(np.arange(64, dtype=np.int32), 32, np.full(2, 0.01, "f"), True)
tensors = (*trainer.get_captured_variables(), *weights, *load_tensors(dataset.directory))
print(*{tensor.device[-5:] for tensor in tensors})
"""


@pytest.mark.slow  # a second logical device needs a new process
def test_trainer_is_placed_entirely_on_the_device_of_its_scope(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", PLACEMENT_SCRIPT, tmp_path], text=True, cwd=REPOSITORY_ROOT)
    assert output == "CPU:1\n"
