"""Runs buckets whose update has stages.

Most need one launch for all their shapes. Where torch's ops or other ranks have a part, the rows are sorted
into batches of one shape, in which each value is a stack with an entry per row. Batches still share their
launches. On DTensors, every rank holds small values whole.
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.tracing import no_autocast
from compiled_optim.ir.kernel import KernelKey
from compiled_optim.ir.stages import Shape
from compiled_optim.passes.kernel.stage_formula import ordered_sum
from compiled_optim.passes.kernel.staged_update import (
    Between,
    InBatches,
    StagedUpdate,
    Total,
)
from compiled_optim.step.placement import reduce_together
from compiled_optim.step.stage_batch import Batch, Steps, Terms, allocate
from compiled_optim.step.stage_parts import Piece, bucket_of, parts_of, rows_of, takes_one_launch
from compiled_optim.targets.base import Bucket, Launch, Target

# Work on whole tensors takes this many elements at a time on each rank, or one larger tensor.
BATCH_ELEMENTS = 1 << 24
# glibc takes a result of over 32 MiB from the system each time, page by page.
CPU_BATCH_ELEMENTS = 1 << 22
# Each replica holds a whole batch, so a batch does not grow with their number beyond this.
_MOST_REPLICAS = 8

Prepare = Callable[[Bucket], tuple[Target, Launch]]
# Prepares the buckets that can share one graph with the rest of the step, and leaves out the others.
Join = Callable[[list[Bucket]], dict[Bucket, tuple[Target, Launch]]]


class StagedLaunches:
    """The launches of one step's buckets with stages. The constructor compiles, and only `run` writes."""

    def __init__(self, buckets: list[Bucket], prepare: Prepare, join: Join | None) -> None:
        # Rows that need only one launch, each with the bucket that they come from. The caller prepares them,
        # and runs them after `run`.
        self.alone: dict[Bucket, Bucket] = {}
        # For each bucket: the route of its update, and the last launch that its other rows take.
        self.routes: dict[Bucket, str] = {}
        self.last: dict[Bucket, tuple[Target, Launch]] = {}
        self._together: list[_Wave] = []
        self._in_turn: list[_Wave] = []
        rest: list[Piece] = []
        for bucket in buckets:
            parts = parts_of(bucket)
            self.routes[bucket] = " or ".join(dict.fromkeys(part.update.route for part in parts))
            for part in parts:
                if takes_one_launch(part.update) and not bucket.placement:
                    run: Any = part.update.runs[0]
                    self.alone[bucket_of(run, rows_of(bucket, part), part.grids, {})] = bucket
                else:
                    rest.append(Piece(bucket, part))
        # The launches that `join` has prepared.
        self.joined: dict[Bucket, tuple[Target, Launch]] = {}
        alike: dict[tuple[Any, ...], list[Piece]] = {}
        for piece in rest if join is None else self._join(rest, join):
            alike.setdefault(piece.kind, []).append(piece)
        scratch = _Scratch()
        for pieces in alike.values():
            if not pieces[0].shares_scratch:
                self._together.append(_Wave(pieces, prepare, allocate))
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

    def _join(self, pieces: list[Piece], join: Join) -> list[Piece]:
        """Try to put pieces, torch's ops included, into the step's graph. Returns those that stay outside."""
        offers = list(map(_for_one_graph, pieces))
        if any(offers):
            self.joined = join([*filter(None, offers), *self.alone])
        self.joined = self.joined or join(list(self.alone))
        pairs = list(zip(pieces, offers, strict=True))
        self.alone.update({rows: piece.bucket for piece, rows in pairs if rows and rows in self.joined})
        return [piece for piece, rows in pairs if rows not in self.joined]

    def run(self) -> None:
        """Run all waves. Those with scratch memory go first, largest first, so that memory runs out early."""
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


def _for_one_graph(piece: Piece) -> Bucket | None:
    """A piece's rows as one launch, torch's ops included. None if they wait for other ranks or tensors."""
    (bucket, part), update = piece, piece.part.update
    if bucket.placement or update.totals or update.outputs:
        return None
    rows = copy.copy(rows_of(bucket, part))
    rows.key, rows.grids = _in_batches(update, part.shape, _batch_size(bucket, part.shape)), part.grids
    return rows


@functools.cache
def _in_batches(update: StagedUpdate, shape: Shape, most: int) -> KernelKey:
    key, formula = update.key, InBatches(update, shape, most)
    return KernelKey(
        formula, key.scalar_count + len(update.sizes), key.dtypes, key.writes, blocked=key.blocked
    )


def _bounded(pieces: list[Piece]) -> list[list[Piece]]:
    """Group pieces into waves of at most one batch size, largest first. Larger pieces are split."""
    cuts = []
    for bucket, part in pieces:
        most = _batch_size(bucket, part.shape)
        parts = [part.cut(slice(start, start + most)) for start in range(0, len(part.rows), most)]
        cuts += [(Piece(bucket, cut), len(cut.rows) / most) for cut in parts]
    waves, room = list[list[Piece]](), 0.0
    for piece, share in sorted(cuts, key=lambda cut: -cut[0].part.elements):
        if share > room:
            waves, room = [*waves, []], 1.0
        waves[-1].append(piece)
        room -= share
    return waves


class _Scratch:
    """Memory that waves use one after another. It grows by doubling, which bounds the total allocated."""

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


def _batch_size(bucket: Bucket, shape: Shape) -> int:
    workers = bucket.placement.workers.size() if bucket.placement else 1
    workers = workers if bucket.placement and bucket.placement.groups else min(workers, _MOST_REPLICAS)
    elements = CPU_BATCH_ELEMENTS if bucket.device.type == "cpu" else BATCH_ELEMENTS
    return workers * max(1, elements // math.prod(shape))


def _run_in_lockstep(running: list[Steps]) -> None:
    """Advance all waves together, sharing collectives. A wave that reaches a total waits for the others."""
    waiting: dict[Steps, Terms] = {}
    while running:
        requests = {steps: request for steps in running if (request := next(steps, None)) is not None}
        waiting.update({steps: terms for steps, terms in requests.items() if isinstance(terms, Terms)})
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


class _Wave:
    """Batches that share each of their launches, whatever their shapes."""

    def __init__(self, pieces: list[Piece], prepare: Prepare, reserve: Callable[..., Tensor]) -> None:
        self.batches = [Batch(piece, reserve) for piece in pieces]
        self.launches: dict[int, tuple[Target, Launch]] = {}
        for index in range(len(self.batches[0].runs)):
            if rows := [batch.operands[index] for batch in self.batches if index in batch.operands]:
                self.launches[index] = prepare(Bucket.joined(rows))

    def steps(self) -> Steps:
        for batch in self.batches:
            batch.load()
        for index, run in enumerate(self.batches[0].runs):
            if isinstance(run, Total):
                yield Terms([batch.terms(index) for batch in self.batches])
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
