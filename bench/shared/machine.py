"""The hardware and versions that a result belongs to."""

import os
import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from bench.shared.instruction_set import instruction_set_in_use
from compiled_optim.measure.memory import capacity_bytes


@dataclass(frozen=True)
class Machine:
    cpu: str
    # What --instruction-set chose, and then the kernels that torch says it runs.
    instruction_set: str
    cpu_capability: str
    cores: int | None
    threads: int
    memory_bytes: int
    accelerator: str | None
    system: str
    versions: dict[str, str]

    def __str__(self) -> str:
        host = f"{self.cpu} ({self.instruction_set}: {self.cpu_capability}, {self.threads} threads)"
        hardware = f"{self.accelerator} with {host}" if self.accelerator else host
        return f"{hardware}, torch {self.versions['torch']}"


def describe_machine(device: str) -> Machine:
    return Machine(
        cpu=_cpu_name(),
        instruction_set=instruction_set_in_use(),
        cpu_capability=torch.backends.cpu.get_cpu_capability(),
        cores=os.cpu_count(),
        threads=torch.get_num_threads(),
        memory_bytes=capacity_bytes("cpu"),
        accelerator=None if device == "cpu" else torch.get_device_module(device).get_device_name(),
        system=f"{platform.system()} {platform.machine()}",
        versions=_versions(),
    )


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("compiled_optim", "torch_npu", "triton", "transformers", "torchao", "heavyball"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions
