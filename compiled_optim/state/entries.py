"""A parameter's state in torch.optim's layout: making it, and checking what is there."""

from typing import Any

import torch

from compiled_optim.rules.rule import Group, Rule
from compiled_optim.state.layout import repeats_elements


def all_keys(rule: Rule) -> tuple[str, ...]:
    return (*rule.state_keys, "step") if rule.counts_steps else rule.state_keys


def is_new(rule: Rule, state: dict[str, Any] | None) -> bool:
    return not state or all(state.get(key) is None for key in all_keys(rule))


def new_state(rule: Rule, group: Group, param: torch.Tensor) -> dict[str, torch.Tensor]:
    state = {}
    if rule.counts_steps:
        on_device = group["fused"] or group.get("capturable")
        wide = torch.get_default_dtype() == torch.float64 and not group["fused"]
        device = param.device if on_device else "cpu"
        state["step"] = torch.zeros((), dtype=torch.float64 if wide else torch.float32, device=device)
    for key in rule.state_keys:
        state[key] = torch.zeros_like(param, memory_format=torch.preserve_format)
    return state


def why_invalid(rule: Rule, group: Group, param: torch.Tensor, state: dict[str, Any]) -> str | None:
    """What makes a step on this parameter impossible."""
    grad = param if param.grad is None else param.grad
    if grad.layout != torch.strided and (refusal := rule.sparse_refusal(group)):
        return refusal
    for key in all_keys(rule):
        if not isinstance(state.get(key), torch.Tensor):
            found = "missing" if key not in state else f"a {type(state[key]).__name__}, not a tensor"
            return f"state {key!r} is {found}"
    if rule.counts_steps and state["step"].numel() != 1:
        return f"state 'step' has shape {tuple(state['step'].shape)}, but must be one number"
    written = {"the parameter": param, **{f"state {key!r}": state[key] for key in rule.state_keys}}
    for name, tensor in {"the gradient": grad, **written}.items():
        if tensor.shape != param.shape:
            return f"{name} has shape {tuple(tensor.shape)}, but the parameter has {tuple(param.shape)}"
        if tensor.device != param.device:
            return f"{name} is on {tensor.device}, but the parameter is on {param.device}"
        if (tensor.is_complex(), tensor.is_floating_point()) != (
            param.is_complex(),
            param.is_floating_point(),
        ):
            return f"{name} is {tensor.dtype}, but the parameter is {param.dtype}"
        if name in written and tensor.layout == torch.strided and repeats_elements(tensor):
            return f"{name} is an expanded tensor, whose elements share memory"
    return None


def describe(groups: list[Group], group: Group, param: torch.Tensor) -> str:
    index = next(i for i, candidate in enumerate(group["params"]) if candidate is param)
    name = f" ({group['param_names'][index]!r})" if index < len(group.get("param_names", ())) else ""
    return f"parameter {index}{name} of group {next(i for i, g in enumerate(groups) if g is group)}"
