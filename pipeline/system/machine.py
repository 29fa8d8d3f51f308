"""This machine's CPUs, memory limits and cache directory, and Linux's parent-death signal."""

import ctypes
import functools
import os
import resource
import signal
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import psutil

from pipeline.errors import InputError

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PR_SET_PDEATHSIG = 1


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, under its affinity mask and cgroup quotas."""
    limits = [os.process_cpu_count() or 1]
    for fields in _read_cgroup_limits("cpu", "cpu.max"):
        if fields[0] != "max":
            limits.append(max(1, int(fields[0]) // int(fields[1])))
    return min(limits)


@functools.cache
def get_memory_limit() -> int:
    """Return the bytes that this process may use for data, under the limits of a container, batch job or `ulimit`.

    The result of the first call is cached.
    """
    usage = psutil.Process().memory_info()
    limits = [psutil.virtual_memory().total]
    for filename in ("memory.max", "memory.limit_in_bytes"):
        cgroup_limits = (fields[0] for fields in _read_cgroup_limits("memory", filename))
        limits += [int(limit) - usage.rss for limit in cgroup_limits if limit != "max"]
    for resource_id, used_bytes in ((resource.RLIMIT_AS, usage.vms), (resource.RLIMIT_DATA, usage.data)):
        if (soft_limit := resource.getrlimit(resource_id)[0]) != resource.RLIM_INFINITY:
            limits.append(soft_limit - used_bytes)
    return max(0, min(limits))


def _read_cgroup_limits(controller: str, filename: str) -> Iterator[list[str]]:
    """Yield the fields of `filename` in this process's cgroup and its ancestors, v1 or v2, which psutil ignores."""
    membership_path = Path("/proc/self/cgroup")
    for line in membership_path.read_text("utf-8").splitlines() if membership_path.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group_path = Path(group.lstrip("/"))
            for directory in (group_path, *group_path.parents):
                if (path := _CGROUP_ROOT / controllers / directory / filename).exists():
                    yield path.read_text("utf-8").split()


def require_memory(required_bytes: float, subject: str, remedy: str) -> None:
    """Raise InputError, naming `subject` and ending in `remedy`, if `required_bytes` exceeds the memory limit."""
    if required_bytes > (limit := get_memory_limit()):
        raise InputError(
            f"{subject} needs {format_bytes(required_bytes)}, and this machine has {format_bytes(limit)}. {remedy}"
        )


def format_bytes(byte_count: float) -> str:
    """Return `byte_count` in decimal MB or GB, such as "1.5 GB"."""
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.1f} MB"


@functools.cache
def read_cpu_info() -> dict[str, str]:
    """Return the fields of the first CPU in /proc/cpuinfo."""
    lines = Path("/proc/cpuinfo").read_text("utf-8").split("\n\n")[0].splitlines()
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def has_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions."""
    return bool({"avx512_bf16", "amx_bf16"} & set(read_cpu_info().get("flags", "").split()))


def has_nvidia_hardware() -> bool:
    """Return whether an NVIDIA device is on the PCI bus, whatever the state of its driver."""
    vendor_paths = Path("/sys/bus/pci/devices").glob("*/vendor")
    return any(path.read_text("utf-8").strip() == "0x10de" for path in vendor_paths)


def set_parent_death_signal(parent_pid: int) -> None:
    """Have the kernel send SIGKILL to this process when its parent `parent_pid` exits. Exit now if it already has."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)


def get_cache_directory() -> Path:
    """Return $DENSESWEEP_CACHE or the user's cache directory for densesweep, which all stores share."""
    return Path(os.environ.get("DENSESWEEP_CACHE") or platformdirs.user_cache_dir("densesweep"))
