"""The parts of `check-gpu` that can be tested without a GPU."""

import os
import re
import subprocess
import sys

import pytest

from pipeline.config.compose import ConfigRequest
from pipeline.store.record_types import DeviceCheckRecord
from pipeline.workflows.check_gpu import DeviceComparison, compute_epoch_throughput
from tests.support import run_cli, run_cli_subprocess


def test_check_fails_on_different_weights_different_loss_or_an_incomplete_run():
    config = ConfigRequest.from_overrides([]).compose_config().to_run_config()

    def build_run(weights_sha256="a", loss=0.5, state="complete"):
        fields = {"weights_sha256": weights_sha256, "metrics": {"final/val_loss": loss}, "state": state}
        return DeviceCheckRecord(key="a/b", name="", experiment="", config=config, **fields)

    reference = build_run()
    assert DeviceComparison("", [reference, reference, build_run("b", 0.52)]).has_passed
    assert not DeviceComparison("", [reference, build_run("b"), reference]).has_passed
    assert not DeviceComparison("", [reference, reference, build_run(loss=0.6)]).has_passed
    assert DeviceComparison("", [reference, build_run(state="diverged"), reference]).error == "diverged"


def test_throughput_is_grouped_by_concurrent_runs_and_excludes_compilation():
    # Concurrently, each run takes 2 s per epoch. Alone, the second takes 1 s.
    assert compute_epoch_throughput([[0, 9, 11, 13, 15], [0, 11, 13, 15, 16, 17, 18]]) == {1: 1.0, 2: 1.0}
    assert compute_epoch_throughput([[0, 5, 6, 7], [0, 5, 6, 7, 8]]) == {1: 1.0, 2: 2.0}


def test_missing_gpu_is_an_input_error():
    assert "No GPU is visible" in run_cli("check-gpu", expected_exit_code=2).stderr


@pytest.mark.slow
def test_gpu_that_tensorflow_cannot_use_is_named(nvml_environment):
    environment = nvml_environment | {"STUB_GPUS": "p", "CUDA_VISIBLE_DEVICES": "0"}
    assert (
        "TensorFlow cannot use GPU 0" in run_cli_subprocess("check-gpu", env=environment, expected_exit_code=1).stderr
    )
    script = "from pipeline.system.gpus import get_driver_version; print(get_driver_version())"
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment, text=True) == "999.1\n"


@pytest.mark.slow
def test_check_passes_on_the_cpu_and_leaves_no_files(tmp_path):
    stdout = run_cli("check-gpu", "runtime.device=cpu", "launcher.workers=2", cwd=tmp_path).stdout
    assert len(re.findall(r"identical .* yes", stdout)) == 5
    assert re.search(r"workers +1 .*\n *epochs per second +\d", stdout)
    assert "GPU: not used" in stdout
    assert not list(tmp_path.iterdir())
