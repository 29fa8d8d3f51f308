"""Device placement: how many workers a machine gets, and on which GPUs."""

from collections.abc import Callable

from pipeline.errors import InputError
from pipeline.execution.job import Job
from pipeline.system import machine
from pipeline.system.gpus import Gpu, list_visible_gpus

_TENSORFLOW_BYTES = 700_000_000  # per worker, in main memory
_CUDA_CONTEXT_BYTES = 1_000_000_000  # per worker, on the GPU, with workspaces
_MAX_WORKERS_PER_GPU = 4  # processes share a GPU by time slicing, so more gain little
_MIN_COMPUTE_CAPABILITY = (6, 0)  # the lowest that TensorFlow's kernels are built for


def list_candidate_gpus(job: Job, gpu_count: int | str, log_message: Callable[[str], None]) -> list[Gpu]:
    """Return the visible GPUs, or none without querying the driver if `job` or `gpu_count` excludes them."""
    return [] if job.runtime.device == "cpu" or gpu_count == 0 else list_visible_gpus(log_message)


def assign_worker_devices(
    job: Job, worker_count: int | str, gpu_count: int | str, core_count: int, visible_gpus: list[Gpu]
) -> list[str | None]:
    """Return one entry per worker to start for `job`: its GPU's id, or None for the CPU.

    `worker_count` and `gpu_count` are `launcher.workers` and `launcher.gpus`: a number, or "auto" for as many as the
    cores, memory and `visible_gpus` allow. Raise InputError if the requested GPUs are missing, too old or too small.
    """
    gpus = _select_gpus(job.runtime.device, gpu_count, visible_gpus)
    count_by_cores = max(1, core_count // job.runtime.threads)
    if gpus:
        return _assign_gpus(job, worker_count, gpus, count_by_cores)
    worker_bytes = _TENSORFLOW_BYTES + job.network_bytes + job.scoring_bytes
    count_by_memory = max(1, (machine.get_memory_limit() - job.data_bytes) // worker_bytes)
    requested_count = min(count_by_cores, count_by_memory) if worker_count == "auto" else int(worker_count)
    return [None] * min(job.max_worker_count, requested_count)


def compute_gpu_capacity(gpu: Gpu, worker_bytes: int, max_count: int) -> int:
    """Return how many workers fit on `gpu`, up to `max_count`, if each one's data and network take `worker_bytes`."""
    return min(gpu.free_bytes // (worker_bytes + _CUDA_CONTEXT_BYTES), gpu.limit_process_count(max_count))


def _select_gpus(device: str, gpu_count: int | str, visible_gpus: list[Gpu]) -> list[Gpu]:
    """Return the `visible_gpus` that `device` and `gpu_count` ask for and that TensorFlow supports."""
    requires_gpu = device == "gpu" or gpu_count not in ("auto", 0)
    required_count = max(1, 0 if gpu_count == "auto" else int(gpu_count))
    if requires_gpu and (device == "cpu" or gpu_count == 0):
        raise InputError(f"runtime.device={device} contradicts launcher.gpus={gpu_count}.")
    if requires_gpu and len(visible_gpus) < required_count:
        raise InputError(
            f"{required_count} GPU(s) were requested, and {len(visible_gpus)} are visible here. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    gpus = [] if device == "cpu" else visible_gpus if gpu_count == "auto" else visible_gpus[: int(gpu_count)]
    supported_gpus = [gpu for gpu in gpus if gpu.compute_capability >= _MIN_COMPUTE_CAPABILITY]
    if gpus and not supported_gpus:
        actual, minimum = (".".join(map(str, pair)) for pair in (gpus[0].compute_capability, _MIN_COMPUTE_CAPABILITY))
        raise InputError(
            f"GPU {gpus[0].id}, {gpus[0].name}, has compute capability {actual}, and TensorFlow needs {minimum}. "
            "Use runtime.device=cpu."
        )
    return supported_gpus


def _assign_gpus(job: Job, worker_count: int | str, gpus: list[Gpu], count_by_cores: int) -> list[str | None]:
    """Return a GPU id per worker, round-robin over those `gpus` that still have capacity."""
    min_count = 1 if worker_count == "auto" else min(job.max_worker_count, int(worker_count))
    process_limits = {gpu.id: gpu.limit_process_count(max(min_count, _MAX_WORKERS_PER_GPU)) for gpu in gpus}
    if (process_limit := sum(process_limits.values())) < min_count:
        raise InputError(
            f"{min_count} worker(s) were requested, and the GPUs' compute mode allows {process_limit}: an exclusive "
            "GPU takes a single process. Use fewer workers, wait for a free GPU, or use runtime.device=cpu."
        )
    worker_bytes = job.data_bytes + job.network_bytes
    capacities = {gpu.id: compute_gpu_capacity(gpu, worker_bytes, process_limits[gpu.id]) for gpu in gpus}
    if sum(capacities.values()) < min_count:
        free_memory = ", ".join(f"GPU {gpu.id} has {machine.format_bytes(gpu.free_bytes)}" for gpu in gpus)
        raise InputError(
            f"{min_count} worker(s) need {machine.format_bytes(worker_bytes + _CUDA_CONTEXT_BYTES)} of GPU memory "
            f"each, {machine.format_bytes(job.data_bytes)} of it for the data, and {free_memory} free. "
            "Use less data, fewer workers, or runtime.device=cpu."
        )
    round_count = _MAX_WORKERS_PER_GPU if worker_count == "auto" else min_count
    gpu_ids: list[str | None] = [gpu.id for index in range(round_count) for gpu in gpus if index < capacities[gpu.id]]
    return gpu_ids[: min(job.max_worker_count, max(count_by_cores, len(gpus)) if worker_count == "auto" else min_count)]
