"""Runs buckets whose update has stages.

Most need one launch for all their shapes. Where torch's ops or other ranks have a part, the rows are sorted
into batches of one shape, in which each value is a stack with an entry per row. Batches still share their
launches. On DTensors, every rank holds small values whole.
"""

import copy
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
from compiled_optim.passes.analysis.nodes import value_of
from compiled_optim.passes.kernel.split_stages import split_stages
from compiled_optim.passes.kernel.stage_formula import ordered_sum
from compiled_optim.passes.kernel.staged_update import (
    Between,
    Decisions,
    InBatches,
    Run,
    StagedUpdate,
    Total,
    aligned,
    over_rows,
)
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
# It prepares those of the buckets that can share a graph with the rest of the step.
Join = Callable[[list[Bucket]], dict[Bucket, tuple[Target, Launch]]]


class _Terms(NamedTuple):
    """Stacks to be summed with those of all other waves, each with the stack that receives the sum."""

    pairs: list[tuple[Tensor, Tensor]]


_Requests = list[tuple[str, Tensor, tuple[Any, ...]]]
# It yields what must be reduced over the ranks, or over all tensors, before it can go on.
_Steps = Generator[_Requests | _Terms, None, None]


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

    @property
    def elements(self) -> int:
        return len(self.rows) * math.prod(self.shape)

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
            *map(update.torch_inputs.get, update.outputs),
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
    """One step's buckets with stages. Making it compiles, and only running writes."""

    def __init__(self, buckets: list[Bucket], prepare: Prepare, join: Join | None) -> None:
        # Rows that take one launch and nothing else, each with the bucket that they are from. They are
        # the caller's to prepare, and to run after `run`.
        self.alone: dict[Bucket, Bucket] = {}
        # For each bucket: the route of its update, and the last launch that its other rows take.
        self.routes: dict[Bucket, str] = {}
        self.last: dict[Bucket, tuple[Target, Launch]] = {}
        self._together: list[_Wave] = []
        self._in_turn: list[_Wave] = []
        rest: list[_Piece] = []
        for bucket in buckets:
            parts = _parts_of(bucket)
            self.routes[bucket] = " or ".join(dict.fromkeys(part.update.route for part in parts))
            for part in parts:
                if _is_one_launch(part.update) and not bucket.placement:
                    run: Any = part.update.runs[0]
                    self.alone[_bucket_of(run, _rows_of(bucket, part), part.grids, {})] = bucket
                else:
                    rest.append(_Piece(bucket, part))
        # The launches that `join` has prepared.
        self.joined: dict[Bucket, tuple[Target, Launch]] = {}
        alike: dict[tuple[Any, ...], list[_Piece]] = {}
        for piece in rest if join is None else self._join(rest, join):
            alike.setdefault(piece.kind, []).append(piece)
        scratch = _Scratch()
        for pieces in alike.values():
            if not pieces[0].shares_scratch:
                self._together.append(_Wave(pieces, prepare, _allocate))
                continue
            waves = self._together if pieces[0].part.update.totals else self._in_turn
            for some in _bounded(pieces):
                scratch.rewind()
                waves.append(_Wave(some, prepare, scratch.take))
        self._batches = [batch for wave in (*self._in_turn, *self._together) for batch in wave.batches]
        for wave in (*self._in_turn, *self._together):
            for batch, launch in itertools.product(wave.batches, wave.launches.values()):
                self.last[batch.bucket] = launch
        counts = {batch.part.update.totals: batch.bucket.key for batch in self._batches}
        if len(counts.keys() - {0}) > 1:
            raise RuntimeError(
                f"{counts[max(counts)]} must take the same totals for every parameter, in every group"
            )

    def _join(self, pieces: list["_Piece"], join: Join) -> list["_Piece"]:
        """Offer pieces to the step's graph, with torch's ops in them. Returns those that stay outside."""
        offers = [piece.in_batches() for piece in pieces]
        if any(offers):
            self.joined = join([*filter(None, offers), *self.alone])
        self.joined = self.joined or join(list(self.alone))
        pairs = list(zip(pieces, offers, strict=True))
        self.alone.update({rows: piece.bucket for piece, rows in pairs if rows and rows in self.joined})
        return [piece for piece, rows in pairs if rows not in self.joined]

    def run(self) -> None:
        """torch's ops come first, the largest first, so that a lack of memory shows before a write."""
        in_turn = sorted(self._in_turn, key=lambda wave: -wave.batches[0].part.elements)
        for waves in filter(None, [*([wave] for wave in in_turn), self._together]):
            with no_autocast():
                _run_in_lockstep([wave.steps() for wave in waves])

    def results(self, bucket: Bucket, row: int) -> list[Tensor]:
        """The numbers that the update of a row has returned."""
        (batch,) = [batch for batch in self._batches if batch.bucket is bucket and row in batch.part.rows]
        return [vector[batch.part.rows.index(row)] for vector in batch.results]

    def updated(self) -> set[int]:
        """The addresses of the weights that took their step before one of torch's ops raised in `run`."""
        return {address for batch in self._batches for address in batch.updated}


