"""Sorts the rows of a bucket with stages into parts that take the same launches."""

import functools
import itertools
import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from compiled_optim.ir.kernel import KernelKey, Scalar
from compiled_optim.ir.stages import Extent, Grid, Shape
from compiled_optim.passes.kernel.split_stages import split_stages
from compiled_optim.passes.kernel.staged_update import (
    Between,
    Decisions,
    Run,
    StagedUpdate,
    Total,
)
from compiled_optim.targets.base import Bucket, stack_addresses


def needs_row_major(key: KernelKey, shape: Shape) -> bool:
    """Whether the update depends on where an element is in its tensor, and so needs contiguous tensors."""
    return bool(key.blocked) or (key.reduces and split_stages(key, shape).needs_row_major)


def is_one_launch(key: KernelKey, shape: Shape) -> bool:
    """Whether the update takes one launch.

    Only then may it advance the counts, which later work would read.
    """
    return not key.reduces or takes_one_launch(split_stages(key, shape))


def spans_params(key: KernelKey, shapes: Iterable[Shape]) -> bool:
    """Whether an update sums over all parameters, or returns state for their group."""
    updates = [split_stages(key, shape) for shape in set(shapes) if key.reduces and 0 not in shape]
    return any(update.totals or update.outputs for update in updates)


def takes_one_launch(update: StagedUpdate) -> bool:
    return len(update.runs) == 1 and not (update.needs_torch or update.outputs)


class Part(NamedTuple):
    """Rows of a bucket that take the same launches."""

    update: StagedUpdate
    rows: Sequence[int]
    # The first row's shape. All rows have it, unless only per-tensor numbers pass between launches.
    shape: Shape
    grids: tuple[Grid, ...]
    # The distinct values of the update's `sizes`, and each row's index among them.
    sizes: list[tuple[float, ...]]
    sizes_of_row: "array[int]"

    @property
    def elements(self) -> int:
        return len(self.rows) * math.prod(self.shape)

    def cut(self, rows: slice) -> "Part":
        return self._replace(
            rows=self.rows[rows], grids=self.grids[rows], sizes_of_row=self.sizes_of_row[rows]
        )


def parts_of(bucket: Bucket) -> list[Part]:
    """Split a bucket into parts.

    If the host knows the counts, they omit work that this step does not need.
    """
    key, shapes = bucket.key, tuple(bucket.shapes)
    parts = _parts(key, shapes)
    if bucket.advance or all(part.update.conditions is None for part in parts):
        return parts
    decide = functools.cache(lambda shape, index: split_stages(key, shape).decide(bucket.scalar_sets[index]))
    return _parts(key, shapes, tuple(map(decide, shapes, bucket.set_of_row)))


@functools.lru_cache(256)
def _parts(key: KernelKey, shapes: tuple[Shape, ...], decisions: tuple[Decisions, ...] = ()) -> list[Part]:
    cases = list(zip(shapes, decisions or [None] * len(shapes), strict=True))
    alike: dict[Any, list[int]] = {}
    rows_by_case = {}
    for case in dict.fromkeys(cases):
        update = split_stages(key, *case)
        stacked = {
            v for run in update.runs if isinstance(run, Run) for v in run.values if v >= len(key.dtypes)
        }
        is_ragged = not update.needs_torch and all(update.values[v].extent is Extent.TENSOR for v in stacked)
        returned = (
            None if update.prologue is None else update.prologue.code,
            *map(update.torch_inputs.get, update.outputs),
        )
        kind = (update.runs, returned) if is_ragged else case
        rows_by_case[case] = alike.setdefault(kind, [])
    for row, case in enumerate(cases):
        rows_by_case[case].append(row)
    parts = []
    for rows in alike.values():
        pairs = [(split_stages(key, *cases[row]), shapes[row]) for row in rows]
        sizes = [tuple([size.of(shape) for size in update.sizes]) for update, shape in pairs]
        numbers = {values: number for number, values in enumerate(dict.fromkeys(sizes))}
        grids = tuple([update.grid(shape) for update, shape in pairs])
        update, shape = pairs[0]
        parts.append(Part(update, rows, shape, grids, list(numbers), array("i", map(numbers.get, sizes))))  # type: ignore[arg-type]
    return parts


