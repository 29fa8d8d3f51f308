"""The number of workers, and their assignment to GPUs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.config.schema import RuntimeConfig
from pipeline.errors import InputError
from pipeline.execution.job import Job
from pipeline.execution.placement import assign_worker_devices
from pipeline.system.gpus import Gpu

GB = 10**9


@pytest.fixture(autouse=True)
def fixed_memory_limit(monkeypatch):
    monkeypatch.setattr("pipeline.system.machine.get_memory_limit", lambda: 11 * GB)


def build_job(device="auto", **fields):
    runtime = RuntimeConfig(device=device, threads=1, xla="auto", precision="auto", onednn=True)
    fields = {"max_worker_count": 100, "data_bytes": GB} | fields
    return Job(store_directory=Path(), parent_id="", runtime=runtime, **fields)


def assign_devices(free_gigabytes, worker_count="auto", gpu_count="auto", core_count=16, **job_fields):
    gpus = [Gpu(str(index), "GPU", gigabytes * GB) for index, gigabytes in enumerate(free_gigabytes)]
    return assign_worker_devices(build_job(**job_fields), worker_count, gpu_count, core_count, gpus)


def test_cpu_gets_one_worker_per_core_up_to_the_jobs_maximum():
    assert assign_devices([], core_count=2) == [None, None]
    assert assign_devices([], core_count=2, max_worker_count=1) == [None]
    assert assign_devices([80], core_count=2, device="cpu") == [None, None]
    assert assign_devices([80], core_count=2, gpu_count=0) == [None, None]


def test_each_cpu_worker_needs_memory_for_its_predictions():
    assert assign_devices([], scoring_bytes=4 * GB) == [None, None]


def test_workers_are_assigned_round_robin_to_gpus_with_free_memory():
    assert assign_devices([80, 80]) == ["0", "1"] * 4
    assert assign_devices([5, 80]) == ["0", "1", "0", "1", "1", "1"]
    assert assign_devices([80, 80], core_count=3) == assign_devices([80, 80], worker_count=3) == ["0", "1", "0"]
    assert assign_devices([80, 80], gpu_count=1) == ["0"] * 4


def test_data_larger_than_gpu_memory_is_refused_with_both_sizes():
    with pytest.raises(InputError, match=r"20\.0 GB of it for the data, and GPU 0 has 16\.0 GB"):
        assign_devices([16], data_bytes=20 * GB)


@pytest.mark.parametrize("request_options", [{"gpu_count": 1}, {"device": "gpu"}])
def test_missing_requested_gpu_is_an_error(request_options):
    with pytest.raises(InputError, match="0 are visible"):
        assign_devices([], **request_options)


PLACEMENT_SCRIPT = """
import json, sys
from pipeline.errors import DensesweepError
from pipeline.execution.job import Job
from pipeline.execution.placement import assign_worker_devices
from pipeline.system.gpus import list_visible_gpus
job = Job.model_validate_json(sys.argv[1])
try:
    print(json.dumps(assign_worker_devices(job, "auto", "auto", 3, list_visible_gpus(print))))
except DensesweepError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("variables", "expected_output"),
    [
        ({"STUB_GPUS": "pp"}, '["0", "1", "0"]'),
        ({"STUB_GPUS": "pp", "CUDA_VISIBLE_DEVICES": "1,7,0"}, '["1", "1", "1"]'),
        ({"STUB_GPUS": "pp", "CUDA_VISIBLE_DEVICES": "GPU-2a"}, '["1", "1", "1"]'),
        ({"STUB_GPUS": "pp", "CUDA_VISIBLE_DEVICES": ""}, "[null, null, null]"),
        ({"STUB_GPUS": "m"}, '["MIG-100", "MIG-101", "MIG-100"]'),
        ({"STUB_GPUS": "pm", "CUDA_VISIBLE_DEVICES": "MIG-201"}, '["MIG-201", "MIG-201"]'),
        ({"STUB_GPUS": "bee"}, '["1", "2"]'),
        ({"STUB_GPUS": "b"}, "compute mode allows 0"),
        ({"STUB_GPUS": "k"}, "Tesla K80, has compute capability 3.7"),
        ({"NVML_STATUS": "18"}, "NVIDIA's driver does not"),
    ],
)
def test_gpus_are_listed_through_nvml(nvml_environment, variables, expected_output):
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    argv = [sys.executable, "-c", PLACEMENT_SCRIPT, build_job().model_dump_json()]
    assert expected_output in subprocess.check_output(argv, env=environment | nvml_environment | variables, text=True)
