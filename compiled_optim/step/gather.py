"""Reads `param_groups` and `state` afresh each step, checks them, and sorts tensors into batches."""

import operator
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from typing import Any, NamedTuple

import torch

from compiled_optim.kernel.spans import extent
from compiled_optim.kernel.update import Scalar
from compiled_optim.rules.rule import Group
from compiled_optim.state import layout, shards
from compiled_optim.state.checks import describe, is_new, why_no_step
from compiled_optim.state.entries import conformed
from compiled_optim.state.numbers import Numbers, as_scalar, cell_type
from compiled_optim.state.recipe import Recipe, Scheme
from compiled_optim.step.batch import Batch, Kind
from compiled_optim.step.formula import scheme_update
from compiled_optim.step.gate import Gate
from compiled_optim.step.plan import Plan
from compiled_optim.step.rescaling import Rescaling
from compiled_optim.storage.storage import MASTER, scale_key


@dataclass(slots=True)
class _Slot:
    """What is known about a parameter's tensors for as long as `holds` accepts them."""

    holds: Callable[..., bool]
    kind: int | None = None  # None for an empty parameter, which has state but no work.
    size: int = 0
    extents: tuple[int, ...] = ()
    cell_types: tuple[Any, ...] = ()


_UNKNOWN = _Slot(lambda *tensors: False)
_NO_STATE: dict[str, Any] = {}


class _Share(NamedTuple):
    """The parameters of one group that have a gradient and share a dtype."""

    group: Group
    scheme: Scheme
    scalars: dict[str, Scalar]
    params: list[torch.Tensor]
    grads: list[Any]
    # Each one's place in the optimizer, which seeds its stochastic rounding.
    places: Sequence[int]


class _Rows(NamedTuple):
    """Checked rows: the weights, the gradients, and then a column for each of the scheme's keys."""

    columns: list[list[Any]]
    slots: list[_Slot]
    places: Sequence[int]
    has_stepped: Sequence[float]