class Piece(NamedTuple):
    """A part of a bucket whose update takes several launches, or other ranks."""

    bucket: Bucket
    part: Part

    @property
    def groups(self) -> tuple[Any, ...]:
        return self.bucket.placement.groups if self.bucket.placement else ()

    @property
    def runs(self) -> tuple[Run | Between | Total, ...]:
        return self.part.update.sharded_runs if self.groups else self.part.update.runs

    @property
    def shares_scratch(self) -> bool:
        """Whether it holds whole tensors for torch's ops, in scratch memory that other pieces reuse."""
        update = self.part.update
        has_scratch = update.needs_torch and _has_whole_values(update)
        return has_scratch and _can_share_scratch(update, self.bucket.placement)

    @property
    def kind(self) -> tuple[Any, ...]:
        """A key that is equal for pieces that can share launches, and the same on every rank."""
        runs = [run.key if isinstance(run, Run) else type(run) for run in self.runs]
        return self.bucket.device, self.groups, self.shares_scratch, *runs


def _has_whole_values(update: StagedUpdate) -> bool:
    return bool(update.state) or any(
        v.extent is Extent.ELEMENT for v in update.values[len(update.key.dtypes) :]
    )


def _can_share_scratch(update: StagedUpdate, placement: Any) -> bool:
    """Whether a batch no longer needs its per-element values when it first waits for a total."""
    if not update.totals:
        return True
    later = list(itertools.dropwhile(lambda run: not isinstance(run, Total), update.runs))
    if placement is not None or any(isinstance(run, Between) for run in later):
        return False
    values = [value for run in later if isinstance(run, Run) for value in run.values]
    values += [update.torch_inputs[new] for _, new in update.state.values() if new in update.torch_inputs]
    return all(v < len(update.key.dtypes) or update.values[v].extent is not Extent.ELEMENT for v in values)


def rows_of(bucket: Bucket, part: Part) -> Bucket:
    """A part's rows as a bucket, with the update's `sizes` appended to each set of scalars."""
    rows = bucket if len(part.rows) == len(bucket.sizes) else bucket.only(part.rows)
    if not part.update.sizes:
        return rows
    sets, set_of_row = rows.scalar_sets, part.sizes_of_row
    if len(sets) == 1:
        return rows.with_scalars([sets[0] + sizes for sizes in part.sizes], set_of_row)
    pairs = list(zip(rows.set_of_row, set_of_row, strict=True))
    numbers = {pair: number for number, pair in enumerate(dict.fromkeys(pairs))}
    joined: list[tuple[Scalar, ...]] = [sets[index] + part.sizes[sizes] for index, sizes in numbers]
    return rows.with_scalars(joined, array("i", map(numbers.__getitem__, pairs)))


def bucket_of(run: Run, rows: Bucket, grids: tuple[Grid, ...], stacks: dict[int, Tensor]) -> Bucket:
    """The bucket for one run of stages. Each operand comes from `stacks`, or else is a column of `rows`."""
    bucket = Bucket(run.key, rows.device, [], rows.sizes, rows.scalar_sets, rows.set_of_row, rows.copied)
    bucket.grids, bucket.advance, bucket.cells, count = grids, rows.advance, rows.cells, len(grids)
    if rows.columns:
        bucket.columns = [list(stacks[v]) if v in stacks else rows.columns[v] for v in run.values]
    bucket.addresses = array("Q")
    for value in run.values if rows.device.type != "meta" else ():
        is_stack = value in stacks
        bucket.addresses += (
            stack_addresses(stacks[value])
            if is_stack
            else rows.addresses[value * count : (value + 1) * count]
        )
    return bucket
