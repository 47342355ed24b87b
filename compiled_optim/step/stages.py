"""Runs buckets whose update has stages.

Most need one launch for all their shapes. Where torch's ops or other ranks have a part, the rows are sorted
by shape, and each value is a stack with an entry per row. On DTensors, every rank holds small values whole.
"""

import functools
import itertools
import math
from array import array
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from compiled_optim._torch.tracing import no_autocast
from compiled_optim.ir.kernel import KernelKey, Scalar
from compiled_optim.ir.stages import Extent, Grid, Result, Shape
from compiled_optim.passes.analysis.nodes import is_scalar, value_of
from compiled_optim.passes.kernel.split_stages import split_stages
from compiled_optim.passes.kernel.stage_formula import ordered_sum, stages_of
from compiled_optim.passes.kernel.staged_update import Between, Decisions, Run, StagedUpdate, Total, on_device
from compiled_optim.step.placement import reduce_together
from compiled_optim.targets.base import Bucket, Launch, Target, stack_addresses
from compiled_optim.targets.coefficients import coefficient_vectors

# Work on whole tensors takes this many elements at a time on each rank, or one larger tensor.
BATCH_ELEMENTS = 1 << 24
# glibc takes a result of over 32 MiB from the system each time, page by page.
CPU_BATCH_ELEMENTS = 1 << 22
# Each replica holds a whole batch, so a batch does not grow with their number beyond this.
_MOST_REPLICAS = 8

Prepare = Callable[[Bucket], tuple[Target, Launch]]


class _Terms(NamedTuple):
    """A stack to be summed over all batches, and the stack that receives the sum."""

    terms: Tensor
    total: Tensor


# It yields what must be reduced over the ranks, or over all tensors, before it can go on.
_Steps = Generator[list[tuple[str, Tensor, tuple[Any, ...]]] | _Terms, None, None]


def needs_row_major(key: KernelKey, shape: Shape) -> bool:
    """Whether it matters where in its tensor an element is."""
    return bool(key.blocked) or (key.reduces and split_stages(key, shape).needs_row_major)


def is_one_launch(key: KernelKey, shape: Shape) -> bool:
    """Only then can a target advance the counts, which anything after it would read too late."""
    return not key.reduces or _is_one_launch(split_stages(key, shape))


def spans_params(key: KernelKey, shapes: Iterable[Shape]) -> bool:
    """Whether an update sums over all parameters, or returns state for their group."""
    updates = [split_stages(key, shape) for shape in set(shapes) if key.reduces and 0 not in shape]
    return any(update.totals or update.outputs for update in updates)


def _is_one_launch(update: StagedUpdate) -> bool:
    return len(update.runs) == 1 and not (update.needs_torch or update.outputs)


class _Part(NamedTuple):
    """Rows of a bucket that take the same launches."""

    update: StagedUpdate
    rows: Sequence[int]
    # The first row's. It is every row's, unless the update has only numbers between its launches.
    shape: Shape
    grids: tuple[Grid, ...]
    # The distinct values of the update's `sizes`, and each row's among them.
    sizes: list[tuple[float, ...]]
    sizes_of_row: "array[int]"

    def cut(self, rows: slice) -> "_Part":
        return self._replace(
            rows=self.rows[rows], grids=self.grids[rows], sizes_of_row=self.sizes_of_row[rows]
        )


def _parts_of(bucket: Bucket) -> list[_Part]:
    """Where the host knows the counts, work that this step does not need is left out."""
    key, shapes = bucket.key, tuple(bucket.shapes)
    parts = _parts(key, shapes)
    if bucket.advance or all(part.update.conditions is None for part in parts):
        return parts
    decide = functools.cache(lambda shape, index: split_stages(key, shape).decide(bucket.scalar_sets[index]))
    return _parts(key, shapes, tuple(map(decide, shapes, bucket.set_of_row)))


