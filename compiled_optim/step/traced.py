"""The step as Dynamo traces it when it is called from inside a compiled function."""

from collections.abc import Callable
from typing import Any

import torch

from compiled_optim.rules.rule import Group, Rule
from compiled_optim.step.formula import apply_rule
from compiled_optim.step.state import is_new, new_state, why_invalid
from compiled_optim.step.stock import RULES


def can_trace(optimizer: torch.optim.Optimizer) -> bool:
    """False where the step has to reach torch's own code or read a flag back."""
    return not (
        optimizer.defaults["differentiable"]
        or getattr(optimizer, "found_inf", None) is not None
        or any(p.grad is not None and p.grad.is_sparse for g in optimizer.param_groups for p in g["params"])
    )


def traced_step(optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    rule_type = next(rule for cls, rule in RULES.items() if isinstance(optimizer, cls))
    with torch.no_grad():
        work = []
        for group in optimizer.param_groups:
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
            _update(rule, group, param, state, fresh)
    return loss


def _update(rule: Rule, group: Group, param: Any, state: dict[str, torch.Tensor], fresh: bool) -> None:
    if rule.counts_steps and state["step"].device != param.device:
        # A device's graph that writes to the host must wait for the device on every call.
        state["step"] = state["step"].to(param.device)
    # From the new count: torchair does not order a read of the old one before the write.
    taken = state["step"].add_(1) - 1 if rule.counts_steps else int(not fresh)
    scalars = {name: _as_tensor(value) for name, value in rule.scalars(group, taken).items()}
    row = (param, param.grad, *(state[key] for key in rule.state_keys))
    if param.is_complex():
        row = tuple(torch.view_as_real(tensor.resolve_conj()) for tensor in row)
    apply_rule(rule, scalars, tuple(tensor if tensor.dim() else tensor.unsqueeze(0) for tensor in row))


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return (value.reshape(()) if value.dim() else value).to(torch.float64)
    # The only spelling that keeps a changing float an input. Arithmetic on the float itself can be
    # frozen into the graph without a guard, and torch.tensor(value) compiles again for each value.
    return torch.ones((), dtype=torch.float64, device="cpu") * value
