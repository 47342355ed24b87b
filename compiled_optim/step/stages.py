"""Runs buckets whose update has stages: each stage's kernel, then the work on what it has reduced.

The rows of such a bucket have one shape, so each small value is a stack with an entry per row. On DTensors,
every rank holds small values whole.
"""

import math
from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from compiled_optim._torch.tracing import no_autocast
from compiled_optim.ir.kernel import KernelKey
from compiled_optim.ir.stages import Extent
from compiled_optim.passes.analysis.nodes import value_of
from compiled_optim.passes.kernel.split_stages import Between, Stage, split_stages
from compiled_optim.step.placement import reduce_together
from compiled_optim.targets.base import Bucket, Launch, Target
from compiled_optim.targets.coefficients import coefficient_vectors

# Work on whole tensors takes this many elements at a time on each rank, or one larger tensor.
BATCH_ELEMENTS = 1 << 24
# glibc takes a result of over 32 MiB from the system each time, page by page.
CPU_BATCH_ELEMENTS = 1 << 22
# Each replica holds a whole batch, so a batch does not grow with their number beyond this.
_MOST_REPLICAS = 8

Prepare = Callable[[Bucket], tuple[Target, Launch]]
# It yields what must be reduced over the ranks before it can go on.
_Steps = Generator[list[tuple[str, Tensor, tuple[Any, ...]]], None, None]


def needs_row_major(key: KernelKey, device: torch.device) -> bool:
    """Whether it matters where in its tensor an element is."""
    return bool(key.blocked) or (key.shape is not None and split_stages(key, device).needs_row_major)


