"""From slices of an optimizer's groups to a `Plan`: check every tensor, and sort it into a bucket.

It works a column at a time, in `map` and comprehensions, since for small tensors this is most of a step.
"""

from collections.abc import Callable, Container, Sequence
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim._torch.dtensor import local_columns
from compiled_optim._torch.tensors import guard
from compiled_optim.ir import layout
from compiled_optim.ir.kernel import Advance, KernelKey, Row, Scalar
from compiled_optim.ir.spans import byte_span
from compiled_optim.ir.stages import Shape
from compiled_optim.state import shards
from compiled_optim.state.empty_master import holds_master
from compiled_optim.state.init import State
from compiled_optim.state.scalars import ScalarState, as_scalar, as_scalars, cell_type
from compiled_optim.state.spec import StateSpec
from compiled_optim.state.validate import is_new
from compiled_optim.step.formula import advance_of, kernel_key, needs_whole_tensors
from compiled_optim.step.overlap import ByteSpans, OverlapCheck
from compiled_optim.step.placement import Placement, placement_of
from compiled_optim.step.plan import Plan
from compiled_optim.step.recordable import require_recordable
from compiled_optim.step.scaling import GradScaling
from compiled_optim.step.selection import GroupSlice
from compiled_optim.step.stage_parts import is_one_launch, needs_row_major, spans_params
from compiled_optim.storage.storage import MASTER
from compiled_optim.targets.base import Bucket, Target
from compiled_optim.targets.device_graphs import is_recording


class _Layout(NamedTuple):
    """What is known about one parameter's tensors for as long as `matches` accepts them."""

    matches: Callable[..., bool]
    # An index into `Planner._bucket_keys`. None for an empty parameter, which has state but no work.
    bucket: int | None = None
    size: int = 0
    byte_spans: tuple[int, ...] = ()
    cell_types: tuple[Any, ...] = ()
    copied: bool = False
    # For a key that reduces: the weight's local shape, or its whole shape if the rule spans its shards.
    shape: Shape = ()


class CheckedRows(NamedTuple):
    # The weights, the gradients, and then a column for each key of the state.
    columns: list[list[Any]]
    layouts: list[_Layout]
    indices: Sequence[int]
    # 0.0 where the state is new, else 1.0.
    has_stepped: Sequence[float]

    def only(self, chosen: list[bool]) -> "CheckedRows":
        return CheckedRows(_only(chosen, *self.columns), *_only(chosen, *self[1:]))


_UNKNOWN = _Layout(lambda *tensors: False)
_NO_STATE: dict[str, Any] = {}


