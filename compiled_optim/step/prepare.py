"""Reads `param_groups` and `state` afresh each step, and checks every tensor."""

import operator
from collections.abc import Callable, Container, Iterator
from itertools import compress, repeat
from typing import Any

import torch

from compiled_optim.ir import layout
from compiled_optim.ir.spans import extent
from compiled_optim.state import shards
from compiled_optim.state.init import init_or_convert_state
from compiled_optim.state.scalars import cell_type
from compiled_optim.state.spec import OptimizerSpec
from compiled_optim.state.validate import describe, is_new, why_no_step
from compiled_optim.step.batch import Kind
from compiled_optim.step.formula import scheme_update
from compiled_optim.step.plan import Plan
from compiled_optim.step.scaling import GradScaling
from compiled_optim.step.sorting import Rows, Share, Slot, only, sort_rows
from compiled_optim.storage.storage import MASTER

_UNKNOWN = Slot(lambda *tensors: False)
_NO_STATE: dict[str, Any] = {}


class Gatherer:
    """Works a column at a time, in `map` and comprehensions: for small tensors this is the step's cost."""

    def __init__(self, trusts_masters: Callable[[torch.device], bool]) -> None:
        self._trusts_masters = trusts_masters
        # Kinds are numbered because hashing one per tensor is slow.
        self._kinds: list[Kind] = []
        self._slots: dict[tuple[Any, ...], dict[int, Slot]] = {}

    def plan(
        self, optimizer: Any, spec: OptimizerSpec, gate: GradScaling, shared: Container[int] = ()
    ) -> Plan:
        """`shared` holds the `id` of weights to leave out because their memory overlaps."""
        known = sum(map(len, self._slots.values()))
        if known > 4 * sum(len(group["params"]) for group in optimizer.param_groups):
            self._slots.clear()  # Mostly parameters that have been replaced.
        plan = Plan(gate)
        for share in self._shares(optimizer, spec, gate):
            rows = self._checked_rows(optimizer, spec, share, shared, plan)
            if rows.slots:
                sort_rows(plan, spec, share, rows, self._kinds)
        if spec.counts_by_group:
            plan.new_state += _idle_state(optimizer, spec)
        return plan

    def _shares(self, optimizer: Any, spec: OptimizerSpec, gate: GradScaling) -> Iterator[Share]:
        first = 0
        for group in optimizer.param_groups:
            params = list(group["params"])
            columns: list[Any] = [params, list(map(spec.grad, params)), range(first, first + len(params))]
            first += len(params)
            dtypes = [None if grad is None else p.dtype for p, grad in zip(params, columns[1], strict=True)]
            distinct = dict.fromkeys(dtypes)
            for dtype in filter(None, distinct):
                own = columns if len(distinct) == 1 else only([d is dtype for d in dtypes], *columns)
                scheme = spec.scheme(group, dtype)
                if scheme.storage.master is not None and self._trusts_masters(own[0][0].device):
                    scheme = scheme.trusting_master()
                yield Share(group, scheme, gate.scalars(scheme.rule, group), *own)

    def _checked_rows(
        self, optimizer: Any, spec: OptimizerSpec, share: Share, shared: Container[int], plan: Plan
    ) -> Rows:
        scheme, params = share.scheme, share.params
        keys, width = scheme.keys, 2 + len(scheme.storage.keys)
        known = self._slots.setdefault((scheme, *share.scalars), {})
        states = list(map(optimizer.state.get, params, repeat(_NO_STATE)))
        columns = [list(params), share.grads, *([state.get(key) for state in states] for key in keys)]
        if not set(map(type, params)).issubset(layout.PLAIN):
            plan.sharded += filter(shards.is_sharded, params)
            share.grads[:] = map(shards.aligned, params, share.grads)
            local_rows = map(shards.local_row, zip(*columns[:width], strict=True))
            columns[:width] = map(list, zip(*local_rows, strict=True))
        slots = list(map(known.get, map(id, params), repeat(_UNKNOWN)))
        ours = list(map(operator.call, [slot.holds for slot in slots], *columns))
        if scheme.storage.master is None and any(MASTER in state for state in states):
            ours = [False] * len(params)  # The weights have been cast, and their masters can go.
        has_stepped = [1.0] * len(params)

        for index in () if all(ours) and not shared else range(len(params)):
            param, grad, found = params[index], share.grads[index], states[index]
            overlaps = id(shards.local(param)) in shared
            if ours[index] and not overlaps:
                continue
            options = spec.options(share.group)
            if problem := why_no_step(scheme, options, param, grad, found):
                raise RuntimeError(f"{describe(optimizer.param_groups, share.group, param)}: {problem}")
            state = states[index] = init_or_convert_state(scheme, options, param, found)
            row = shards.local_row((param, grad, *map(state.get, scheme.storage.keys)))
            reason = "tensors share memory" if overlaps else layout.why_unreachable(row)
            ours[index] = reason is None
            if reason is not None:
                plan.left_over.append((share.group, param, reason))
                continue
            if state is not found:
                plan.new_state.append((param, state))
            has_stepped[index] = float(not is_new(scheme, found))
            numbers = tuple(map(state.__getitem__, scheme.number_keys))
            for column, tensor in zip(columns, (*row, *numbers), strict=True):
                column[index] = tensor
            slots[index] = known[id(param)] = self._slot(share, row, numbers)

        if not scheme.storage.reconciles:
            plan.trusted += [
                (p, state[MASTER]) for p, state in compress(zip(params, states, strict=True), ours)
            ]
        if all(ours):
            return Rows(columns, slots, share.places, has_stepped)
        return Rows(only(ours, *columns), *only(ours, slots, share.places, has_stepped))

    def _slot(self, share: Share, row: tuple[torch.Tensor, ...], numbers: tuple[torch.Tensor, ...]) -> Slot:
        update = scheme_update(share.scheme, tuple(share.scalars), tuple(map(layout.real_dtype, row)))
        kind = Kind(update, row[0].device, layout.is_uniform(row))
        if kind not in self._kinds:
            self._kinds.append(kind)
        return Slot(
            layout.guard((*row, *numbers)),
            self._kinds.index(kind) if row[0].numel() else None,
            row[0].numel(),
            tuple(map(extent, row)),
            tuple(map(cell_type, numbers)),
        )


def _idle_state(optimizer: Any, spec: OptimizerSpec) -> list[tuple[torch.Tensor, dict[str, Any]]]:
    """New state for the parameters that have neither state nor a gradient."""
    return [
        (param, init_or_convert_state(spec.scheme(group, param.dtype), spec.options(group), param, {}))
        for group in optimizer.param_groups
        for param in group["params"]
        if spec.grad(param) is None and not optimizer.state.get(param)
    ]
