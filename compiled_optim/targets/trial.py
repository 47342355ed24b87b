"""The first-use check: before a kernel touches a weight, it runs on scratch tensors beside the eager target.

The eager side runs on the CPU.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.tracing import isolated
from compiled_optim.ir.kernel import Advance, KernelKey, Scalar
from compiled_optim.ir.stages import Grid
from compiled_optim.targets import eager
from compiled_optim.targets.base import Bucket, MismatchError, TargetError, summary
from compiled_optim.targets.examples import as_tensors, cut, example_buffers, example_scalars

SIZE = 1027
# Where terms cancel, an NPU's own division and roots can move an element further than any fixed bound.
NPU_OUTLIERS = 0.005
_GRID = Grid(2, 35, 96)
# Elements after the last row, which must not change.
_MARGIN = 10
_CPU = torch.device("cpu")

# For the code that has been tried on a device: None, or the type and the text of its error.
verdicts: dict[tuple[Hashable, torch.device], tuple[type[TargetError], str] | None] = {}

# From a bucket to the function that runs it, as `Launch.run` does.
Bind = Callable[[Bucket], Callable[[], Any]]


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

        `rows` are places in one buffer for each operand. A stage has one row, of a fixed grid.
        """

        def pairs() -> Iterable[tuple[Tensor, Tensor]]:
            places = [slice(0, math.prod(_GRID))] if key.needs_grid else rows
            buffers = example_buffers(key, places[-1].stop + _MARGIN)
            found = _outcome(key, bind, self.device, buffers, places, advance)
            return zip(found, _outcome(key, _bind_eagerly, _CPU, buffers, places, advance), strict=True)

        self.compare(pairs)

    def compare(self, pairs: Callable[[], Iterable[tuple[Tensor, Tensor]]]) -> None:
        """The same for work that is not a bucket. `pairs` returns each result beside eager torch's."""
        # Meta tensors have no values to get wrong.
        if self.is_new and self.device.type != "meta":
            verdicts[self.code, self.device] = self._verdict(pairs)
        if verdict := verdicts.get((self.code, self.device)):
            raise verdict[0](verdict[1])

    def _verdict(self, pairs: Callable[[], Any]) -> tuple[type[TargetError], str] | None:
        failed = f"{self.name} failed its check on {self.device}"
        try:
            with isolated():
                agrees = all(self._agree(found.cpu(), wanted) for found, wanted in pairs())
        except (Warning, MemoryError, torch.OutOfMemoryError):
            raise
        except TargetError as error:
            return type(error), str(error)
        except Exception as error:  # Compilers and drivers fail in many ways.
            return TargetError, f"{failed}: {summary(error)}"
        fault = "it is inexact" if self.is_exact else "it differs from eager torch"
        return None if agrees else (MismatchError, f"{failed}: {fault}")

    def _agree(self, found: Tensor, wanted: Tensor) -> bool:
        """Eager torch rounds in other places, which can move a narrow value to its neighbour."""
        if self.is_exact:
            return torch.equal(found, wanted)
        if found.dtype == torch.int8:  # A block's offset may move by one too.
            return bool((found != wanted).float().mean() < 0.1)
        if not found.is_floating_point():  # A master's low bits, which wrap, and are noise near zero.
            return bool(((found - wanted).int().abs() > 256).float().mean() < 0.02)
        bound = max(1.01 * torch.finfo(found.dtype).eps, 1e-9 if found.dtype == torch.float64 else 2e-5)
        close = torch.isclose(found.double(), wanted.double(), bound, bound / 2, equal_nan=True)
        return bool((~close).sum() <= self.outliers * close.numel())


def _outcome(
    key: KernelKey,
    bind: Bind,
    device: torch.device,
    examples: list[Tensor],
    rows: Sequence[slice],
    advance: Advance | None,
) -> list[Tensor]:
    """All that one run on copies of `examples` may have written, and what it returns."""
    buffers = [buffer.to(device, copy=True) for buffer in examples]
    bucket = _bucket(key, device, buffers, rows, advance)
    results = bind(bucket)()
    # Only so much of these is used, and a share of outliers must not count the rest.
    for index in key.blocked if len(rows) == 1 else ():
        buffers.append(bucket.columns[index][0])
    written = [*buffers, *(cell for column in bucket.cell_columns for cell in column)]
    if key.amax:
        return [*written, results]
    pairs = zip(results if key.reductions else (), key.reductions, strict=True)
    # A sum's error grows with its terms.
    means = [found / (bucket.sizes[0] // found.numel()) if how.op == "sum" else found for found, how in pairs]
    return [*written, *means]


def _bucket(
    key: KernelKey,
    device: torch.device,
    buffers: list[Tensor],
    rows: Sequence[slice],
    advance: Advance | None,
) -> Bucket:
    values = example_scalars(key, key.scalar_count - (advance.measured if advance else 0))
    # The first row takes its scalars by value, and any other by address.
    sets: list[Any] = [tuple(as_tensors(values, device) if index else values) for index in range(len(rows))]
    columns = list(map(list, zip(*(cut(key, buffers, row) for row in rows), strict=True)))
    first_stack, sizes = len(columns) - len(key.broadcast), [row.stop - row.start for row in rows]
    bucket = Bucket(key, device, columns[:first_stack], sizes, sets, list(range(len(rows))), advance=advance)
    bucket.cell_columns = [
        list(torch.full((len(rows),), values[position], dtype=dtype, device=device).unbind())
        for position, dtype in (advance.cells if advance else ())
    ]
    if key.needs_grid:
        stacks = zip(buffers[first_stack:], map(_GRID.shape_of, key.broadcast), strict=True)
        bucket.grid = _GRID
        bucket.broadcast = [buffer[: math.prod(shape)].view(1, *shape) for buffer, shape in stacks]
    return bucket


def _bind_eagerly(bucket: Bucket) -> Callable[[], Any]:
    """The eager target leaves an `advance` to the plan, so it is carried out here."""
    if advance := bucket.advance:
        cells, sets = len(advance.cells), list[tuple[Scalar, ...]]()
        for index, row in enumerate(bucket.rows):
            scalars = bucket.scalar_tensors(index)
            magnitudes = advance.measure.formula(*scalars, *row) if advance.measure else ()
            new = advance.formula(*scalars, *(magnitude.max() for magnitude in magnitudes))
            for column, value in zip(bucket.cell_columns, new[:cells], strict=True):
                column[index].copy_(value)
            sets.append((*scalars, *new[cells:]))
        bucket.scalar_sets = sets
    return eager.prepare(bucket).run
