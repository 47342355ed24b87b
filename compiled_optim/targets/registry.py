"""The targets by name, and which one each type of device gets."""

from typing import Any

from compiled_optim.targets.ascend import bridge
from compiled_optim.targets.ascend.target import AscendTarget
from compiled_optim.targets.base import Target, is_disabled
from compiled_optim.targets.cpu.target import CpuTarget
from compiled_optim.targets.eager import EagerTarget
from compiled_optim.targets.inductor import InductorTarget
from compiled_optim.targets.triton.npu import NpuTritonTarget
from compiled_optim.targets.triton.target import TritonTarget

TARGETS: dict[str, type[Target]] = {
    t.name: t for t in (CpuTarget, TritonTarget, InductorTarget, AscendTarget, EagerTarget)
}
# Where a name means another class on one type of device.
VARIANTS: dict[Any, type[Target]] = {("triton", "npu"): NpuTritonTarget}
AUTOMATIC = {"cpu": "cpu", "cuda": "triton", "xpu": "inductor", "npu": "ascend"}


def check_choice(name: str, compiler_config: Any) -> None:
    """Raise if the user asks for a target or a config that cannot be had."""
    if name not in ("auto", *TARGETS):
        raise ValueError(f"Unknown target {name!r}; choose one of {', '.join(('auto', *TARGETS))}")
    if name == AscendTarget.name and not is_disabled():
        bridge.load_torchair()
    if compiler_config is not None:
        bridge.check_config(compiler_config)
