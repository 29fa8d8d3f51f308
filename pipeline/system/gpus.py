"""Listing the GPUs that CUDA would show this process, through NVML, since initializing CUDA would rule out forking."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from pipeline.errors import DensesweepError
from pipeline.system import machine


@dataclass(frozen=True)
class Gpu:
    """A physical GPU or a MIG slice."""

    id: str  # its value in CUDA_VISIBLE_DEVICES
    name: str
    free_bytes: int
    compute_capability: tuple[int, int] = (8, 0)
    max_process_count: int | None = None  # how many more processes its compute mode admits; None if unlimited

    def limit_process_count(self, requested_count: int) -> int:
        """Return `requested_count`, capped at `max_process_count`."""
        return requested_count if self.max_process_count is None else min(requested_count, self.max_process_count)


def list_visible_gpus(log_message: Callable[[str], None] = lambda _: None) -> list[Gpu]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES selects, in its order. Raise DensesweepError if the driver fails.

    `log_message` is told if the machine has NVIDIA's tools but no GPU.
    """
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices in ("", "-1"):
        return []

    import pynvml

    try:
        with _open_nvml():
            handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
            devices = [device for index, handle in enumerate(handles) for device in _list_devices(index, handle)]
    except pynvml.NVMLError as error:
        is_library_missing = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        if is_library_missing and not shutil.which("nvidia-smi"):
            return []
        # A cluster's nodes often share one image, whether or not they have a GPU.
        is_driver_missing = is_library_missing or error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED
        if is_driver_missing and not machine.has_nvidia_hardware():
            log_message(f"NVIDIA's tools are installed but find no GPU ({error}), so the CPU is used.")
            return []
        raise DensesweepError(
            f"NVIDIA's driver does not respond: {error}. Check nvidia-smi, or train without a GPU: runtime.device=cpu."
        ) from None
    if visible_devices is None:
        return [gpu for _, gpu in devices]
    visible_gpus: list[Gpu] = []
    for entry in visible_devices.replace(" ", "").split(","):
        is_uuid = entry.startswith(("GPU-", "MIG-"))
        matches = [
            gpu
            for selectors, gpu in devices
            if any(selector.startswith(entry) if is_uuid else selector == entry for selector in selectors)
        ]
        if not matches:
            break  # CUDA also ignores the first invalid entry and all after it
        visible_gpus += matches
    return visible_gpus


def get_driver_version() -> str:
    import pynvml

    with _open_nvml():
        return str(pynvml.nvmlSystemGetDriverVersion())


@contextmanager
def _open_nvml() -> Iterator[None]:
    import pynvml

    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _list_devices(index: int, handle: Any) -> list[tuple[list[str], Gpu]]:
    """Return the GPU with the NVML `handle`, or its MIG slices, each with the index and UUIDs that select it."""
    import pynvml

    def get_free_bytes(device_handle: Any) -> int:
        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(device_handle).free)
        except pynvml.NVMLError_NotSupported:  # it has unified memory
            return machine.get_memory_limit()

    selectors = [str(index), pynvml.nvmlDeviceGetUUID(handle)]
    name, capability = pynvml.nvmlDeviceGetName(handle), tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle))
    is_mig_enabled = False
    with suppress(pynvml.NVMLError_NotSupported):
        is_mig_enabled = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    if is_mig_enabled:
        slices = []
        for slice_index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):  # unallocated, or another job's
                slice_handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slice_index)
                uuid = pynvml.nvmlDeviceGetUUID(slice_handle)
                gpu = Gpu(uuid, f"{name}, a MIG slice", get_free_bytes(slice_handle), capability)
                slices.append(([*selectors, uuid], gpu))
        return slices
    compute_mode, max_process_count = pynvml.nvmlDeviceGetComputeMode(handle), None
    if compute_mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        max_process_count = 0
    elif compute_mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS:
        max_process_count = 0 if pynvml.nvmlDeviceGetComputeRunningProcesses(handle) else 1
    return [(selectors, Gpu(str(index), name, get_free_bytes(handle), capability, max_process_count))]
