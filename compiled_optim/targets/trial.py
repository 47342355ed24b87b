"""The first-use check: before a kernel touches a weight, it runs on scratch tensors beside the eager target.

The eager side runs on the CPU.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.tracing import isolated
from compiled_optim.ir.kernel import Advance, KernelKey, positions_if
from compiled_optim.ir.stages import Grid
from compiled_optim.passes.kernel.stage_formula import stages_of
from compiled_optim.targets import eager
from compiled_optim.targets.base import Bucket, MismatchError, TargetError, summary
from compiled_optim.targets.examples import as_tensors, cut, example_buffers, example_scalars
from compiled_optim.targets.extremes import (
    Extremes,
    Factors,
    finite_factors,
    huge_factors,
    is_float,
    is_plausible,
    overflowing_factors,
    planted,
)
from compiled_optim.targets.reductions import needs_whole_blocks, on_grid

SIZE = 1027
# Where terms cancel, an NPU's division and roots can move an element further than any fixed bound.
NPU_OUTLIERS = 0.005
# Huge terms cancel with more error than the absolute part of a bound allows for.
_BOUND_AT_EXTREMES = 1e-3
# Whole tiles and parts of them, rows that are not aligned, and many small matrices.
_GRIDS = Grid(2, 35, 96), Grid(1, 5, 67), Grid(37, 3, 3)
# Several partial results with a tail, and a misaligned view.
_FLAT_GRIDS = Grid(1, 1, 16384 + 37), Grid(1, 1, 101)
# The second bound is for sums whose terms cancel: their relative error is large, and reaches every element.
_BOUND, _BOUND_AFTER_CANCELLING = 2e-5, 2e-4
# Elements after the last row, which must not change.
_MARGIN = 10
_CPU = torch.device("cpu")

# For the code that has been tried on a device: None, or the type and the text of its error.
verdicts: dict[tuple[Hashable, torch.device], tuple[type[TargetError], str] | None] = {}

# From a bucket to the function that runs it, as `Launch.run` does.
Bind = Callable[[Bucket], Callable[[], Any]]
# Runs a kernel on the given operand values, and returns copies on the CPU of all that it may have written.
Runner = Callable[[list[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class Trial:
    """The check of one piece of code on one device. It runs once, and gives the same verdict from then on."""

    code: Hashable
    device: torch.device
    # For the error's text.
    name: str
    # The share of elements that may lie outside the bounds.
    outliers: float = 0.0
    is_exact: bool = False

    @property
    def is_ieee(self) -> bool:
        """Whether the code must follow IEEE.

        If outliers are allowed, so are reordering and saturating at inf.
        """
        return not self.outliers

    @property
    def is_new(self) -> bool:
        return (self.code, self.device) not in verdicts

    def check(
        self,
        key: KernelKey,
        bind: Bind,
        rows: Sequence[slice] = (slice(0, SIZE),),
        advance: Advance | None = None,
    ) -> None:
        """Raise `MismatchError` if a bucket of `key` comes out wrong, and `TargetError` if it cannot run.

        `rows` are places in one buffer for each operand. Stages have rows of fixed grids instead.
        """
        # Meta tensors have no values to get wrong.
        if self.is_new and self.device.type != "meta":
            verdicts[self.code, self.device] = self._verdict(key, bind, _places(_grids(key)) or rows, advance)
        if verdict := verdicts.get((self.code, self.device)):
            raise verdict[0](verdict[1])

    def _verdict(self, *case: Any) -> tuple[type[TargetError], str] | None:
        try:
            with isolated():
                self._compare(*case)
        except (Warning, MemoryError, torch.OutOfMemoryError):
            raise
        except TargetError as error:
            return type(error), str(error)
        except Exception as error:  # Compilers and drivers fail in many ways.
            return TargetError, self._failure(summary(error))
        return None

    def _failure(self, cause: str) -> str:
        return f"{self.name} failed its check on {self.device}: {cause}"

    def _compare(self, key: KernelKey, bind: Bind, rows: Sequence[slice], advance: Advance | None) -> None:
        buffers = example_buffers(key, rows[-1].stop + _MARGIN)
        tried = _runner(key, bind, self.device, buffers, rows, advance)
        eagerly = _runner(key, _bind_eagerly, _CPU, buffers, rows, advance)
        bound = _BOUND_AFTER_CANCELLING if _sums_cancel(key, buffers, rows) else _BOUND
        outcomes = tried(buffers), eagerly(buffers)
        # An fp64 value that comes from fp32 sums, such as a total's term, is only as exact as they are.
        if _sums_in_fp32(key):
            for outcome in outcomes:
                outcome[:] = [
                    tensor.float() if tensor.dtype == torch.float64 else tensor for tensor in outcome
                ]
        if not all(self._agree(*pair, bound) for pair in zip(*outcomes, strict=True)):
            fault = "it is inexact" if self.is_exact else "it differs from eager torch"
            raise MismatchError(self._failure(fault))
        for factors in () if self.is_exact else _kinds_of_extremes(key):
            self._try_extremes(planted(buffers, key.blocked, factors), factors, tried, eagerly)

    def _try_extremes(self, extremes: Extremes, factors: Factors, tried: Runner, eagerly: Runner) -> None:
        """Compare results on extreme inputs, with subnormals either kept or flushed."""
        outcomes = tried(extremes.buffers), eagerly(extremes.buffers), eagerly(extremes.flushed())
        for found, *wanted in zip(*outcomes, strict=True):
            if not is_float(found):
                continue
            # Then overflows only have to leave the other elements right.
            if not self.is_ieee and factors is not finite_factors:
                if found.shape != extremes.is_ordinary.shape:
                    continue
                found, *wanted = (tensor[extremes.is_ordinary] for tensor in (found, *wanted))
            bound = max(1.01 * torch.finfo(found.dtype).eps, _BOUND_AT_EXTREMES)
            if not is_plausible(found, wanted, bound, self.outliers, not self.is_ieee):
                values = "zeros, subnormals or huge values" if factors is finite_factors else "overflows"
                raise MismatchError(self._failure(f"it differs from eager torch at {values}"))

    def _agree(self, found: Tensor, wanted: Tensor, bound: float) -> bool:
        """Whether two results agree.

        Eager torch rounds in other places, so narrow values may be one step apart.
        """
        if self.is_exact:
            return torch.equal(found, wanted)
        if found.dtype == torch.int8:  # A block's offset may move by one too.
            is_nan = (found & wanted & 0x7F) == 0x7F  # Processors differ on a NaN's sign.
            return bool(((found != wanted) & ~is_nan).float().mean() < 0.1)
        if not found.is_floating_point():  # A master's low bits, which wrap, and are noise near zero.
            return bool(((found - wanted).int().abs() > 256).float().mean() < 0.02)
        bound = 1e-9 if found.dtype == torch.float64 else max(1.01 * torch.finfo(found.dtype).eps, bound)
        close = torch.isclose(found.double(), wanted.double(), bound, bound / 2, equal_nan=True)
        return bool((~close).sum() <= self.outliers * close.numel())


def _kinds_of_extremes(key: KernelKey) -> tuple[Factors, ...]:
    """The extreme inputs to try.

    The gradient norm also gets huge values without NaNs: it must stay finite.
    """
    stages = stages_of(key)
    return finite_factors, *[huge_factors] * bool(stages and stages.is_joined), overflowing_factors


def _sums_cancel(key: KernelKey, buffers: list[Tensor], rows: Sequence[slice]) -> bool:
    """Whether a stage sums terms of both signs in the first row."""
    if (stages := stages_of(key)) is None:
        return False
    bucket, terms = _bucket(key, _CPU, [buffer.clone() for buffer in buffers], rows, None), list[Tensor]()

    def call(index: int, tensors: list[Tensor]) -> Any:
        stage = stages.stages[index]
        inputs = *bucket.scalar_tensors(0), *tensors, *positions_if(stage.key.positioned, tensors)
        found = stages.broadcasting_key(stage).formula(*inputs) or ()
        terms.extend(values for (op, _), values in zip(stage.results, found, strict=True) if op == "sum")
        return found

    stages.run([column[0] for column in on_grid(bucket)], call)
    return any(values.min() < 0 < values.max() for values in terms)


def _sums_in_fp32(key: KernelKey) -> bool:
    stages = stages_of(key)
    return stages is not None and any(
        op == "sum" and stages.values[value].dtype == torch.float32
        for stage in stages.stages
        for op, value in stage.results
    )


def _grids(key: KernelKey) -> tuple[Grid, ...]:
    stages = stages_of(key)
    if stages is None or stages.is_flat:
        return () if stages is None else _FLAT_GRIDS
    return _GRIDS[:1] if needs_whole_blocks(stages) else _GRIDS


def _places(grids: Sequence[Grid]) -> list[slice]:
    ends = itertools.accumulate([grid.matrices * grid.rows * grid.columns for grid in grids], initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def _runner(
    key: KernelKey,
    bind: Bind,
    device: torch.device,
    examples: list[Tensor],
    rows: Sequence[slice],
    advance: Advance | None,
) -> Runner:
    """A function that runs the kernel on given values. It binds the bucket once, since that may compile."""
    buffers = [buffer.to(device, copy=True) for buffer in examples]
    bucket = _bucket(key, device, buffers, rows, advance)
    launch = bind(bucket)
    cells = [(cell, cell.clone()) for column in bucket.cell_columns for cell in column]

    def run(values: list[Tensor]) -> list[Tensor]:
        for tensor, value in (*zip(buffers, values, strict=True), *cells):
            tensor.copy_(value)
        launch()
        return [tensor.to(_CPU, copy=True) for tensor in _outcome(bucket, list(buffers), rows)]

    return run


def _outcome(bucket: Bucket, buffers: list[Tensor], rows: Sequence[slice]) -> list[Tensor]:
    # Only the start of a block-wise buffer is used, so compare that too, or the rest would dilute its errors.
    for index in bucket.key.blocked if len(rows) == 1 else ():
        buffers.append(bucket.columns[index][0])
    return [*buffers, *(cell for column in bucket.cell_columns for cell in column)]


def _bucket(
    key: KernelKey,
    device: torch.device,
    buffers: list[Tensor],
    rows: Sequence[slice],
    advance: Advance | None,
) -> Bucket:
    values = example_scalars(key, key.scalar_count)
    # The first row takes its scalars by value, and any other by address.
    sets: list[Any] = [tuple(as_tensors(values, device) if index else values) for index in range(len(rows))]
    columns = list(map(list, zip(*(cut(key, buffers, row) for row in rows), strict=True)))
    sizes, grids = [row.stop - row.start for row in rows], _grids(key)
    bucket = Bucket(key, device, columns, sizes, sets, list(range(len(rows))), advance=advance, grids=grids)
    bucket.cell_columns = [
        list(torch.full((len(rows),), values[position], dtype=dtype, device=device).unbind())
        for position, dtype in (advance.cells if advance else ())
    ]
    if stages := stages_of(key):
        for column, value in zip(columns, stages.values, strict=False):
            column[:] = [
                tensor[: grid.count_of(value.extent)] for tensor, grid in zip(column, grids, strict=True)
            ]
    return bucket


def _bind_eagerly(bucket: Bucket) -> Callable[[], Any]:
    return lambda: _run_eagerly(bucket)


def _run_eagerly(bucket: Bucket) -> None:
    """Run a bucket on the eager target, and carry out its `advance`, which that target leaves to the plan."""
    for index in range(len(bucket.sizes)) if bucket.advance else ():
        new = bucket.advance.formula(*bucket.scalar_tensors(index))  # type: ignore[union-attr]
        for column, value in zip(bucket.cell_columns, new, strict=True):
            column[index].copy_(value)
    eager.prepare(bucket).run()
