"""Updates parameters that no kernel can take: by torch's step if their state is torch's, else by `emit`."""

from typing import Any

import torch

from compiled_optim.rules.rule import Group
from compiled_optim.state.groups import params_in
from compiled_optim.state.stock import RULES, run_stock_step, stock_class
from compiled_optim.step.emit import emit
from compiled_optim.step.scaling import GradScaling
from compiled_optim.step.selection import GroupSlice
from compiled_optim.storage.options import CAUTIONS


def update_leftovers(slices: list[GroupSlice], scaling: GradScaling) -> None:
    """Update these slices, each of which has one parameter."""
    for_torch: dict[int, Group] = {}
    ours = []
    for part in slices:
        if _torch_can_update(part):
            # torch's fused CPU kernels assume what these tensors lack: plain, separate memory.
            fused = part.group.get("fused") and not part.params[0].is_cpu
            group = for_torch.setdefault(id(part.group), {**part.group, "params": [], "fused": fused})
            group["params"] += part.params
        else:
            ours.append(part)
    if for_torch:
        run_torch_step(slices[0].optimizer, list(for_torch.values()), scaling)
    for part in ours:
        emit(part, scaling)


def _torch_can_update(part: GroupSlice) -> bool:
    (param,), storage = part.params, part.spec.storage
    state = part.state.get(param, {})
    return (
        type(part.spec.rule) is RULES.get(stock_class(part.optimizer))  # type: ignore[arg-type]
        and not any(map(part.options.get, CAUTIONS))
        and not part.group.get("capturable")
        and storage.is_plain_torch
        and all(state.get(key) is None or state[key].dtype == param.dtype for key in storage.keys)
    )


def run_torch_step(optimizer: Any, groups: list[Group], scaling: GradScaling) -> None:
    """Run torch's step on `groups`. It takes no factor, so it gets scaled copies of the gradients."""
    if scaling.skip is not None and scaling.skip.item():
        return
    grads = {p: p.grad for p in params_in(groups) if p.grad is not None}
    try:
        if scaling.grad_factor is not None:
            for param, grad in grads.items():
                with torch.enable_grad():
                    param.grad = (grad * scaling.grad_factor.to(grad.device)).to(grad.dtype)
        run_stock_step(optimizer, groups)
    finally:
        for param, grad in grads.items():
            param.grad = grad
