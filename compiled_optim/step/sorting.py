"""Sorts checked rows into a plan's batches, with each row's scalars."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch

from compiled_optim.ir.kernel import Scalar
from compiled_optim.rules.rule import Group
from compiled_optim.state.scalars import ScalarState, as_scalar
from compiled_optim.state.scheme import StateSpec
from compiled_optim.state.spec import OptimizerSpec
from compiled_optim.step.batch import Batch, Kind
from compiled_optim.step.plan import Plan
from compiled_optim.step.rescaling import Rescaling
from compiled_optim.storage.storage import scale_key


@dataclass(slots=True)
class Slot:
    """What is known about a parameter's tensors for as long as `holds` accepts them."""

    holds: Callable[..., bool]
    kind: int | None = None  # None for an empty parameter, which has state but no work.
    size: int = 0
    extents: tuple[int, ...] = ()
    cell_types: tuple[Any, ...] = ()


class Share(NamedTuple):
    """The parameters of one group that have a gradient and share a dtype."""

    group: Group
    scheme: StateSpec
    scalars: dict[str, Scalar]
    params: list[torch.Tensor]
    grads: list[Any]
    # Each one's place in the optimizer, which seeds its stochastic rounding.
    places: Sequence[int]


class Rows(NamedTuple):
    """Checked rows: the weights, the gradients, and then a column for each of the scheme's keys."""

    columns: list[list[Any]]
    slots: list[Slot]
    places: Sequence[int]
    has_stepped: Sequence[float]


def sort_rows(plan: Plan, spec: OptimizerSpec, share: Share, rows: Rows, known_kinds: list[Kind]) -> None:
    row_scalars = _row_scalars(plan, spec, share, rows)
    scheme, shared = share.scheme, tuple(share.scalars.values())
    kinds = dict.fromkeys([slot.kind for slot in rows.slots])
    for kind in kinds:
        if kind is None:
            continue
        own: list[Any] = [rows.slots, row_scalars, *rows.columns]
        if len(kinds) > 1:
            own = only([slot.kind == kind for slot in rows.slots], *own)
        slots, scalars, *columns = own
        batch = plan.by_kind.get(kind) or plan.by_kind.setdefault(kind, Batch.of(known_kinds[kind]))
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


def _row_scalars(plan: Plan, spec: OptimizerSpec, share: Share, rows: Rows) -> list[tuple[Scalar, ...]]:
    """Each row's values of `StateSpec.row_scalars`. The plan learns how its numbers will change."""
    scheme = share.scheme
    cell_types = {slot.cell_types for slot in rows.slots}
    numbers = {
        key: ScalarState(rows.columns[2 + scheme.keys.index(key)], {types[index] for types in cell_types})
        for index, key in enumerate(scheme.number_keys)
    }
    taken: Sequence[Scalar] = rows.has_stepped
    if scheme.counted:
        plan.counts.append(numbers.pop("step"))
        taken = plan.counts[-1].values
    elif spec.counts_by_group:
        taken = [as_scalar("step", share.group.get("step", 0))] * len(taken)
    if scheme.rule.number_keys:
        plan.advance_numbers(scheme.rule, share.scalars, taken, numbers)
    seeds = [map(float, rows.places)] if scheme.storage.stochastic else []
    return list(zip(taken, *(own.values for own in numbers.values()), *seeds, strict=True))


def only(chosen: list[bool], *columns: Sequence[Any]) -> list[list[Any]]:
    return [list(compress(column, chosen)) for column in columns]
