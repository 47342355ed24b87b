"""The step that checkpointing code takes only to make state: zero gradients, at a learning rate of zero.

torch's `get_state_dict` and torchtitan's container take it. torchtitan then resets the counts, but only those
of torch's Adam. Left in a group, the count would shift all bias corrections.
"""

from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.dynamo import is_being_traced
from compiled_optim.state.init import adopt
from compiled_optim.state.shards import global_flag, local
from compiled_optim.state.spec import OptimizerSpec
from compiled_optim.step.selection import missing_state


def is_dummy_step(optimizer: Any, spec: OptimizerSpec) -> bool:
    """Only for an optimizer that counts in its groups. The others count this step, as torch's do."""
    groups, state = optimizer.param_groups, optimizer.state
    if not spec.counter.group_keys or is_being_traced():
        return False
    if len(state) >= sum(len(group["params"]) for group in groups) and all(state.values()):
        return False
    rates = [torch.as_tensor(group["lr"]) for group in groups]
    if not all(lr.is_cpu and lr == 0 for lr in rates):
        return False
    params = [param for group in groups for param in group["params"]]
    # A real warm-up may start with zero gradients on one rank's slice of a flat buffer.
    if not all(isinstance(param, torch.nn.Parameter) for param in params):
        return False
    return not any(state.get(param) for param in params if spec.grad(param) is not None) and all(
        map(_is_zero, spec.grads(groups))
    )


def _is_zero(grad: Tensor) -> bool:
    return not global_flag(local(grad).any().float(), [grad])


@torch.no_grad()
def take_dummy_step(optimizer: Any, spec: OptimizerSpec) -> None:
    """Make the missing state, and count nothing."""
    for entry in missing_state(optimizer, spec, lambda param: True):
        adopt(*entry)
    for group in optimizer.param_groups:
        group.setdefault("step", 0)  # A checkpoint is loaded into the keys that are there.
