"""What happens to a batch of rows between two launches: torch's ops, and exchanges with other ranks."""

import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from compiled_optim.ir.stages import Extent, Result, Shape
from compiled_optim.passes.analysis.nodes import value_of
from compiled_optim.passes.kernel.staged_update import (
    Between,
    Run,
    Total,
    aligned,
    over_rows,
)
from compiled_optim.step.stage_parts import Piece, bucket_of, rows_of
from compiled_optim.targets.base import Bucket
from compiled_optim.targets.coefficients import coefficient_vectors


class Terms(NamedTuple):
    """A wave's terms of a total, as pairs of a stack of terms and the stack that receives the total."""

    pairs: list[tuple[Tensor, Tensor]]


Requests = list[tuple[str, Tensor, tuple[Any, ...]]]
# A wave's work. It pauses by yielding what must be reduced over the ranks, or summed over all tensors.
Steps = Generator[Requests | Terms, None, None]


def allocate(slot: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


class Batch:
    """Holds the values that a piece's rows pass between launches, and runs the work between those."""

    def __init__(self, piece: Piece, reserve: Callable[..., Tensor]) -> None:
        bucket, part = self.bucket, self.part = piece
        self.runs, self._groups = piece.runs, piece.groups
        self._update, self._rows = part.update, rows_of(bucket, part)
        self._count, self._placement, self._shape = len(part.rows), bucket.placement, part.shape
        update, device = part.update, bucket.device
        local = tuple([size for _, size in self._placement.part]) if self._groups else part.shape

        def stack(value: int, shape: Shape, make: Callable[..., Tensor]) -> Tensor:
            return make(
                value, (self._count, *update.shape_of(value, shape)), update.values[value].dtype, device
            )

        # The values that pass between launches. Per-element values hold only this rank's shard.
        self._stacks: dict[int, Tensor] = {}
        # By the index of a run on a shard: this rank's part of each smaller value that is sharded too.
        self._parts: dict[int, dict[int, Tensor]] = {}
        # The bucket for each run of stages. A run is missing if this rank's shard is empty.
        self.operands: dict[int, Bucket] = {}
        passed = [v for run in self.runs if isinstance(run, Run) for v in run.values]
        passed += [v for run in self.runs if isinstance(run, Total) for v in run]
        for value in (value for value in dict.fromkeys(passed) if value >= len(bucket.key.dtypes)):
            is_whole = self._is_whole(value)
            make = allocate if update.totals and not is_whole else reserve
            self._stacks[value] = stack(value, local if is_whole else part.shape, make)
        for index, run in enumerate(self.runs):
            if not isinstance(run, Run):
                continue
            grids = part.grids
            if self._groups and any(map(self._is_whole, run.values)):
                small = [value for value in run.values if value in self._stacks and not self._is_whole(value)]
                cut = [v for v in small if update.shape_of(v, local) != update.shape_of(v, part.shape)]
                self._parts[index] = {value: stack(value, local, allocate) for value in cut}
                grids = (update.grid(local),) * self._count
            if all(grids[0]):
                stacks = {**self._stacks, **self._parts.get(index, {})}
                self.operands[index] = bucket_of(run, self._rows, grids, stacks)
        # What torch's ops have worked out, by node.
        self._nodes: dict[Node, Tensor] = {}
        self.results: list[Tensor] = []
        self.updated: Sequence[int] = ()

    def _is_whole(self, value: int) -> bool:
        return self._update.values[value].extent is Extent.ELEMENT

    def terms(self, index: int) -> tuple[Tensor, Tensor]:
        total: Any = self.runs[index]
        return self._stacks[total.term], self._stacks[total.total]

    def finish(self) -> Steps:
        """Store the state that torch's ops have made, and keep the results."""
        update, columns = self._update, self._rows.columns
        written = {index: new for index, (_, new) in update.state.items() if new is not None}
        yield from self._fetch([*written.values(), *update.outputs])
        for index, node in written.items():
            new = self._nodes[node]
            torch._foreach_copy_(columns[index], new.reshape(self._count, *columns[index][0].shape).unbind())
        self.results = [self._nodes[node].reshape(self._count).clone() for node in update.outputs]
        self._nodes.clear()
        self.updated = self._rows.addresses[: self._count] if self._rows.device.type != "meta" else ()

    def load(self) -> None:
        """Load the coefficients and the state that torch's ops read."""
        update, bucket = self._update, self._rows
        if update.prologue is not None:
            sets = bucket.scalar_sets
            rows = sets if len(sets) == 1 else [sets[index] for index in bucket.set_of_row]
            found = coefficient_vectors(update.prologue, rows, update.dtype, bucket.device)
            for node, vector in zip(update.coefficients, found, strict=True):
                is_mask = value_of(node).dtype == torch.bool
                self._nodes[node] = (vector != 0 if is_mask else vector).expand(self._count)
        for index, (node, _) in update.state.items():
            self._nodes[node] = torch.stack(bucket.columns[index])

    def _reductions(self, index: int) -> dict[int, Result]:
        run: Any = self.runs[index]
        (stage,) = run.key.formula.stages
        return {run.values[result.value]: result for result in stage.results if result.op != "store"}

    def before_launch(self, index: int) -> None:
        """Before a stage on a shard: copy in this rank's part of each smaller value, and clear results."""
        if (parts := self._parts.get(index)) is None:
            return
        results = self._reductions(index)
        for value in parts.keys() - results.keys():
            parts[value].copy_(self._placement.local_part(self._stacks[value]))
        for value, result in results.items():
            if value in parts or index not in self.operands:
                self._stacks[value].fill_(result.identity)

    def after_launch(self, index: int) -> Requests | None:
        """After a stage on a shard: returns its partial results, which must be reduced over the ranks."""
        if (parts := self._parts.get(index)) is None:
            return None
        results = self._reductions(index)
        for value in results.keys() & parts.keys() if index in self.operands else ():
            self._placement.local_part(self._stacks[value]).copy_(parts[value])
        return [(result.op, self._stacks[value], self._groups) for value, result in results.items()]

    def _fetch(self, nodes: list[Node]) -> Steps:
        """Make stages' results available to torch's ops, gathering those that are sharded."""
        slots = {node: self._update.torch_inputs[node] for node in nodes if node not in self._nodes}
        stacks = {value: self._stacks[value] for value in slots.values()}
        gathered = list(filter(self._is_whole, stacks)) if self._groups else []
        for value in gathered:
            whole = stacks[value].new_zeros(self._count, *self._shape)
            if stacks[value].numel():
                self._placement.local_part(whole).copy_(stacks[value])
            stacks[value] = whole
        if gathered:
            yield [("sum", stacks[value], self._groups) for value in gathered]
        self._nodes.update({node: self._update.as_node(stacks[value], node) for node, value in slots.items()})

    def between(self, work: Between) -> Steps:
        if self._is_split_among_ranks(work):
            return self._run_split_among_ranks(work)
        yield from self._fetch(work.inputs)
        outputs = self._over_rows(work, [self._nodes[node] for node in work.inputs], self._count)
        if self._update.totals:  # An output may be a view of memory that the next batch takes over.
            outputs = [output.clone() for output in outputs]
        self._nodes.update(zip(work.outputs, outputs, strict=True))
        for node, value in work.gives.items():
            stack = aligned(self._nodes[node], len(self._shape))
            self._stacks[value].copy_(
                self._placement.local_part(stack) if self._groups and self._is_whole(value) else stack
            )

    def _over_rows(self, work: Between, inputs: list[Tensor], count: int) -> Sequence[Tensor]:
        return over_rows(work, inputs, count, self._rows.device, self._update.dtype)

    def _is_split_among_ranks(self, work: Between) -> bool:
        """Whether each rank can run `work` on a share of the tensors.

        It must be the update's only work for torch, and read whole tensors and no state.
        """
        update = self._update
        is_alone = sum(isinstance(run, Between) for run in self.runs) == 1
        if not (self._placement and is_alone and update.torch_inputs) or update.state or update.outputs:
            return False
        fills = all(
            value_of(node).numel() == math.prod(update.shape_of(value, self._shape))
            for node, value in work.gives.items()
        )
        return fills and any(map(self._is_whole, update.torch_inputs.values()))

    def _run_split_among_ranks(self, work: Between) -> None:
        """Gather each tensor on one rank, run `work` there, and send the results back."""
        placement, slots = self._placement, self._update.torch_inputs
        share = placement.share(self._count)
        # Every rank has all of a smaller value.
        whole = {
            v: placement.to_workers(self._stacks[v], self._shape)
            if self._is_whole(v)
            else self._stacks[v][share]
            for v in dict.fromkeys(slots.values())
        }
        inputs = [
            self._update.as_node(whole[slots[n]], n) if n in slots else self._nodes[n][share]
            for n in work.inputs
        ]
        outputs = dict(
            zip(work.outputs, self._over_rows(work, inputs, share.stop - share.start), strict=True)
        )
        for node, value in work.gives.items():
            stack = outputs[node].to(self._stacks[value].dtype)
            stack = stack.reshape(len(stack), *self._update.shape_of(value, self._shape))
            send = placement.from_workers if self._is_whole(value) else placement.to_all
            self._stacks[value].copy_(send(stack, self._count))