class Gatherer:
    """Works a column at a time, in `map` and comprehensions: for small tensors this is the step's cost."""

    def __init__(self, trusts_masters: Callable[[torch.device], bool]) -> None:
        self._trusts_masters = trusts_masters
        # Kinds are numbered because hashing one per tensor is slow.
        self._kinds: list[Kind] = []
        self._slots: dict[tuple[Any, ...], dict[int, _Slot]] = {}

    def plan(self, optimizer: Any, recipe: Recipe, gate: Gate, shared: Container[int] = ()) -> Plan:
        """`shared` holds the `id` of weights to leave out because their memory overlaps."""
        known = sum(map(len, self._slots.values()))
        if known > 4 * sum(len(group["params"]) for group in optimizer.param_groups):
            self._slots.clear()  # Mostly parameters that have been replaced.
        plan = Plan(gate)
        for share in self._shares(optimizer, recipe, gate):
            rows = self._checked_rows(optimizer, recipe, share, shared, plan)
            if rows.slots:
                self._sort(plan, share, rows, self._row_scalars(plan, recipe, share, rows))
        if recipe.counts_by_group:
            plan.new_state += idle_state(optimizer, recipe)
        return plan

    def _shares(self, optimizer: Any, recipe: Recipe, gate: Gate) -> Iterator[_Share]:
        first = 0
        for group in optimizer.param_groups:
            params = list(group["params"])
            columns: list[Any] = [params, list(map(recipe.grad, params)), range(first, first + len(params))]
            first += len(params)
            dtypes = [None if grad is None else p.dtype for p, grad in zip(params, columns[1], strict=True)]
            distinct = dict.fromkeys(dtypes)
            for dtype in filter(None, distinct):
                own = columns if len(distinct) == 1 else _only([d is dtype for d in dtypes], *columns)
                scheme = recipe.scheme(group, dtype)
                if scheme.storage.master is not None and self._trusts_masters(own[0][0].device):
                    scheme = scheme.trusting_master()
                yield _Share(group, scheme, gate.scalars(scheme.rule, group), *own)

    def _checked_rows(
        self, optimizer: Any, recipe: Recipe, share: _Share, shared: Container[int], plan: Plan
    ) -> _Rows:
        scheme, params = share.scheme, share.params
        keys, width = scheme.keys, 2 + len(scheme.storage.keys)
        known = self._slots.setdefault((scheme, *share.scalars), {})
        states = list(map(optimizer.state.get, params, repeat(_NO_STATE)))
        columns = [list(params), share.grads, *([state.get(key) for state in states] for key in keys)]
        if sharded := not set(map(type, params)).issubset(layout.PLAIN) and list(
            filter(shards.is_sharded, params)
        ):
            plan.sharded += sharded
            share.grads[:] = map(shards.aligned, params, share.grads)
            columns[:width] = map(
                list, zip(*map(shards.local_row, zip(*columns[:width], strict=True)), strict=True)
            )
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
            options = recipe.options(share.group)
            if problem := why_no_step(scheme, options, param, grad, found):
                raise RuntimeError(f"{describe(optimizer.param_groups, share.group, param)}: {problem}")
            state = states[index] = conformed(scheme, options, param, found)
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
            return _Rows(columns, slots, share.places, has_stepped)
        return _Rows(_only(ours, *columns), *_only(ours, slots, share.places, has_stepped))

    def _slot(self, share: _Share, row: tuple[torch.Tensor, ...], numbers: tuple[torch.Tensor, ...]) -> _Slot:
        update = scheme_update(share.scheme, tuple(share.scalars), tuple(map(layout.real_dtype, row)))
        kind = Kind(update, row[0].device, layout.is_uniform(row))
        if kind not in self._kinds:
            self._kinds.append(kind)
        return _Slot(
            layout.guard((*row, *numbers)),
            self._kinds.index(kind) if row[0].numel() else None,
            row[0].numel(),
            tuple(map(extent, row)),
            tuple(map(cell_type, numbers)),
        )

    def _row_scalars(
        self, plan: Plan, recipe: Recipe, share: _Share, rows: _Rows
    ) -> list[tuple[Scalar, ...]]:
        """Each row's values of `Scheme.row_scalars`. The plan learns how its numbers will change."""
        scheme = share.scheme
        cell_types = {slot.cell_types for slot in rows.slots}
        numbers = {
            key: Numbers(rows.columns[2 + scheme.keys.index(key)], {types[index] for types in cell_types})
            for index, key in enumerate(scheme.number_keys)
        }
        taken: Sequence[Scalar] = rows.has_stepped
        if scheme.counted:
            plan.counts.append(numbers.pop("step"))
            taken = plan.counts[-1].values
        elif recipe.counts_by_group:
            taken = [as_scalar("step", share.group.get("step", 0))] * len(taken)
        if scheme.rule.number_keys:
            plan.advance_numbers(scheme.rule, share.scalars, taken, numbers)
        seeds = [map(float, rows.places)] if scheme.storage.stochastic else []
        return list(zip(taken, *(own.values for own in numbers.values()), *seeds, strict=True))

    def _sort(self, plan: Plan, share: _Share, rows: _Rows, row_scalars: list[tuple[Scalar, ...]]) -> None:
        scheme, shared = share.scheme, tuple(share.scalars.values())
        kinds = dict.fromkeys([slot.kind for slot in rows.slots])
        for kind in kinds:
            if kind is None:
                continue
            own: list[Any] = [rows.slots, row_scalars, *rows.columns]
            if len(kinds) > 1:
                own = _only([slot.kind == kind for slot in rows.slots], *own)
            slots, scalars, *columns = own
            batch = plan.by_kind.get(kind) or plan.by_kind.setdefault(kind, Batch.of(self._kinds[kind]))
            for column, more in zip(batch.columns, columns, strict=False):
                column += more
            batch.sizes += [slot.size for slot in slots]
            batch.extents += [slot.extents for slot in slots]
            sets = {values: i for i, values in enumerate(dict.fromkeys(scalars), len(batch.scalar_sets))}
            batch.scalar_sets += [shared + values for values in sets]
            batch.set_of_row += map(sets.__getitem__, scalars)
            if scaled := scheme.storage.scaled:
                batch.rescaling = batch.rescaling or Rescaling(scheme.storage, plan.gate.skip)
                for column, key in zip(batch.rescaling.columns, scaled, strict=True):
                    column += columns[2 + scheme.keys.index(scale_key(key))]


def idle_state(optimizer: Any, recipe: Recipe) -> list[tuple[torch.Tensor, dict[str, Any]]]:
    """New state for the parameters that have neither state nor a gradient."""
    return [
        (param, conformed(recipe.scheme(group, param.dtype), recipe.options(group), param, {}))
        for group in optimizer.param_groups
        for param in group["params"]
        if recipe.grad(param) is None and not optimizer.state.get(param)
    ]


def _only(chosen: list[bool], *columns: Sequence[Any]) -> list[list[Any]]:
    return [list(compress(column, chosen)) for column in columns]
