"""The step in nothing but torch ops, a parameter at a time: what Dynamo and make_fx get to trace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from compiled_optim.ir.kernel import positions
from compiled_optim.rules.rule import Group, call_rule
from compiled_optim.state import shards
from compiled_optim.state.init import init_or_convert_state
from compiled_optim.state.scalars import count_group_steps
from compiled_optim.state.scheme import StateSpec
from compiled_optim.state.spec import OptimizerSpec, spec_of
from compiled_optim.state.validate import is_new, why_no_step
from compiled_optim.step.formula import Scalars, new_values, store, unless_skipped
from compiled_optim.step.norm import traceable_norm
from compiled_optim.step.scaling import GradScaling, gate_for
from compiled_optim.storage.storage import new_scale_name, scale_key

STEPPER = "_compiled_optim_stepper"


def can_trace(optimizer: torch.optim.Optimizer) -> bool:
    """False where the step has to reach torch's own code, read a flag back or count in Python."""
    spec = spec_of(optimizer)
    return not (
        optimizer.defaults.get("differentiable")
        or getattr(optimizer, "found_inf", None) is not None
        or (spec.counts_by_group and not spec.fixed["capturable"])
        or any(grad.is_sparse for grad in spec.grads(optimizer.param_groups))
    )


def is_being_traced() -> bool:
    """Under make_fx or fake tensors, only torch's own ops are seen."""
    return get_proxy_mode() is not None or torch._guards.active_fake_mode() is not None


def traced_step(optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    spec = spec_of(optimizer)
    # Dynamo marks every group that it traces as capturable.
    groups = [
        {**g, "capturable": optimizer.defaults.get("capturable", False)} for g in optimizer.param_groups
    ]
    grads = spec.grads(groups)
    max_norm = getattr(getattr(optimizer, STEPPER, None), "max_grad_norm", None)
    with torch.no_grad():
        gate = GradScaling()
        if max_norm is not None and grads:
            norm = traceable_norm(grads, None)
            optimizer.grad_norm.copy_(norm)  # type: ignore[attr-defined]
            gate = gate_for(norm, max_norm, None, None)
        update_groups(optimizer, spec, groups, gate)
    return loss


def update_groups(optimizer: Any, spec: OptimizerSpec, groups: list[Group], gate: GradScaling) -> None:
    everything = [(group, param) for group in groups for param in group["params"]]
    update_parameters(optimizer, spec, everything, gate, range(len(everything)))
    if spec.counts_by_group:
        count_group_steps(groups, gate.skip)


def update_parameters(
    optimizer: Any,
    spec: OptimizerSpec,
    chosen: list[tuple[Group, Tensor]],
    gate: GradScaling,
    places: Sequence[int] | None = None,
) -> None:
    if places is None:
        place_of = {id(p): i for i, p in enumerate(p for g in optimizer.param_groups for p in g["params"])}
        places = [place_of[id(param)] for _, param in chosen]
    work = []
    for (group, param), place in zip(chosen, places, strict=True):
        if (grad := spec.grad(param)) is not None:
            scheme, options = spec.scheme(group, param.dtype), spec.options(group)
            if problem := why_no_step(scheme, options, param, grad, optimizer.state.get(param, {})):
                raise RuntimeError(problem)
            work.append((group, scheme, options, param, grad, place))
    for group, scheme, options, param, grad, place in work:
        # Read only now, since a parameter may be listed twice.
        found = optimizer.state.get(param, {})
        taken = group.get("step", 0) if spec.counts_by_group else int(not is_new(scheme, found))
        values = {**scheme.rule.scalars(group), "steps_taken": taken, "seed": place}
        if gate.captured:
            values.update(gate.captured[id(group)])
        if (state := init_or_convert_state(scheme, options, param, found)) is not found:
            optimizer.state[param] = state
        for key in scheme.number_keys:
            if state[key].device != param.device:
                # A device's graph that writes to the host must wait for the device on every call.
                state[key] = state[key].to(param.device)
        row = (param, grad.to_dense() if grad.is_sparse else grad, *(state[k] for k in scheme.storage.keys))
        scalars = {name: as_tensor(value) for name, value in values.items()}
        update_parameter(scheme, scalars, row, {key: state[key] for key in scheme.number_keys}, gate)


def update_parameter(
    scheme: StateSpec,
    scalars: Scalars,
    row: tuple[Tensor, ...],
    numbers: dict[str, Tensor],
    gate: GradScaling,
) -> None:
    """One row's update. `numbers` are read and then written; a `step` among them replaces `steps_taken`."""
    scalars = {**scalars, **{name: as_tensor(value) for name, value in gate.extras.items()}}
    if "step" in numbers:
        advance: Any = 1 if gate.skip is None else 1 - gate.skip
        # From the new count: torchair does not order a read of the old one before the write.
        scalars["steps_taken"] = as_tensor(numbers["step"].add_(advance) - advance)
    scalars.update({key: as_tensor(number).clone() for key, number in numbers.items() if key != "step"})
    row = shards.local_row(row)
    if row[0].is_complex():
        row = tuple(torch.view_as_real(tensor.resolve_conj()) for tensor in row)
    row = tuple(tensor if tensor.dim() else tensor.unsqueeze(0) for tensor in row)

    rule, storage = scheme.rule, scheme.storage
    values = new_values(scheme, scalars, row)
    new = (
        dict(zip(rule.number_keys, call_rule(rule, "advance", scalars), strict=True))
        if rule.number_keys
        else {}
    )
    for (key, kept), magnitudes in zip(storage.scaled.items(), storage.magnitudes(values), strict=True):
        old = scalars[scale_key(key)]
        scale = kept.scale_for(magnitudes.max()).double() if magnitudes.numel() else old
        new[scale_key(key)] = scalars[new_scale_name(key)] = unless_skipped(gate.skip, old, scale)
    store(scheme, scalars, row, values, positions(row[0]) if storage.stochastic else None)
    for key, value in new.items():
        numbers[key].copy_(unless_skipped(gate.skip, scalars[key], value))


def as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return (value.reshape(()) if value.dim() else value).to(torch.float64)
    # The only spelling that keeps a changing float an input. Arithmetic on the float itself can be
    # frozen into the graph without a guard, and torch.tensor(value) compiles again for each value.
    return torch.ones((), dtype=torch.float64, device="cpu") * value
