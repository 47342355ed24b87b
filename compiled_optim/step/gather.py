"""Reads `param_groups` and `state` afresh each step, checks them, and sorts tensors into batches."""

import ctypes
import numbers
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from compiled_optim.kernel.spans import extent
from compiled_optim.kernel.update import Scalar
from compiled_optim.rules.rule import Group, Rule
from compiled_optim.step import layout
from compiled_optim.step.batch import Batch, Kind
from compiled_optim.step.formula import rule_update
from compiled_optim.step.state import all_keys, describe, is_new, new_state, why_invalid

# A count on the host is read and advanced in place through its address: a torch op on each
# would cost more than the whole update of a small tensor.
_HOST_COUNTS: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}
_NO_STATE: dict[str, Any] = {}


class _Slot(NamedTuple):
    """What is known about a parameter's tensors for as long as `holds` accepts them."""

    rule: Rule
    holds: Callable[..., bool]
    kind: int
    size: int
    extents: tuple[int, ...]
    count_at: Callable[[int], Any] | None


@dataclass
class Plan:
    """Everything that a step will write. Making it changes nothing."""

    batches: list[Batch] = field(default_factory=list)
    # Parameters for torch's own code, with their group and the reason.
    left_to_torch: list[tuple[Group, torch.Tensor, str]] = field(default_factory=list)
    new_state: dict[torch.Tensor, dict[str, torch.Tensor]] = field(default_factory=dict)
    host_counts: list[tuple[Any, float]] = field(default_factory=list)
    other_counts: list[torch.Tensor] = field(default_factory=list)

    def commit(self, optimizer: torch.optim.Optimizer) -> None:
        for param, state in self.new_state.items():
            optimizer.state[param].update(state)
        for cell, taken in self.host_counts:
            cell.value = taken + 1
        if self.other_counts:
            torch._foreach_add_(self.other_counts, 1)


class Gatherer:
    def __init__(self, rule_type: type[Rule]) -> None:
        self._rule_type = rule_type
        self._rules: dict[Rule, Rule] = {}
        # Kinds are numbered because hashing one per tensor is slow.
        self._kinds: list[Kind] = []
        self._slots: dict[int, _Slot] = {}

    def plan(self, optimizer: torch.optim.Optimizer, shared: Container[int] = ()) -> Plan:
        """`shared` holds the `id` of parameters to leave out because their memory overlaps."""
        if len(self._slots) > 2 * sum(len(group["params"]) for group in optimizer.param_groups):
            self._slots.clear()  # Mostly parameters that have been replaced.
        plan = Plan()
        batches: dict[int, Batch] = {}
        for group in optimizer.param_groups:
            self._add_group(optimizer, group, shared, plan, batches)
        plan.batches = list(batches.values())
        return plan

    def _add_group(
        self,
        optimizer: torch.optim.Optimizer,
        group: Group,
        shared: Container[int],
        plan: Plan,
        batches: dict[int, Batch],
    ) -> None:
        rule = self._rule_type.for_group(group)
        rule = self._rules.setdefault(rule, rule)
        keys, counted = all_keys(rule), rule.counts_steps
        states, slots = optimizer.state, self._slots
        scalars_by_count: dict[Any, tuple[Scalar, ...]] = {}

        # This loop is most of the step's cost for small tensors.
        for param in group["params"]:
            grad = param.grad
            if grad is None:
                continue
            state, taken = states.get(param, _NO_STATE), 1
            tensors = (param, grad, *map(state.get, keys))
            slot = slots.get(id(param))
            if slot is None or slot.rule is not rule or not slot.holds(*tensors) or id(param) in shared:
                if keys and is_new(rule, state):
                    state, taken = new_state(rule, group, param), 0
                    tensors = (param, grad, *map(state.get, keys))
                if problem := why_invalid(rule, group, param, state):
                    raise RuntimeError(f"{describe(optimizer.param_groups, group, param)}: {problem}")
                reason = layout.why_unreachable(tensors[: 2 + len(rule.state_keys)])
                if reason or id(param) in shared:
                    plan.left_to_torch.append((group, param, reason or "tensors share memory"))
                    continue
                if not taken:
                    plan.new_state[param] = state
                slot = slots[id(param)] = self._admit(rule, group, tensors)

            _, _, kind, size, extents, count_at = slot
            if count_at is not None:
                cell = count_at(tensors[-1].data_ptr())
                taken = cell.value
                plan.host_counts.append((cell, taken))
            elif counted:
                taken = tensors[-1]
                plan.other_counts.append(tensors[-1])
            if not size:
                continue
            scalars = scalars_by_count.get(taken)
            if scalars is None:
                scalars = scalars_by_count[taken] = _read_scalars(rule, group, taken)
            batch = batches.get(kind)
            if batch is None:
                update, device, uniform = self._kinds[kind]
                batch = batches[kind] = Batch(update, device, uniform=uniform)
            batch.rows.append(tensors[:-1] if counted else tensors)
            batch.scalars.append(scalars)
            batch.sizes.append(size)
            batch.extents += extents

    def _admit(self, rule: Rule, group: Group, tensors: tuple[torch.Tensor, ...]) -> _Slot:
        row = tensors[: 2 + len(rule.state_keys)]
        update = rule_update(rule, tuple(rule.scalars(group, 0)), tuple(map(layout.real_dtype, row)))
        kind = Kind(update, row[0].device, layout.is_uniform(row))
        if kind not in self._kinds:
            self._kinds.append(kind)
        count = tensors[-1]
        on_host = rule.counts_steps and count.is_cpu and count.dtype in _HOST_COUNTS
        count_at = _HOST_COUNTS[count.dtype].from_address if on_host and type(count) is torch.Tensor else None
        extents = tuple(map(extent, row))
        return _Slot(rule, layout.guard(tensors), self._kinds.index(kind), row[0].numel(), extents, count_at)


def _read_scalars(rule: Rule, group: Group, taken: Scalar) -> tuple[Scalar, ...]:
    scalars: list[Scalar] = []
    for name, value in rule.scalars(group, taken).items():
        if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
            scalars.append(float(value.item()) if value.is_cpu else value.reshape(()))
        elif isinstance(value, float | numbers.Real):
            scalars.append(float(value))
        else:
            raise TypeError(f"{name} must be one real number, but is {value!r}")
    return tuple(scalars)
