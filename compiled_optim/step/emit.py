"""A step as plain torch ops, a parameter at a time: for a tracer, and for tensors that no kernel takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.kernel import Row, positions
from compiled_optim.rules.rule import RULE_TYPES, Group, call_rule
from compiled_optim.state import shards
from compiled_optim.state.init import adopt
from compiled_optim.state.scalars import as_scalar, from_numpy
from compiled_optim.state.spec import StateSpec
from compiled_optim.state.validate import is_new
from compiled_optim.step.formula import Scalars, update_row
from compiled_optim.step.purity import is_elementwise, stand_in_for
from compiled_optim.step.scaling import GradScaling
from compiled_optim.step.selection import GroupSlice
from compiled_optim.storage.storage import unless_skipped


def check_all(slices: list[GroupSlice]) -> None:
    for part in slices:
        for param, grad in zip(part.params, part.grads, strict=True):
            part.check(param, grad)


def emit(part: GroupSlice, scaling: GradScaling) -> None:
    """Update parameters that have been checked, and make any state that they lack."""
    shared = {name: as_tensor(value) for name, value in part.scalars.items()}
    for param, grad, index in zip(part.params, part.grads, part.indices, strict=True):
        # Read only now, since a parameter may be listed twice.
        taken = part.count_for(is_new(part.spec, part.state.get(param, {})))
        scalars = {**shared, "steps_taken": as_tensor(taken), "seed": as_tensor(index)}
        state = adopt(part.state, param, part.usable_state(param, index))
        for key in part.spec.number_keys:
            if state[key].device != param.device:
                # A device's graph that writes to the host must wait for the device on every call.
                state[key] = state[key].to(param.device)
        row = (
            param,
            grad.to_dense() if grad.is_sparse else grad,
            *(state[k] for k in part.spec.storage.tensor_keys),
        )
        emit_row(part.spec, scalars, row, {key: state[key] for key in part.spec.number_keys}, scaling)


def emit_row(spec: StateSpec, scalars: Scalars, row: Row, numbers: Scalars, scaling: GradScaling) -> None:
    """One row's update. `numbers` are read and then written; a `step` among them replaces `steps_taken`."""
    if spec.rule.group_keys:
        raise RuntimeError(f"{spec.rule.name} has group_keys, and here parameters are updated one by one")
    skip = scaling.skip
    scalars = {**scalars, **{name: as_tensor(value) for name, value in scaling.scalars.items()}}
    if "step" in numbers:
        advance: Any = 1 if skip is None else 1 - skip
        # Derived from the new count, since torchair does not order a read of the old one before the write.
        scalars["steps_taken"] = as_tensor(numbers["step"].add_(advance) - advance)
    scalars.update({key: as_tensor(number).clone() for key, number in numbers.items() if key != "step"})
    row = shards.local_row(row)
    rule = spec.rule
    row = real_row(row, lambda: _keeps_0d(rule._number, *[getattr(rule, name) for name in rule._choices]))
    new = call_rule(rule, "advance", scalars) if rule.number_keys else ()
    update_row(spec, scalars, row, positions(row[0]) if spec.storage.stochastic else None)
    for key, value in zip(rule.number_keys, new, strict=True):
        numbers[key].copy_(unless_skipped(skip, scalars[key], value))


def real_row(row: Row, keeps_0d: Callable[[], bool]) -> Row:
    """The row as a kernel takes it: real, and at least 1-d, since the passes take 0-d tensors for scalars."""
    row = tuple([torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in row])
    return row if row[0].dim() or keeps_0d() else tuple([t if t.dim() else t.unsqueeze(0) for t in row])


@torch.compiler.assume_constant_result
def _keeps_0d(number: int, *choices: Any) -> bool:
    """Whether the rule treats a 0-d weight differently from a vector. Dynamo passes only constants."""
    rule = RULE_TYPES[number](**dict(zip(RULE_TYPES[number]._choices, choices, strict=True)))
    return not is_elementwise(rule) and stand_in_for(rule, torch.float32, ()) is None


def as_tensor(value: Any) -> Tensor:
    """A scalar as an fp64 0-d tensor."""
    value = from_numpy(value)
    if isinstance(value, Tensor):
        # Unless the device is named, an NPU gives fp32.
        return (value.reshape(()) if value.dim() else value).to(value.device, torch.float64)
    # The only spelling that keeps a changing float an input. Arithmetic on the float itself can be
    # frozen into the graph without a guard, and torch.tensor(value) compiles again for each value.
    return torch.ones((), dtype=torch.float64, device="cpu") * value


def as_input(group: Group, name: str) -> Any:
    """A group's option for use outside a kernel: a float, or an fp64 tensor on a device or in a trace."""
    if torch.compiler.is_dynamo_compiling():
        return as_tensor(group[name])
    value = as_scalar(name, group[name])
    return as_tensor(value) if isinstance(value, Tensor) else value
