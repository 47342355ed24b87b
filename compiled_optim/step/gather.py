"""Reads `param_groups` and `state` afresh each step, checks them, and sorts tensors into batches."""

import operator
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from itertools import compress, repeat
from typing import Any

import torch

from compiled_optim.kernel.spans import extent
from compiled_optim.kernel.update import Scalar
from compiled_optim.rules.rule import Group, Rule
from compiled_optim.state import layout
from compiled_optim.state.entries import all_keys, describe, is_new, new_state, why_invalid
from compiled_optim.state.numbers import Counts, cell_type
from compiled_optim.step.batch import Batch, Kind
from compiled_optim.step.formula import rule_update
from compiled_optim.step.gate import Gate


@dataclass(slots=True)
class _Slot:
    """What is known about a parameter's tensors for as long as `holds` accepts them."""

    holds: Callable[..., bool]
    kind: int | None = None  # None for an empty parameter, which has state but no work.
    size: int = 0
    extents: tuple[int, ...] = ()
    cell_type: Any = None


_UNKNOWN = _Slot(lambda *tensors: False)
_NO_STATE: dict[str, Any] = {}


@dataclass
class Plan:
    """Everything that a step will write. Making it changes nothing."""

    gate: Gate
    by_kind: dict[int, Batch] = field(default_factory=dict)
    # Parameters for torch's own code, with their group and the reason.
    left_to_torch: list[tuple[Group, torch.Tensor, str]] = field(default_factory=list)
    new_state: dict[torch.Tensor, dict[str, torch.Tensor]] = field(default_factory=dict)
    counts: list[Counts] = field(default_factory=list)

    @property
    def batches(self) -> list[Batch]:
        return list(self.by_kind.values())

    def commit(self, optimizer: torch.optim.Optimizer) -> None:
        for param, state in self.new_state.items():
            optimizer.state[param].update(state)
        for counts in self.counts:
            counts.advance(self.gate.skip)


class Gatherer:
    """Works a column at a time, in `map` and comprehensions: for small tensors this is the step's cost."""

    def __init__(self, rule_type: type[Rule]) -> None:
        self._rule_type = rule_type
        # Kinds are numbered because hashing one per tensor is slow.
        self._kinds: list[Kind] = []
        self._slots: dict[tuple[Any, ...], dict[int, _Slot]] = {}

    def plan(self, optimizer: torch.optim.Optimizer, gate: Gate, shared: Container[int] = ()) -> Plan:
        """`shared` holds the `id` of parameters to leave out because their memory overlaps."""
        known = sum(map(len, self._slots.values()))
        if known > 4 * sum(len(group["params"]) for group in optimizer.param_groups):
            self._slots.clear()  # Mostly parameters that have been replaced.
        plan = Plan(gate)
        for group in optimizer.param_groups:
            rule = self._rule_type.for_group(group)
            columns, slots = self._checked_columns(optimizer, group, rule, shared, plan)
            if not slots:
                continue
            if rule.counts_steps:
                plan.counts.append(Counts(columns.pop(), {slot.cell_type for slot in slots}))
                taken = plan.counts[-1].taken
            elif plan.new_state:
                taken = [int(param not in plan.new_state) for param in columns[0]]
            else:
                taken = [1] * len(slots)
            self._sort(plan, rule, group, columns, slots, taken)
        return plan

    def _checked_columns(
        self, optimizer: torch.optim.Optimizer, group: Group, rule: Rule, shared: Container[int], plan: Plan
    ) -> tuple[list[list[Any]], list[_Slot]]:
        """The group's parameters that we update, their gradients and their state, key by key."""
        params = list(group["params"])
        grads = [param.grad for param in params]
        present = [grad is not None for grad in grads]
        if not all(present):
            params, grads = _only(present, params, grads)
        keys, known = all_keys(rule), self._slots.setdefault((rule, *plan.gate.extras), {})
        states = list(map(optimizer.state.get, params, repeat(_NO_STATE)))
        columns = [params, grads, *([state.get(key) for state in states] for key in keys)]
        slots = list(map(known.get, map(id, params), repeat(_UNKNOWN)))
        ours = list(map(operator.call, [slot.holds for slot in slots], *columns))
        if all(ours) and not shared:
            return columns, slots

        for index, (param, state) in enumerate(zip(params, states, strict=True)):
            if ours[index] and id(param) not in shared:
                continue
            fresh = bool(keys) and is_new(rule, state)
            if fresh:
                state = new_state(rule, group, param)
                for key, column in zip(keys, columns[2:], strict=True):
                    column[index] = state[key]
            if problem := why_invalid(rule, group, param, state):
                raise RuntimeError(f"{describe(optimizer.param_groups, group, param)}: {problem}")
            tensors = tuple(column[index] for column in columns)
            reason = (
                "tensors share memory" if id(param) in shared else layout.why_unreachable(_row(rule, tensors))
            )
            ours[index] = reason is None
            if reason is not None:
                plan.left_to_torch.append((group, param, reason))
                continue
            if fresh:
                plan.new_state[param] = state
            slots[index] = known[id(param)] = self._slot(
                rule, tuple(plan.gate.scalars(rule, group, 0)), tensors
            )
        return _only(ours, *columns), list(compress(slots, ours))

    def _slot(self, rule: Rule, scalar_names: tuple[str, ...], tensors: tuple[torch.Tensor, ...]) -> _Slot:
        row = _row(rule, tensors)
        update = rule_update(rule, scalar_names, tuple(map(layout.real_dtype, row)))
        kind = Kind(update, row[0].device, layout.is_uniform(row))
        if kind not in self._kinds:
            self._kinds.append(kind)
        return _Slot(
            layout.guard(tensors),
            self._kinds.index(kind) if row[0].numel() else None,
            row[0].numel(),
            tuple(map(extent, row)),
            cell_type(tensors[-1]) if rule.counts_steps else None,
        )

    def _sort(
        self,
        plan: Plan,
        rule: Rule,
        group: Group,
        columns: list[list[Any]],
        slots: list[_Slot],
        taken: Sequence[Scalar],
    ) -> None:
        kinds = dict.fromkeys([slot.kind for slot in slots])
        for kind in kinds:
            if kind is None:
                continue
            own: list[Any] = [slots, taken, *columns]
            if len(kinds) > 1:
                own = _only([slot.kind == kind for slot in slots], *own)
            own_slots, own_taken, *own_columns = own
            batch = plan.by_kind.get(kind) or plan.by_kind.setdefault(kind, Batch.of(self._kinds[kind]))
            for column, more in zip(batch.columns, own_columns, strict=True):
                column += more
            batch.sizes += [slot.size for slot in own_slots]
            batch.extents += [slot.extents for slot in own_slots]
            sets = {
                count: index for index, count in enumerate(dict.fromkeys(own_taken), len(batch.scalar_sets))
            }
            batch.scalar_sets += [tuple(plan.gate.scalars(rule, group, count).values()) for count in sets]
            batch.set_of_row += map(sets.__getitem__, own_taken)


def _only(chosen: list[bool], *columns: Sequence[Any]) -> list[list[Any]]:
    return [list(compress(column, chosen)) for column in columns]


def _row(rule: Rule, tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return tensors[:-1] if rule.counts_steps else tensors