class Planner:
    """Makes plans. It caches layouts, confirms each on every step, and keeps no tensor alive."""

    def __init__(self) -> None:
        # Numbered, because hashing a key for each tensor is slow.
        self._bucket_keys: list[tuple[KernelKey, torch.device, bool, Advance | None, Placement | None]] = []
        self._layouts: dict[tuple[Any, ...], dict[int, _Layout]] = {}
        self._overlap = OverlapCheck()

    def prepare(
        self,
        slices: list[GroupSlice],
        scaling: GradScaling,
        target_for: Callable[[torch.device], Target],
        shared: Container[int] = (),
        has_stand_ins: bool = False,
    ) -> Plan:
        """Check everything and write nothing. `shared` has the `id` of weights whose memory overlaps.

        With `has_stand_ins`, the gradients only show a layout, and may share memory with anything.
        """
        if is_recording():
            require_recordable(slices, target_for)
        plan, byte_spans = Plan(scaling), ByteSpans()
        buckets: dict[int, Bucket] = {}
        for part in slices:
            target = target_for(part.params[0].device)
            scalars = as_scalars({**part.scalars, **scaling.scalars})
            rows = self.check(
                part, tuple(scalars), plan, shared, target_for if target.advances_scalars else None
            )
            if rows.layouts:
                self._sort(part, scalars, rows, plan, buckets, byte_spans)
        plan.buckets = list(buckets.values())
        for bucket in plan.buckets:
            if bucket.advance and min(bucket.cells) < layout.LARGEST_OFFSET:
                layout.refuse_freed(chain.from_iterable(bucket.cell_columns), bucket.cells)
        if not shared and (found := self._overlap.shared(byte_spans, not has_stand_ins)):
            return self.prepare(slices, scaling, target_for, found, has_stand_ins)
        return plan

    def check(
        self,
        part: GroupSlice,
        scalar_names: tuple[str, ...],
        plan: Plan,
        shared: Container[int] = (),
        target_for: Callable[[torch.device], Target] | None = None,
    ) -> CheckedRows:
        """The rows that a kernel can take. The plan gets the others, and any state that had to be made.

        With `target_for`, scalar state is left to the kernels of those targets that can advance it.
        """
        spec, params = part.spec, part.params
        target_for = target_for if spec.number_keys and spec.counts_on_device(part.options) else None
        case = spec, target_for is None, part.options.get("process_group"), *scalar_names
        known = self._layouts.setdefault(case, {})
        states = list(map(part.state.get, params, repeat(_NO_STATE)))
        columns, grads = _local_columns(part, states, plan)
        layouts = list(map(known.get, part.indices, repeat(_UNKNOWN)))
        rows = CheckedRows(columns, layouts, part.indices, has_stepped := [1.0] * len(params))
        fit = _unchanged(part, states, rows)

        # The rows that are new, or have changed since their layout was learnt.
        for index in () if all(fit) and not shared else range(len(params)):
            param, overlaps = params[index], id(shards.local(params[index])) in shared
            if fit[index] and not overlaps:
                continue
            state, row, reason = _checked_row(part, index, grads[index], scalar_names, overlaps)
            fit[index] = reason is None
            if reason is not None:
                plan.leftovers.append((part.only([index]), reason))
                continue
            if state is not states[index]:
                plan.new_state.append((part.state, param, state))
            has_stepped[index] = float(not is_new(spec, states[index]))
            numbers = tuple(map(state.__getitem__, spec.number_keys))
            for column, tensor in zip(columns, (*row, *numbers), strict=True):
                column[index] = tensor
            advances = target_for is not None and target_for(row[0].device).advances_scalars
            layouts[index] = known[part.indices[index]] = self._learn_layout(
                part, param, _key_of(spec, scalar_names, row), row, numbers, advances
            )
        return rows if all(fit) else rows.only(fit)

    def _learn_layout(
        self, part: GroupSlice, param: Tensor, key: KernelKey, row: Row, numbers: Row, may_advance: bool
    ) -> _Layout:
        shape, placement = tuple(row[0].shape), None
        if needs_whole_tensors(part.spec):
            shape, placement = (
                shards.whole_shape(param),
                placement_of(param, part.options.get("process_group")),
            )
        advances = may_advance and param.numel() > 0 and not placement and is_one_launch(key, shape)
        advance = _advance(key, row[0].device, numbers) if advances else None
        has_work = 0 not in shape if key.reduces else bool(row[0].numel())
        copied = has_work and not layout.is_uniform(row, key.unlike, needs_row_major(key, shape))
        # Stages exchange values between ranks, whose buckets must therefore hold the same rows.
        bucket_key = key, row[0].device, copied and placement is None, advance, placement
        if bucket_key not in self._bucket_keys:
            self._bucket_keys.append(bucket_key)
        return _Layout(
            guard((*row, *numbers)),
            self._bucket_keys.index(bucket_key) if has_work else None,
            row[0].numel(),
            tuple(map(byte_span, row)),
            tuple(map(cell_type, numbers)),
            copied,
            shape,
        )

    def _sort(
        self,
        part: GroupSlice,
        scalars: dict[str, Scalar],
        rows: CheckedRows,
        plan: Plan,
        buckets: dict[int, Bucket],
        byte_spans: ByteSpans,
    ) -> None:
        """Add each row to its bucket, with its scalars."""
        numbers = dict.fromkeys([row_layout.bucket for row_layout in rows.layouts])
        for number in numbers:
            chosen = (
                rows
                if len(numbers) == 1
                else rows.only([row_layout.bucket == number for row_layout in rows.layouts])
            )
            if number is None:
                _row_scalars(part, scalars, chosen, plan, False)
                continue
            if (bucket := buckets.get(number)) is None:
                bucket = buckets[number] = Bucket.empty(*self._bucket_keys[number])
            plan.add_group_state(part.holders, part.spec.rule, bucket, len(bucket.sizes))
            _, _, sizes, spans, _, copied, shapes = zip(*chosen.layouts, strict=True)
            by_row = _row_scalars(part, scalars, chosen, plan, bool(bucket.advance))
            bucket.add(chosen.columns, sizes, shapes, by_row, tuple(scalars.values()))
            bucket.copied |= any(copied)
            byte_spans.setdefault(bucket, []).extend(spans)