class _Piece(NamedTuple):
    """A part of a bucket whose update takes several launches, or other ranks."""

    bucket: Bucket
    part: _Part

    @property
    def groups(self) -> tuple[Any, ...]:
        return self.bucket.placement.groups if self.bucket.placement else ()

    @property
    def runs(self) -> tuple[Run | Between | Total, ...]:
        return self.part.update.sharded_runs if self.groups else self.part.update.runs

    @property
    def shares_scratch(self) -> bool:
        """Whether it keeps whole tensors for torch's ops, in memory that others use before and after it."""
        update = self.part.update
        has_scratch = update.needs_torch and _has_whole_values(update)
        return has_scratch and _can_share_scratch(update, self.bucket.placement)

    @property
    def kind(self) -> tuple[Any, ...]:
        """Pieces of one kind can share their launches. It is the same on every rank."""
        runs = [run.key if isinstance(run, Run) else type(run) for run in self.runs]
        return self.bucket.device, self.groups, self.shares_scratch, *runs

    def in_batches(self) -> Bucket | None:
        """Its rows for one launch, torch's ops included. None if they wait for other ranks or tensors."""
        (bucket, part), update = self, self.part.update
        if bucket.placement or update.totals or update.outputs:
            return None
        rows = copy.copy(_rows_of(bucket, part))
        rows.key, rows.grids = _in_batches(update, part.shape, _batch_size(bucket, part.shape)), part.grids
        return rows


@functools.cache
def _in_batches(update: StagedUpdate, shape: Shape, most: int) -> KernelKey:
    key, formula = update.key, InBatches(update, shape, most)
    return KernelKey(
        formula, key.scalar_count + len(update.sizes), key.dtypes, key.writes, blocked=key.blocked
    )


def _bounded(pieces: list[_Piece]) -> list[list[_Piece]]:
    """Cut pieces that are larger than a batch, and gather smaller ones up to that size, the largest first."""
    cuts = []
    for bucket, part in pieces:
        most = _batch_size(bucket, part.shape)
        parts = [part.cut(slice(start, start + most)) for start in range(0, len(part.rows), most)]
        cuts += [(_Piece(bucket, cut), len(cut.rows) / most) for cut in parts]
    waves, room = list[list[_Piece]](), 0.0
    for piece, share in sorted(cuts, key=lambda cut: -cut[0].part.elements):
        if share > room:
            waves, room = [*waves, []], 1.0
        waves[-1].append(piece)
        room -= share
    return waves


class _Scratch:
    """Memory that waves use in turn. Its size doubles, so all of it stays bounded."""

    def __init__(self) -> None:
        self._memory: dict[tuple[Any, ...], Tensor] = {}
        self._taken: dict[tuple[Any, ...], int] = {}

    def rewind(self) -> None:
        self._taken.clear()

    def take(self, slot: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        known, start = self._memory.get(key := (slot, dtype, device)), self._taken.get(key, 0)
        if known is None or len(known) < start + math.prod(shape):
            length, start = max(math.prod(shape), 0 if known is None else 2 * len(known)), 0
            known = self._memory[key] = torch.empty(length, dtype=dtype, device=device)
        end = start + math.prod(shape)
        self._taken[key] = end + -end % 16  # The next starts aligned.
        return known[start:end].view(shape)


def _allocate(slot: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def _has_whole_values(update: StagedUpdate) -> bool:
    return bool(update.state) or any(
        v.extent is Extent.ELEMENT for v in update.values[len(update.key.dtypes) :]
    )


def _can_share_scratch(update: StagedUpdate, placement: Any) -> bool:
    """Whether a batch is done with its whole values before it first waits for the others, at a total."""
    if not update.totals:
        return True
    later = list(itertools.dropwhile(lambda run: not isinstance(run, Total), update.runs))
    if placement is not None or any(isinstance(run, Between) for run in later):
        return False
    values = [value for run in later if isinstance(run, Run) for value in run.values]
    values += [update.torch_inputs[new] for _, new in update.state.values() if new in update.torch_inputs]
    return all(v < len(update.key.dtypes) or update.values[v].extent is not Extent.ELEMENT for v in values)


def _batch_size(bucket: Bucket, shape: Shape) -> int:
    workers = bucket.placement.workers.size() if bucket.placement else 1
    workers = workers if bucket.placement and bucket.placement.groups else min(workers, _MOST_REPLICAS)
    elements = CPU_BATCH_ELEMENTS if bucket.device.type == "cpu" else BATCH_ELEMENTS
    return workers * max(1, elements // math.prod(shape))


def _run_in_lockstep(running: list[_Steps]) -> None:
    """Those that have come to a sum over all tensors wait there for the rest."""
    waiting: dict[_Steps, _Terms] = {}
    while running:
        requests = {steps: request for steps in running if (request := next(steps, None)) is not None}
        waiting.update({steps: terms for steps, terms in requests.items() if isinstance(terms, _Terms)})
        running = [steps for steps in requests if steps not in waiting]
        reduce_together(request for steps in running for request in requests[steps])  # type: ignore[misc]
        if waiting and not running:
            pairs = [pair for request in waiting.values() for pair in request.pairs]
            stacks = [terms.view(-1) for terms, _ in pairs]
            terms = torch.cat([stack.to(stacks[0].device) for stack in stacks])
            total = ordered_sum(terms) if terms.is_cpu else terms.sum()
            for _, receiver in pairs:
                receiver.copy_(total)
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


class _Wave:
    """Batches that share each of their launches, whatever their shapes."""

    def __init__(self, pieces: list[_Piece], prepare: Prepare, reserve: Callable[..., Tensor]) -> None:
        self.batches = [_Batch(piece, reserve) for piece in pieces]
        self.launches: dict[int, tuple[Target, Launch]] = {}
        for index in range(len(self.batches[0].runs)):
            if rows := [batch.operands[index] for batch in self.batches if index in batch.operands]:
                self.launches[index] = prepare(Bucket.joined(rows))

    def steps(self) -> _Steps:
        for batch in self.batches:
            batch.load()
        for index, run in enumerate(self.batches[0].runs):
            if isinstance(run, Total):
                yield _Terms([batch.terms(index) for batch in self.batches])
            elif isinstance(run, Between):
                for batch in self.batches:
                    yield from batch.between(batch.runs[index])  # type: ignore[arg-type]
            else:
                for batch in self.batches:
                    batch.before_launch(index)
                if index in self.launches:  # A rank with empty parts still takes part in the collectives.
                    self.launches[index][1].run()
                requests = [batch.after_launch(index) for batch in self.batches]
                if requests[0] is not None:
                    yield [request for more in requests for request in more or ()]
        for batch in self.batches:
            yield from batch.finish()


class _Batch:
    """The values that a piece's rows pass between launches, and the work of torch and other ranks on them."""

    def __init__(self, piece: _Piece, reserve: Callable[..., Tensor]) -> None:
        bucket, part = self.bucket, self.part = piece
        self.runs, self._groups = piece.runs, piece.groups
        self._update, self._rows = part.update, _rows_of(bucket, part)
        self._count, self._placement, self._shape = len(part.rows), bucket.placement, part.shape
        update, device = part.update, bucket.device
        local = tuple([size for _, size in self._placement.part]) if self._groups else part.shape

        def stack(value: int, shape: Shape, make: Callable[..., Tensor]) -> Tensor:
            return make(
                value, (self._count, *update.shape_of(value, shape)), update.values[value].dtype, device
            )

        # The values that pass between launches. Of those with an element for each, only this rank's part.
        self._stacks: dict[int, Tensor] = {}
        # For stages that see a part of the grid: that part of each smaller value, unless it is all of it.
        self._parts: dict[int, dict[int, Tensor]] = {}
        # For each run of stages, unless this rank's part is empty.
        self.operands: dict[int, Bucket] = {}
        passed = [v for run in self.runs if isinstance(run, Run) for v in run.values]
        passed += [v for run in self.runs if isinstance(run, Total) for v in run]
        for value in (value for value in dict.fromkeys(passed) if value >= len(bucket.key.dtypes)):
            is_whole = self._is_whole(value)
            make = _allocate if update.totals and not is_whole else reserve
            self._stacks[value] = stack(value, local if is_whole else part.shape, make)
        for index, run in enumerate(self.runs):
            if not isinstance(run, Run):
                continue
            grids = part.grids
            if self._groups and any(map(self._is_whole, run.values)):
                small = [value for value in run.values if value in self._stacks and not self._is_whole(value)]
                cut = [v for v in small if update.shape_of(v, local) != update.shape_of(v, part.shape)]
                self._parts[index] = {value: stack(value, local, _allocate) for value in cut}
                grids = (update.grid(local),) * self._count
            if all(grids[0]):
                stacks = {**self._stacks, **self._parts.get(index, {})}
                self.operands[index] = _bucket_of(run, self._rows, grids, stacks)
        # What torch's ops have worked out, by node.
        self._nodes: dict[Node, Tensor] = {}
        self.results: list[Tensor] = []
        self.updated: Sequence[int] = ()

    def _is_whole(self, value: int) -> bool:
        return self._update.values[value].extent is Extent.ELEMENT

    def terms(self, index: int) -> tuple[Tensor, Tensor]:
        total: Any = self.runs[index]
        return self._stacks[total.term], self._stacks[total.total]

    def finish(self) -> _Steps:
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
        """The coefficients and the state that torch's ops read."""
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
        """Give a stage on this rank's part its part of each smaller value."""
        if (parts := self._parts.get(index)) is None:
            return
        results = self._reductions(index)
        for value in parts.keys() - results.keys():
            parts[value].copy_(self._placement.local_part(self._stacks[value]))
        for value, result in results.items():
            if value in parts or index not in self.operands:
                self._stacks[value].fill_(result.identity)

    def after_launch(self, index: int) -> _Requests | None:
        """The reductions of a stage on this rank's part, which are yet to be finished over the ranks."""
        if (parts := self._parts.get(index)) is None:
            return None
        results = self._reductions(index)
        for value in results.keys() & parts.keys() if index in self.operands else ():
            self._placement.local_part(self._stacks[value]).copy_(parts[value])
        return [(result.op, self._stacks[value], self._groups) for value, result in results.items()]

    def _fetch(self, nodes: list[Node]) -> _Steps:
        """Give torch's ops the whole of the values that stages have kept for them."""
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

    def between(self, work: Between) -> _Steps:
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
        """Whether it is the only work for torch, and turns whole tensors into others, and perhaps rows."""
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
        """Each tensor is put together, and worked on, by one rank."""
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
