"""Memory in use, and its peak during a step: the allocator's figures on a device, the process's on CPU."""

import ctypes
import gc
import os
import platform
from collections.abc import Callable
from pathlib import Path

import torch

_CLEAR_REFS = Path("/proc/self/clear_refs")
_RESET_PEAK = "5"
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
ADVICE = "Benchmark an optimizer over some of the layers."


def can_measure(device: str) -> bool:
    return device != "cpu" or (platform.libc_ver()[0] == "glibc" and os.access(_CLEAR_REFS, os.W_OK))


def bytes_in_use(device: str) -> int:
    gc.collect()
    if device != "cpu":
        return torch.get_device_module(device).memory_allocated()
    # Freed pages that malloc holds on to would be reused by a step's temporaries without showing.
    ctypes.CDLL(None).malloc_trim(0)
    return _status_bytes("VmRSS")


def peak_extra_bytes(work: Callable[[], object], device: str) -> int:
    """How far above its starting level memory rises while `work` runs."""
    before = bytes_in_use(device)
    if device == "cpu":
        _CLEAR_REFS.write_text(_RESET_PEAK)
        work()
        return max(0, _status_bytes("VmHWM") - before)
    allocator = torch.get_device_module(device)
    allocator.reset_peak_memory_stats()
    work()
    return allocator.max_memory_allocated() - before


def capacity_bytes(device: str) -> int:
    if device == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return torch.get_device_module(device).get_device_properties(0).total_memory


def free_bytes(device: str) -> int | None:
    """None where the system does not say."""
    if device == "cpu":
        return _free_on_host() if Path("/proc/meminfo").exists() else None
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return None
    return module.mem_get_info()[0] + module.memory_reserved() - module.memory_allocated()


def require_room(needed: int, device: str, what: str) -> None:
    free = free_bytes(device)
    if needed > (free := capacity_bytes(device) if free is None else free):
        raise MemoryError(
            f"There is no room on {device} for {what}: they take {needed / 2**30:,.1f} GiB of "
            f"{free / 2**30:,.1f} free. {ADVICE}"
        )


def _free_on_host() -> int:
    """Free host memory, within any limit on this process's address space or on its container."""
    import resource  # Windows has none, and does not get here.

    free, (limit, _) = [_status_bytes("MemAvailable", "meminfo")], resource.getrlimit(resource.RLIMIT_AS)
    if limit != resource.RLIM_INFINITY:
        free.append(limit - _status_bytes("VmSize"))
    if _CONTAINER_LIMIT.exists() and (text := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        free.append(int(text) - _status_bytes("VmRSS"))
    return min(free)


def _status_bytes(field: str, file: str = "self/status") -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc", file).read_text().splitlines())
    return int(fields[field].split()[0]) * 1024