def _local_columns(part: GroupSlice, states: list[Any], plan: Plan) -> tuple[list[list[Any]], Sequence[Any]]:
    """Returns this rank's parts of the weights, gradients and state, and the redistributed gradients."""
    spec, params, grads = part.spec, part.params, part.grads
    columns = [list(params), list(grads), *([state.get(key) for state in states] for key in spec.keys)]
    if parts := local_columns(columns[: 2 + len(spec.storage.keys)]):
        plan.sharded += params
        columns[: len(parts)] = parts
    elif not set(map(type, params)).issubset(layout.PLAIN):
        plan.sharded += filter(shards.is_sharded, params)
        grads = columns[1] = list(map(shards.aligned, params, grads))
        width = 2 + len(spec.storage.tensor_keys)
        local_rows = map(shards.local_row, zip(*columns[:width], strict=True))
        columns[:width] = map(list, zip(*local_rows, strict=True))
    return columns, grads


def _unchanged(part: GroupSlice, states: list[Any], rows: CheckedRows) -> list[bool]:
    """For each row, whether its cached layout still holds."""
    if part.spec.storage.master is None and any(
        MASTER in state and holds_master(state, param)
        for state, param in zip(states, part.params, strict=True)
    ):
        return [False] * len(states)  # The weights have been cast, and their masters can go.
    pairs = zip(rows.layouts, zip(*rows.columns, strict=True), strict=True)
    return [cached.matches(*row) for cached, row in pairs]


def _checked_row(
    part: GroupSlice, index: int, grad: Tensor, scalar_names: tuple[str, ...], overlaps: bool
) -> tuple[State, Row, str | None]:
    """Check one parameter in full. Returns its state, its row, and why no kernel can take that or None."""
    spec, param = part.spec, part.params[index]
    part.check(param, grad)
    state = part.usable_state(param, part.indices[index])
    row = shards.local_row((param, grad, *map(state.get, spec.storage.tensor_keys)))
    reason = "tensors share memory" if overlaps else layout.why_unreachable(row)
    if needs_whole_tensors(spec):
        _require_reducible(part, param, _key_of(spec, scalar_names, row), reason)
    return state, row, reason


def _key_of(spec: StateSpec, scalar_names: tuple[str, ...], row: Row) -> KernelKey:
    return kernel_key(spec, scalar_names, tuple(map(layout.real_dtype, row)))


def _require_reducible(part: GroupSlice, param: Tensor, key: KernelKey, why_no_kernel: str | None) -> None:
    """Raise if a rule with reductions cannot update this parameter, neither in a kernel nor alone."""
    if param.is_complex():
        problem = "does not support complex parameters in a reduction"
    elif why_no_kernel and shards.is_sharded(param):
        problem = f"does not support a DTensor where {why_no_kernel} in a reduction"
    elif why_no_kernel and spans_params(key, [tuple(param.shape)]):
        problem = f"needs all parameters at once, but {why_no_kernel}"
    else:
        return
    raise RuntimeError(f"{part.describe(param)}: {part.spec.rule.name} {problem}")


def _advance(key: KernelKey, device: torch.device, cells: Row) -> Advance | None:
    """How a kernel on `device` advances this scalar state, or None if it cannot address all of it."""
    for cell in cells:
        is_plain = type(cell) is torch.Tensor and not cell.is_neg() and not layout.why_unreachable((cell,))
        if not is_plain or cell.device != device or cell.dtype not in (torch.float32, torch.float64):
            return None
    return advance_of(key, tuple([cell.dtype for cell in cells]))


def _row_scalars(
    part: GroupSlice, shared: dict[str, Scalar], rows: CheckedRows, plan: Plan, cells: bool
) -> list[tuple[Scalar, ...]]:
    """Each row's values of `StateSpec.row_scalars`. The plan learns how the scalar state will change.

    With `cells`, all of that state is left to the kernel.
    """
    spec, cell_types = part.spec, {row_layout.cell_types for row_layout in rows.layouts}
    state = {
        key: ScalarState(rows.columns[2 + spec.keys.index(key)], {types[index] for types in cell_types})
        for index, key in enumerate(() if cells else spec.number_keys)
    }
    taken: Sequence[Scalar] = rows.has_stepped
    if "step" in state:
        counts = state.pop("step")
        plan.counts.append(counts.count_step)
        taken = counts.values
    elif part.steps_taken is not None:
        taken = [as_scalar("step", part.steps_taken)] * len(taken)
    if spec.rule.number_keys and state:
        plan.advance_scalar_state(spec.rule, shared, taken, state)
    seeds = [map(float, rows.indices)] if spec.storage.stochastic else []
    unread = [[0.0] * len(taken)] * (len(spec.row_scalars) - 1 - len(state) - len(seeds))
    return list(zip(taken, *(number.values for number in state.values()), *unread, *seeds, strict=True))


def _only(chosen: list[bool], *columns: Sequence[Any]) -> list[list[Any]]:
    return [list(compress(column, chosen)) for column in columns]
