"""Loading a checkpoint into a capturable optimizer, whose tensors must stay where they are."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from compiled_optim.state.entries import is_new
from compiled_optim.step.entry import stepper_of


@contextlib.contextmanager
def load_in_place(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Around torch's load, which replaces every group and every tensor. Such a group stays capturable."""
    old_groups, old_state = optimizer.param_groups, optimizer.state
    yield
    for old, group in zip(old_groups, optimizer.param_groups, strict=True):
        if not old.get("capturable"):
            continue
        group["capturable"] = True
        for key in old.keys() & group.keys() - {"params", "param_names"}:
            group[key] = _moved_into(old[key], group[key])
        rule = stepper_of(optimizer).rule_type.for_group(group)
        for param in (param for param in group["params"] if not is_new(rule, optimizer.state.get(param))):
            state = optimizer.state[param]
            if rule.counts_steps:
                # SGD's checkpoints may have no count; it only asks whether a step has been taken.
                state["step"] = torch.as_tensor(state.get("step", 1.0)).to(param.device, copy=True)
            for key, tensor in old_state.get(param, {}).items():
                if key in state:
                    state[key] = _moved_into(tensor, state[key])


@torch.no_grad()
def _moved_into(old: Any, new: Any) -> Any:
    if isinstance(old, tuple) and isinstance(new, tuple | list):
        return tuple(map(_moved_into, old, new))
    if not isinstance(old, torch.Tensor):
        return new
    if isinstance(new, int | float):
        return old.fill_(new)
    fits = isinstance(new, torch.Tensor) and (old.shape == new.shape or old.numel() == new.numel() == 1)
    return old.copy_(new.reshape(old.shape)) if fits else new