class StagedLaunches:
    """One step's buckets with stages. `add` compiles, and only `run` writes."""

    def __init__(self, prepare: Prepare) -> None:
        self._prepare = prepare
        self._together: list[_Batch] = []
        self._in_turn: list[_Batch] = []
        self._scratch: dict[tuple[Any, ...], Tensor] = {}

    def add(self, bucket: Bucket) -> tuple[Target | None, Launch]:
        """The target of its last kernel, and a launch that only returns the update's results after `run`."""
        kernel, count = split_stages(bucket.key, bucket.device), len(bucket.sizes)
        if kernel.takes_whole_tensors:
            workers = bucket.placement.workers.size() if bucket.placement else 1
            workers = (
                workers if bucket.placement and bucket.placement.groups else min(workers, _MOST_REPLICAS)
            )
            elements = CPU_BATCH_ELEMENTS if bucket.device.type == "cpu" else BATCH_ELEMENTS
            most = workers * max(1, elements // math.prod(bucket.key.shape or ()))
            cuts = [bucket.only(range(count)[start : start + most]) for start in range(0, count, most)]
            self._in_turn += (batches := [_Batch(cut, self._prepare, self._reserve) for cut in cuts])
        else:
            self._together += (batches := [_Batch(bucket, self._prepare, self._reserve)])
        target, last = batches[0].launches[-1] if batches[0].launches else (None, Launch(list))
        route = f"{len(kernel.stages)} stage{'s' * (len(kernel.stages) > 1)}"
        return target, Launch(lambda: torch.cat([own.results for own in batches]), last.kernel, route=route)

    def _reserve(self, slot: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Batches that run in turn share their memory. Its size doubles, so all of it stays bounded."""
        size, known = math.prod(shape), self._scratch.get((slot, dtype, device))
        if known is None or len(known) < size:
            length = max(size, 0 if known is None else 2 * len(known))
            known = self._scratch[slot, dtype, device] = torch.empty(length, dtype=dtype, device=device)
        return known[:size].view(shape)

    def run(self) -> None:
        for batches in filter(None, [self._together, *([batch] for batch in self._in_turn)]):
            running = [batch.steps() for batch in batches]
            with no_autocast():
                while requests := [own for steps in running if (own := next(steps, None)) is not None]:
                    reduce_together(request for own in requests for request in own)


class _Batch:
    def __init__(self, bucket: Bucket, prepare: Prepare, reserve: Callable[..., Tensor]) -> None:
        self._bucket, self._kernel = bucket, split_stages(bucket.key, bucket.device)
        self._count, self._placement = len(bucket.sizes), bucket.placement
        self._shape = bucket.key.shape or ()
        self._local = tuple(bucket.columns[0][0].shape) if self._placement else self._shape
        self._values: dict[Node, Tensor] = {}
        # Values of which this rank has only its own part.
        self._parts: dict[Node, Tensor] = {}
        # For each stage, its kernel's `given`, `kept` and `broadcast` operands.
        self._buffers = [self._allocate(stage, reserve) for stage in self._kernel.stages]
        pairs = zip(self._kernel.stages, self._buffers, strict=True)
        # A rank with empty parts still takes part in the collectives.
        self.launches = [prepare(self._bucket_of(*pair)) for pair in pairs if bucket.sizes[0]]
        self.results = torch.empty(0)

    def _allocate(self, stage: Stage, reserve: Callable[..., Tensor]) -> tuple[list[Tensor], ...]:
        kernel, where = self._kernel, (self._kernel.dtype, self._bucket.device)
        slots = [node for own in kernel.stages for node in (*own.given, *own.kept)]
        given, kept = (
            [reserve(slots.index(node), (self._count, *self._local), *where) for node in nodes]
            for nodes in (stage.given, stage.kept)
        )
        shapes = [(self._count, *kernel.shape_of(extent, self._local)) for extent in stage.key.broadcast]
        return given, kept, [torch.empty(shape, dtype=where[0], device=where[1]) for shape in shapes]

    def _bucket_of(self, stage: Stage, buffers: tuple[list[Tensor], ...]) -> Bucket:
        bucket, (given, kept, broadcast), grid = self._bucket, buffers, self._kernel.grid(self._local)
        columns = [bucket.columns[index] for index in self._kernel.operands]
        columns += [list(stack.view(self._count, *columns[0][0].shape)) for stack in (*given, *kept)]
        extents = zip(broadcast, stage.key.broadcast, strict=True)
        stacks = [stack.view(self._count, *grid.shape_of(extent)) for stack, extent in extents]
        rows = bucket.sizes, bucket.scalar_sets, bucket.set_of_row
        return Bucket(stage.key, bucket.device, columns, *rows, grid=grid, broadcast=stacks)

    def steps(self) -> _Steps:
        kernel, bucket, values = self._kernel, self._bucket, self._values
        self._load()
        self._work(kernel.before)
        for index, (stage, (given, kept, broadcast)) in enumerate(
            zip(kernel.stages, self._buffers, strict=True)
        ):
            for node, buffer in zip((*stage.given, *stage.broadcast), (*given, *broadcast), strict=True):
                buffer.copy_(self._own_part(node))
            partial = self.launches[index][1].run() if self.launches else None
            if self._is_shared_out(stage):
                self._work_in_turns(stage, kept)
                continue
            requests = []
            ops = [*stage.key.reductions, *[("sum", Extent.ELEMENT)] * len(kept)]
            found = [*(partial or [None] * len(stage.reduced)), *kept]
            for node, (op, extent), own in zip((*stage.reduced, *stage.kept), ops, found, strict=True):
                values[node] = self._in_whole(own, op, extent)
                if self._placement and self._placement.groups:
                    requests.append((op, values[node], self._placement.groups))
            yield requests
            values.update({node: values[node].to(value_of(node).dtype) for node in stage.kept})
            self._work(stage.after)
        for index, node in kernel.writes.items():
            column = bucket.columns[index]
            torch._foreach_copy_(column, values[node].reshape(self._count, *column[0].shape).unbind())
        if kernel.results:
            self.results = torch.stack([values[node] for node in kernel.results], 1)
        values.clear()
        self._parts.clear()

    def _load(self) -> None:
        """The coefficients and the small state."""
        kernel, bucket = self._kernel, self._bucket
        sets = bucket.scalar_sets
        rows = sets if len(sets) == 1 else [sets[index] for index in bucket.set_of_row]
        if kernel.coefficients:
            found = coefficient_vectors(kernel.prologue, rows, kernel.dtype, bucket.device)
            for node, vector in zip(kernel.coefficients, found, strict=True):
                is_mask = value_of(node).dtype == torch.bool
                self._values[node] = (vector != 0 if is_mask else vector).expand(self._count)
        for index, node in kernel.small.items():
            self._values[node] = torch.stack(bucket.columns[index]).view(self._count, *value_of(node).shape)

    def _work(self, work: Between) -> None:
        if work.outputs:
            inputs = [self._values[node] for node in work.inputs]
            self._values.update(zip(work.outputs, self._over_rows(work, inputs, self._count), strict=True))

    def _over_rows(self, work: Between, inputs: list[Tensor], count: int) -> Sequence[Tensor]:
        if not count:
            return [inputs[0].new_empty(0, *value_of(node).shape) for node in work.outputs]
        if not inputs:
            return [value.expand(count, *value.shape) for value in work.function()]
        return torch.vmap(work.function)(*inputs)

    def _own_part(self, node: Node) -> Tensor:
        if node in self._parts:
            return self._parts[node]
        stack = self._values[node]
        stack = stack.reshape(self._count, *[1] * (1 + len(self._shape) - stack.dim()), *stack.shape[1:])
        return self._placement.own(stack) if self._placement else stack

    def _in_whole(self, partial: Tensor | None, op: str, extent: Extent) -> Tensor:
        """A kernel's result in its place among the other ranks', which are left at the op's identity."""
        shape = self._count, *self._kernel.shape_of(extent, self._shape)
        if self._placement is None or not self._placement.groups:
            return partial.reshape(shape)  # type: ignore[union-attr]
        identity, device = 0.0 if op == "sum" else -math.inf, self._bucket.device
        whole = torch.full(shape, identity, dtype=self._kernel.dtype, device=device)
        if partial is not None and self.launches:
            own = self._placement.own(whole)
            own.copy_(partial.reshape(own.shape))
        return whole

    def _is_shared_out(self, stage: Stage) -> bool:
        """Whether the work after a stage only turns whole tensors into others for the last kernel."""
        last = self._kernel.stages[-1]
        only_for_last = set(stage.after.outputs) <= set(last.given) - set(last.after.inputs)
        is_alone = stage is not last and not stage.reduced and not self._kernel.writes
        return (
            bool(self._placement and stage.kept)
            and len(self._kernel.stages) == 2
            and is_alone
            and only_for_last
        )

    def _work_in_turns(self, stage: Stage, kept: list[Tensor]) -> None:
        """Each tensor is put together, and worked on, by one rank."""
        placement, work = self._placement, stage.after
        turn = placement.turn(self._count)
        whole = {
            node: placement.to_workers(parts, self._shape).to(value_of(node).dtype)
            for node, parts in zip(stage.kept, kept, strict=True)
        }
        inputs = [whole[node] if node in whole else self._values[node][turn] for node in work.inputs]
        for node, own in zip(
            work.outputs, self._over_rows(work, inputs, turn.stop - turn.start), strict=True
        ):
            own = own.to(self._kernel.dtype).reshape(len(own), *self._shape)
            self._parts[node] = placement.from_workers(own, self._count)
