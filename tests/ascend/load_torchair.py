"""Make the real torchair importable, on an NPU if there is one and on the stand-in otherwise."""

import functools
import sys

import torch

from compiled_optim.targets.ascend import bridge, fused_op
from tests.ascend import apply_adam_w_v2, native_stand_in, npu_ops
from tests.ascend.fetch_torchair import fetch_torchair


def npu_is_present():
    # An installed torch_npu is loaded by `import torch` and adds torch.npu.
    return hasattr(torch, "npu") and torch.npu.is_available()


@functools.cache
def load_torchair():
    """Import torchair and return the device type that its graphs run on."""
    device = "npu" if npu_is_present() else "cpu"
    if device == "cpu":
        install_stand_in()
    bridge.load_torchair()
    return device


def install_stand_in():
    if "torch_npu" in sys.modules:
        raise RuntimeError(
            "torch_npu is loaded but there is no NPU, and torchair would take it for one. "
            "Set TORCH_DEVICE_BACKEND_AUTOLOAD=0 to use the stand-in."
        )
    sys.path.insert(0, str(folder := fetch_torchair()))
    npu_ops.define(folder / "ops")
    sys.modules["torchair.core._torchair"] = native_stand_in
    fused_op.fused_adamw = apply_adam_w_v2.fused_adamw
