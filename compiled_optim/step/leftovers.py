"""Parameters that no kernel can take. torch's own step gets them, if it knows their state."""

from typing import Any

import torch

from compiled_optim.rules.rule import Group
from compiled_optim.state.spec import OptimizerSpec
from compiled_optim.state.stock import run_stock_step, stock_class
from compiled_optim.step import emit as traced
from compiled_optim.step.scaling import GradScaling
from compiled_optim.storage.formats import Format


def update_leftovers(
    optimizer: Any, spec: OptimizerSpec, left: list[tuple[Group, torch.Tensor]], gate: GradScaling
) -> None:
    for_torch: dict[int, Group] = {}
    ours = []
    for group, param in left:
        if _torch_can(optimizer, spec, group, param):
            # torch's fused CPU kernels assume what these tensors lack: plain, separate memory.
            fused = group.get("fused") and not param.is_cpu
            for_torch.setdefault(id(group), {**group, "params": [], "fused": fused})["params"].append(param)
        else:
            ours.append((group, param))
    if for_torch:
        torchs_step(optimizer, list(for_torch.values()), gate)
    traced.update_parameters(optimizer, spec, ours, gate)


def _torch_can(optimizer: Any, spec: OptimizerSpec, group: Group, param: torch.Tensor) -> bool:
    storage, state = spec.scheme(group, param.dtype).storage, optimizer.state.get(param, {})
    return (
        stock_class(optimizer) is not None
        and not group.get("capturable")
        and all(
            kept == Format(second_moment=kept.second_moment) for kept in (storage.weight, *storage.formats)
        )
        and all(state.get(key) is None or state[key].dtype == param.dtype for key in storage.keys)
    )


def torchs_step(optimizer: torch.optim.Optimizer, groups: list[Group], gate: GradScaling) -> None:
    """torch's own code knows no gate, so it gets scaled copies of the gradients."""
    if gate.skip is not None and gate.skip.item():
        return
    grads = {p: p.grad for group in groups for p in group["params"] if p.grad is not None}
    try:
        if gate.grad_factor is not None:
            for param, grad in grads.items():
                with torch.enable_grad():
                    param.grad = (grad * gate.grad_factor.to(grad.device)).to(grad.dtype)
        run_stock_step(optimizer, groups)
    finally:
        for param, grad in grads.items():
            param.grad = grad
