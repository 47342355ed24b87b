"""Where Megatron's optimizers need more of ours than the interfaces of Transformer Engine and torch say."""

from typing import Any

import torch
from torch import Tensor

from compiled_optim.rules.rule import Group
from compiled_optim.state.shards import local
from compiled_optim.storage.options import with_dtypes

_UNSCALED = (None, torch.float32, torch.bfloat16)


def is_megatron_group(group: Group) -> bool:
    """Megatron gives every group a multiplier for its weight decay."""
    return "wd_mult" in group


def refuse_lossy_offload(group: Group) -> None:
    """`HybridDeviceOptimizer` saves and loads the state tensors itself, as if each held true values."""
    if "cpu_optimizer_cls" in group and with_dtypes(group).get("state_dtype") not in _UNSCALED:
        raise ValueError(
            f"Megatron's HybridDeviceOptimizer would not resume from state_dtype={group['state_dtype']!r}. "
            'Use "bfloat16"'
        )


def with_usable_placeholders(state: dict[str, Any], param: Tensor, keeps_remainder: bool) -> dict[str, Any]:
    """Before the real values, Megatron loads uninitialised memory, some in dtypes that we would refuse."""
    usable = dict(state)
    for key, value in state.items():
        dtype = getattr(value, "dtype", None)
        if dtype == torch.uint8:
            usable[key] = torch.zeros_like(value, dtype=torch.bfloat16)
        elif dtype == torch.int16 and not keeps_remainder:
            usable[key] = param.detach().float()
    return usable


def may_be_widened_remainder(master: Tensor, param: Tensor) -> bool:
    """Whether an fp32 tensor is all int16 values, and is not the master of the bf16 weight as it stands.

    Megatron's `fully_reshardable` and legacy formats copy remainders into fp32 buffers, and load them so.
    """
    if (master.dtype, param.dtype) != (torch.float32, torch.bfloat16):
        return False
    master = local(master)
    return torch.equal(master.short().float(), master) and not torch.equal(master.bfloat16(), local(param))