@functools.lru_cache(256)
def _parts(key: KernelKey, shapes: tuple[Shape, ...], decisions: tuple[Decisions, ...] = ()) -> list[_Part]:
    cases = list(zip(shapes, decisions or [None] * len(shapes), strict=True))
    alike: dict[Any, list[int]] = {}
    rows_of = {}
    for case in dict.fromkeys(cases):
        update = split_stages(key, *case)
        stacked = {
            v for run in update.runs if isinstance(run, Run) for v in run.values if v >= len(key.dtypes)
        }
        is_ragged = not update.needs_torch and all(update.values[v].extent is Extent.TENSOR for v in stacked)
        returned = (
            None if update.prologue is None else update.prologue.code,
            *map(update.kept.get, update.outputs),
        )
        kind = (update.runs, returned) if is_ragged else case
        rows_of[case] = alike.setdefault(kind, [])
    for row, case in enumerate(cases):
        rows_of[case].append(row)
    parts = []
    for rows in alike.values():
        pairs = [(split_stages(key, *cases[row]), shapes[row]) for row in rows]
        sizes = [tuple([size.of(shape) for size in update.sizes]) for update, shape in pairs]
        numbers = {values: number for number, values in enumerate(dict.fromkeys(sizes))}
        grids = tuple([update.grid(shape) for update, shape in pairs])
        update, shape = pairs[0]
        parts.append(_Part(update, rows, shape, grids, list(numbers), array("i", map(numbers.get, sizes))))  # type: ignore[arg-type]
    return parts


