"""Chooses the CPU's instruction set for our kernels and for torch's, which both read ATEN_CPU_CAPABILITY."""

import os
import platform

import torch

from bench.shared.devices import cpu_has
from bench.shared.errors import BenchError

_VARIABLE = "ATEN_CPU_CAPABILITY"
# torch's name for each, and the features that its kernels need. It does not check for them itself.
INSTRUCTION_SETS = {
    "avx512": ("avx512", ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")),
    "avx2": ("avx2", ("avx2", "fma3")),
    "portable": ("default", ()),
    "baseline": ("default", ()),
}


def use_instruction_set(name: str) -> None:
    """Call it before any torch op: torch chooses once per process. New processes inherit the choice."""
    if name == "native":
        return
    capability, features = INSTRUCTION_SETS[name]
    if platform.machine() not in ("x86_64", "AMD64"):
        raise BenchError(f"--instruction-set {name} is for x86-64, and this CPU is {platform.machine()}")
    if missing := [feature for feature in features if not cpu_has(feature)]:
        raise BenchError(f"--instruction-set {name}: this CPU lacks {', '.join(missing)}")
    before = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = capability
    chosen = torch.backends.cpu.get_cpu_capability().replace("NO AVX", "DEFAULT")  # Its older name.
    if chosen != capability.upper():
        del os.environ[_VARIABLE]
        os.environ.update({} if before is None else {_VARIABLE: before})
        raise BenchError(
            f"--instruction-set {name}: torch has already chosen {chosen} in this process; "
            f"start it with {_VARIABLE}={capability}"
        )
    # Inductor's cache would otherwise give `torch.compile` the code for another instruction set.
    torch.compiler.config.cache_key_tag = os.environ["TORCH_COMPILE_CACHE_KEY_TAG"] = capability


def instruction_set_in_use() -> str:
    capability = os.environ.get(_VARIABLE)
    return next((name for name, (own, _) in INSTRUCTION_SETS.items() if own == capability), "native")
