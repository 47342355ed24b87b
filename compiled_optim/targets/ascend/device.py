"""Selects the NPU. Launches go to the current device, and all GE graphs to the one that ran the first."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from compiled_optim.targets.ascend import bridge
from compiled_optim.targets.base import TargetError


def npu_index(device: torch.device) -> int | None:
    """None for any other type of device."""
    if device.type != "npu":
        return None
    return _npu().current_device() if device.index is None else device.index


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A context in which this NPU is the current device."""
    index = npu_index(device)
    return contextlib.nullcontext() if index is None else _npu().device(index)


@contextlib.contextmanager
def on_graph_device(device: torch.device) -> Iterator[None]:
    """Compile and run GE graphs for `device` inside this. Raises `TargetError` if GE serves another NPU."""
    index = npu_index(device)
    with on_device(device):
        if index is not None and (served := _graph_engines_index()) != index:
            raise TargetError(
                f"torchair runs all GE graphs of a process on one NPU, here npu:{served}, so it cannot take "
                f'tensors on npu:{index}. Use a process for each NPU, or target="triton"'
            )
        yield


def _graph_engines_index() -> int:
    """The NPU that runs this process's GE graphs: the one that was current when torchair first needed one."""
    bridge.load_torchair()
    return importlib.import_module("torchair.core._backend")._get_device_id()


def _npu() -> Any:
    return importlib.import_module("torch_npu.npu")
