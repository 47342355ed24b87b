"""Opening a device, and asking what it can do."""

import importlib
from pathlib import Path

import torch

from bench.shared.errors import BenchError

DEVICES = ("cpu", "cuda", "npu")


def open_device(device: str) -> None:
    if device == "npu":
        try:
            importlib.import_module("torch_npu")
        except ImportError as error:
            raise BenchError(f"--device npu needs torch_npu and CANN: {error}") from error
    if not torch.get_device_module(device).is_available():
        raise BenchError(f"--device {device}: torch {torch.__version__} finds no such device here")


def multiplies_bf16(device: str) -> bool:
    """Without instructions for it, a bf16 matrix product is many times slower than an fp32 one."""
    if device != "cpu":
        return torch.get_device_module(device).is_bf16_supported()
    return any(map(cpu_has, ("avx512_bf16", "amx_bf16", "bf16")))


def cpu_has(feature: str) -> bool:
    """By torch's name for it. Where torch cannot say, Linux does."""
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(feature))
    description = Path("/proc/cpuinfo")
    flags = description.read_text().replace("_", "").split() if description.exists() else []
    return feature.replace("_", "").replace("fma3", "fma") in flags
