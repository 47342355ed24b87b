"""The step in nothing but torch ops, a parameter at a time: what Dynamo and make_fx get to trace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from compiled_optim.rules.rule import Group, Rule
from compiled_optim.state.entries import is_new, new_state, why_invalid
from compiled_optim.state.stock import rule_type_of
from compiled_optim.step.formula import apply_rule
from compiled_optim.step.gate import Gate, gate_for
from compiled_optim.step.norm import traceable_norm

STEPPER = "_compiled_optim_stepper"


def can_trace(optimizer: torch.optim.Optimizer) -> bool:
    """False where the step has to reach torch's own code or read a flag back."""
    return not (
        optimizer.defaults["differentiable"]
        or getattr(optimizer, "found_inf", None) is not None
        or any(p.grad is not None and p.grad.is_sparse for g in optimizer.param_groups for p in g["params"])
    )


def is_being_traced() -> bool:
    """Under make_fx or fake tensors, only torch's own ops are seen."""
    return get_proxy_mode() is not None or torch._guards.active_fake_mode() is not None


def traced_step(optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    # Dynamo marks every group that it traces as capturable.
    groups = [
        {**g, "capturable": optimizer.defaults.get("capturable", False)} for g in optimizer.param_groups
    ]
    grads = [param.grad for group in groups for param in group["params"] if param.grad is not None]
    max_norm = getattr(getattr(optimizer, STEPPER, None), "max_grad_norm", None)
    with torch.no_grad():
        gate = Gate()
        if max_norm is not None and grads:
            norm = traceable_norm(grads, None)
            optimizer.grad_norm.copy_(norm)  # type: ignore[attr-defined]
            gate = gate_for(norm, max_norm, None, None)
        update_groups(optimizer, rule_type_of(optimizer), groups, gate)
    return loss


def update_groups(
    optimizer: torch.optim.Optimizer, rule_type: type[Rule], groups: list[Group], gate: Gate
) -> None:
    work = []
    for group in groups:
        rule = rule_type.for_group(group)
        for param in group["params"]:
            if param.grad is not None:
                state = optimizer.state.get(param, {})
                fresh = is_new(rule, state)
                state = new_state(rule, group, param) if fresh else state
                if problem := why_invalid(rule, group, param, state):
                    raise RuntimeError(problem)
                work.append((rule, group, param, state, fresh))
    for rule, group, param, state, fresh in work:
        if fresh and state:
            optimizer.state[param].update(state)
            state = optimizer.state[param]
        if rule.counts_steps and state["step"].device != param.device:
            # A device's graph that writes to the host must wait for the device on every call.
            state["step"] = state["step"].to(param.device)
        values = rule.scalars(group, int(not fresh))
        if gate.captured:
            values.update(gate.captured[id(group)])
        row = (param, param.grad, *(state[key] for key in rule.state_keys))
        count = state["step"] if rule.counts_steps else None
        update_parameter(rule, {name: as_tensor(value) for name, value in values.items()}, row, count, gate)


def update_parameter(
    rule: Rule, scalars: dict[str, Tensor], row: tuple[Tensor, ...], count: Tensor | None, gate: Gate
) -> None:
    """One row's update. A `count` is advanced, and replaces the scalar of that name."""
    scalars = {**scalars, **{name: as_tensor(value) for name, value in gate.extras.items()}}
    if count is not None:
        advance: Any = 1 if gate.skip is None else 1 - gate.skip
        # From the new count: torchair does not order a read of the old one before the write.
        scalars["steps_taken"] = as_tensor(count.add_(advance) - advance)
    if row[0].is_complex():
        row = tuple(torch.view_as_real(tensor.resolve_conj()) for tensor in row)
    apply_rule(rule, scalars, tuple(tensor if tensor.dim() else tensor.unsqueeze(0) for tensor in row))


def as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return (value.reshape(()) if value.dim() else value).to(torch.float64)
    # The only spelling that keeps a changing float an input. Arithmetic on the float itself can be
    # frozen into the graph without a guard, and torch.tensor(value) compiles again for each value.
    return torch.ones((), dtype=torch.float64, device="cpu") * value