class StagedLaunches:
    """One step's buckets with stages. `add` compiles, and only `run` writes."""

    def __init__(self, prepare: Prepare) -> None:
        self._prepare = prepare
        self._alone: list[Launch] = []
        self._together: list[_Batch] = []
        self._in_turn: list[_Batch] = []
        self._scratch: dict[tuple[Any, ...], Tensor] = {}

    def add(self, bucket: Bucket) -> tuple[Target | None, Launch]:
        """The target of its last kernel, and a launch that only returns the update's results after `run`.

        There is a vector for each result, with an element for each row.
        """
        parts, batches = _parts_of(bucket), list[_Batch]()
        launches: list[tuple[Target | None, Launch]] = [(None, Launch(list))]
        for part in parts:
            update, placement = part.update, bucket.placement
            if _is_one_launch(update) and not (placement and placement.groups):
                rows = _rows_of(bucket, part)
                launches.append(self._prepare(_bucket_of(update.runs[0], rows, part.grids, {})))  # type: ignore[arg-type]
                self._alone.append(launches[-1][1])
            elif update.needs_torch and _has_whole_values(update) and _can_take_turns(update, placement):
                most = _batch_size(bucket, part.shape)
                cuts = [part.cut(slice(start, start + most)) for start in range(0, len(part.rows), most)]
                batches += [_Batch(bucket, cut, self._prepare, self._reserve) for cut in cuts]
                (self._together if update.totals else self._in_turn).extend(batches[-len(cuts) :])
            else:
                batches.append(_Batch(bucket, part, self._prepare, _allocate))
                self._together.append(batches[-1])
        if len({batch.part.update.totals for batch in self._together} - {0}) > 1:
            raise RuntimeError(f"{bucket.key} must take the same totals for every parameter, in every group")
        launches += [launch for batch in batches for launch in batch.launches.values()]

        def results() -> list[Tensor]:
            rows = [row for batch in batches for row in batch.part.rows]
            vectors = [
                torch.cat(stacks) for stacks in zip(*(batch.results for batch in batches), strict=True)
            ]
            if rows == sorted(rows):
                return vectors
            places = sorted(range(len(rows)), key=rows.__getitem__)
            return [torch.stack([vector[place] for place in places]) for vector in vectors]

        route = " or ".join(dict.fromkeys(part.update.route for part in parts))
        return launches[-1][0], Launch(results, launches[-1][1].kernel, route=route)

    def _reserve(self, slot: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Batches that run in turn share their memory. Its size doubles, so all of it stays bounded."""
        size, known = math.prod(shape), self._scratch.get((slot, dtype, device))
        if known is None or len(known) < size:
            length = max(size, 0 if known is None else 2 * len(known))
            known = self._scratch[slot, dtype, device] = torch.empty(length, dtype=dtype, device=device)
        return known[:size].view(shape)

    def run(self) -> None:
        """torch's ops come first, the largest first, so that a lack of memory shows before a write."""
        in_turn = sorted(self._in_turn, key=lambda batch: -len(batch.part.rows) * math.prod(batch.part.shape))
        for batches in filter(None, [*([batch] for batch in in_turn), self._together]):
            with no_autocast():
                _in_lockstep([batch.steps() for batch in batches])
        for launch in self._alone:
            launch.run()

    def updated(self) -> set[int]:
        """The addresses of the weights that took their step before one of torch's ops raised in `run`."""
        return {address for batch in (*self._in_turn, *self._together) for address in batch.updated}


def _allocate(slot: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def _has_whole_values(update: StagedUpdate) -> bool:
    return bool(update.state) or any(
        v.extent is Extent.ELEMENT for v in update.values[len(update.key.dtypes) :]
    )


def _can_take_turns(update: StagedUpdate, placement: Any) -> bool:
    """Whether a batch is done with its whole values before it first waits for the others, at a total."""
    if not update.totals:
        return True
    later = list(itertools.dropwhile(lambda run: not isinstance(run, Total), update.runs))
    if placement is not None or any(isinstance(run, Between) for run in later):
        return False
    values = [value for run in later if isinstance(run, Run) for value in run.values]
    values += [update.kept[new] for _, new in update.state.values() if new in update.kept]
    return all(v < len(update.key.dtypes) or update.values[v].extent is not Extent.ELEMENT for v in values)


def _batch_size(bucket: Bucket, shape: Shape) -> int:
    workers = bucket.placement.workers.size() if bucket.placement else 1
    workers = workers if bucket.placement and bucket.placement.groups else min(workers, _MOST_REPLICAS)
    elements = CPU_BATCH_ELEMENTS if bucket.device.type == "cpu" else BATCH_ELEMENTS
    return workers * max(1, elements // math.prod(shape))


def _in_lockstep(running: list[_Steps]) -> None:
    """Those that have come to a sum over all tensors wait there for the rest."""
    waiting: dict[_Steps, _Terms] = {}
    while running:
        requests = {steps: request for steps in running if (request := next(steps, None)) is not None}
        waiting.update({steps: terms for steps, terms in requests.items() if isinstance(terms, _Terms)})
        running = [steps for steps in requests if steps not in waiting]
        reduce_together(request for steps in running for request in requests[steps])  # type: ignore[misc]
        if waiting and not running:
            stacks = [request.terms.view(-1) for request in waiting.values()]
            terms = torch.cat([stack.to(stacks[0].device) for stack in stacks])
            total = ordered_sum(terms) if terms.is_cpu else terms.sum()
            for request in waiting.values():
                request.total.copy_(total)
            running, waiting = list(waiting), {}


def _rows_of(bucket: Bucket, part: _Part) -> Bucket:
    """A part's rows, whose sets of scalars end in their sizes."""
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


def _bucket_of(run: Run, rows: Bucket, grids: tuple[Grid, ...], stacks: dict[int, Tensor]) -> Bucket:
    """A run's operands are columns of `rows`, or else `stacks`."""
    bucket = Bucket(run.key, rows.device, [], rows.sizes, rows.scalar_sets, rows.set_of_row, rows.staged)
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


class _Batch:
    """Rows that take several launches, with torch's ops or collectives between them."""

    def __init__(self, bucket: Bucket, part: _Part, prepare: Prepare, reserve: Callable[..., Tensor]) -> None:
        self.part, self._update, self._bucket = part, part.update, _rows_of(bucket, part)
        self._count, self._placement, self._shape = len(part.rows), bucket.placement, part.shape
        self._groups = self._placement.groups if self._placement else ()
        update, device = part.update, bucket.device
        self._runs = update.sharded_runs if self._groups else update.runs
        local = tuple([size for _, size in self._placement.part]) if self._groups else part.shape

        def stack(value: int, shape: Shape, make: Callable[..., Tensor]) -> Tensor:
            return make(
                value, (self._count, *update.shape_of(value, shape)), update.values[value].dtype, device
            )

        # The values that pass between launches. Of those with an element for each, only this rank's part.
        self._stacks: dict[int, Tensor] = {}
        # For stages that see a part of the grid: that part of each smaller value.
        self._parts: dict[int, dict[int, Tensor]] = {}
        self.launches: dict[int, tuple[Target, Launch]] = {}
        passed = [v for run in self._runs if isinstance(run, Run) for v in run.values]
        passed += [v for run in self._runs if isinstance(run, Total) for v in run]
        for value in (value for value in dict.fromkeys(passed) if value >= len(bucket.key.dtypes)):
            is_whole = self._is_whole(value)
            make = _allocate if update.totals and not is_whole else reserve
            self._stacks[value] = stack(value, local if is_whole else part.shape, make)
        for index, run in enumerate(self._runs):
            if not isinstance(run, Run):
                continue
            grids = part.grids
            if self._groups and any(map(self._is_whole, run.values)):
                small = [value for value in run.values if value in self._stacks and not self._is_whole(value)]
                self._parts[index] = {value: stack(value, local, _allocate) for value in small}
                grids = (update.grid(local),) * self._count
            # A rank with empty parts still takes part in the collectives.
            if all(grids[0]):
                stacks = {**self._stacks, **self._parts.get(index, {})}
                self.launches[index] = prepare(_bucket_of(run, self._bucket, grids, stacks))
        # What torch's ops have worked out, by node.
        self._nodes: dict[Node, Tensor] = {}
        self.results: list[Tensor] = []
        self.updated: Sequence[int] = ()

    def _is_whole(self, value: int) -> bool:
        return self._update.values[value].extent is Extent.ELEMENT

    def steps(self) -> _Steps:
        update, columns = self._update, self._bucket.columns
        self._load()
        for index, run in enumerate(self._runs):
            if isinstance(run, Total):
                yield _Terms(self._stacks[run.term], self._stacks[run.total])
            elif isinstance(run, Between):
                yield from self._between(run)
            elif index in self._parts:
                yield from self._on_part(index, run)
            else:
                self.launches[index][1].run()
        written = {index: new for index, (_, new) in update.state.items() if new is not None}
        yield from self._fetch([*written.values(), *update.outputs])
        for index, node in written.items():
            new = self._nodes[node]
            torch._foreach_copy_(columns[index], new.reshape(self._count, *columns[index][0].shape).unbind())
        self.results = [self._nodes[node].reshape(self._count).clone() for node in update.outputs]
        self._nodes.clear()
        self.updated = self._bucket.addresses[: self._count] if self._bucket.device.type != "meta" else ()

    def _load(self) -> None:
        """The coefficients and the state that torch's ops read."""
        update, bucket = self._update, self._bucket
        if update.prologue is not None:
            sets = bucket.scalar_sets
            rows = sets if len(sets) == 1 else [sets[index] for index in bucket.set_of_row]
            found = coefficient_vectors(update.prologue, rows, update.dtype, bucket.device)
            for node, vector in zip(update.coefficients, found, strict=True):
                is_mask = value_of(node).dtype == torch.bool
                self._nodes[node] = (vector != 0 if is_mask else vector).expand(self._count)
        for index, (node, _) in update.state.items():
            self._nodes[node] = torch.stack(bucket.columns[index])

    def _on_part(self, index: int, run: Run) -> _Steps:
        """A stage on this rank's part. Its reductions are then finished over the ranks."""
        (stage,) = stages_of(run.key).stages  # type: ignore[union-attr]
        results = {run.values[value]: Result(op, value) for op, value in stage.results if op != "store"}
        for value, part in self._parts[index].items():
            if value not in results:
                part.copy_(self._placement.own(self._stacks[value]))
        for value, result in results.items():
            self._stacks[value].fill_(result.identity)
        if index in self.launches:
            self.launches[index][1].run()
            for value in results:
                self._placement.own(self._stacks[value]).copy_(self._parts[index][value])
        yield [(result.op, self._stacks[value], self._groups) for value, result in results.items()]

    def _fetch(self, nodes: list[Node]) -> _Steps:
        """Give torch's ops the whole of the values that stages have kept for them."""
        kept = {node: self._update.kept[node] for node in nodes if node not in self._nodes}
        stacks = {value: self._stacks[value] for value in kept.values()}
        gathered = list(filter(self._is_whole, stacks)) if self._groups else []
        for value in gathered:
            whole = stacks[value].new_zeros(self._count, *self._shape)
            if stacks[value].numel():
                self._placement.own(whole).copy_(stacks[value])
            stacks[value] = whole
        if gathered:
            yield [("sum", stacks[value], self._groups) for value in gathered]
        self._nodes.update({node: self._as_node(stacks[value], node) for node, value in kept.items()})

    def _as_node(self, stack: Tensor, node: Node) -> Tensor:
        example = value_of(node)
        dtype = self._update.dtype if is_scalar(node) and example.dtype == torch.float64 else example.dtype
        return stack.view(len(stack), *example.shape).to(dtype)

    def _between(self, work: Between) -> _Steps:
        if self._is_shared_out(work):
            return self._work_in_turns(work)
        yield from self._fetch(work.inputs)
        outputs = self._over_rows(work, [self._nodes[node] for node in work.inputs], self._count)
        if self._update.totals:  # An output may be a view of memory that the next batch takes over.
            outputs = [output.clone() for output in outputs]
        self._nodes.update(zip(work.outputs, outputs, strict=True))
        for node, value in work.gives.items():
            shape = [*[1] * len(self._shape), *value_of(node).shape][value_of(node).dim() :]
            stack = self._nodes[node].reshape(self._count, *shape)
            self._stacks[value].copy_(
                self._placement.own(stack) if self._groups and self._is_whole(value) else stack
            )

    def _over_rows(self, work: Between, inputs: list[Tensor], count: int) -> Sequence[Tensor]:
        if not count:
            return [inputs[0].new_empty(0, *value_of(node).shape) for node in work.outputs]
        module = on_device(work, self._bucket.device, self._update.dtype)
        if not inputs:
            return [value.expand(count, *value.shape) for value in module()]
        return torch.vmap(module)(*inputs)

    def _is_shared_out(self, work: Between) -> bool:
        """Whether it is the only work for torch, and turns whole tensors into others, and perhaps rows."""
        update = self._update
        is_alone = sum(isinstance(run, Between) for run in self._runs) == 1
        if not (self._placement and is_alone and update.kept) or update.state or update.outputs:
            return False
        fills = all(
            value_of(node).numel() == math.prod(update.shape_of(value, self._shape))
            for node, value in work.gives.items()
        )
        return fills and any(map(self._is_whole, update.kept.values()))

    def _work_in_turns(self, work: Between) -> None:
        """Each tensor is put together, and worked on, by one rank."""
        placement, kept = self._placement, self._update.kept
        turn = placement.turn(self._count)
        # Every rank has all of a smaller value.
        whole = {
            v: placement.to_workers(self._stacks[v], self._shape)
            if self._is_whole(v)
            else self._stacks[v][turn]
            for v in dict.fromkeys(kept.values())
        }
        inputs = [
            self._as_node(whole[kept[n]], n) if n in kept else self._nodes[n][turn] for n in work.inputs
        ]
        outputs = dict(zip(work.outputs, self._over_rows(work, inputs, turn.stop - turn.start), strict=True))
        for node, value in work.gives.items():
            stack = outputs[node].to(self._stacks[value].dtype)
            stack = stack.reshape(len(stack), *self._update.shape_of(value, self._shape))
            send = placement.from_workers if self._is_whole(value) else placement.to_all
            self._stacks[value].copy_(send(stack, self._count))
