"""The empty placeholder that Megatron expects as the master of a weight that needs none."""

from typing import Any

import torch
from torch import Tensor

from compiled_optim.rules.rule import Group
from compiled_optim.storage.storage import MASTER

# The option that asks for it. An `OptimizerSpec` sets it, and no group holds it.
LISTS_EMPTY_MASTER = "lists_empty_master"


def holds_master(state: dict[str, Any], param: Tensor) -> bool:
    """Whether `state` has a master, and not just the empty tensor of `master_entry`, or the weight itself.

    Megatron's `HybridDeviceOptimizer` lists each weight on the host as its own master.
    """
    return MASTER in state and state[MASTER] is not param and getattr(state[MASTER], "shape", None) != (0,)


def master_entry(options: Group, param: Tensor, state: dict[str, Any]) -> dict[str, Tensor]:
    """The state to add for a weight without a master."""
    if not options.get(LISTS_EMPTY_MASTER):
        return {}
    is_there = MASTER in state and not holds_master(state, param) and state[MASTER] is not param
    return {MASTER: state[MASTER] if is_there else torch.empty(0, dtype=param.dtype, device=param.device)}
