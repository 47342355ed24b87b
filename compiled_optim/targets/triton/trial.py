"""Compares a Triton program with eager torch on scratch tensors, before it is trusted with a weight."""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.kernel import Advance, KernelKey, positions
from compiled_optim.ir.ops import FLOATS
from compiled_optim.ir.stages import Grid
from compiled_optim.targets import eager
from compiled_optim.targets.base import Bucket, TargetError
from compiled_optim.targets.trial import (
    agree,
    as_tensors,
    cut,
    example_buffers,
    example_operands,
    example_scalars,
    sample,
)
from compiled_optim.targets.triton.programs import NormProgram, NormRows, UpdateProgram
from compiled_optim.targets.triton.runtime import Queue
from compiled_optim.targets.triton.source import BLOCK, NORM_BLOCK
from compiled_optim.targets.triton.stage import StageProgram
from compiled_optim.targets.triton.tables import Tables

# In one buffer: a whole block with a tail, and a misaligned view. What lies around them must not change.
_ROWS = (slice(0, BLOCK + 37), slice(BLOCK + 49, BLOCK + 150))
_LENGTH = BLOCK + 160


def try_update(program: UpdateProgram, queue: Queue, key: KernelKey, advance: Advance | None) -> None:
    expected = example_buffers(key, _LENGTH)
    found = [tensor.to(queue.device, copy=True) for tensor in expected]
    values = example_scalars(key, key.scalar_count - (advance.measured if advance else 0))
    cells = [
        torch.full((len(_ROWS),), values[position], dtype=dtype, device=queue.device)
        for position, dtype in (advance.cells if advance else ())
    ]
    # One row takes its scalars by value, and the other by address.
    sets: list[Any] = [tuple(values), tuple(as_tensors(values, queue.device))]
    columns = list(map(list, zip(*(cut(key, found, row) for row in _ROWS), strict=True)))
    bucket = Bucket(key, queue.device, columns, [row.stop - row.start for row in _ROWS], sets, [0, 1])
    bucket.advance, bucket.cells = advance, array("Q", [c.data_ptr() for own in cells for c in own.unbind()])
    amax = program.bind(queue, Tables(), bucket)()

    for index, row in enumerate(_ROWS):
        scalars, tensors = as_tensors(values), cut(key, expected, row)
        if advance is not None:
            magnitudes = advance.measure.formula(*scalars, *tensors) if advance.measure else ()
            new = advance.formula(*scalars, *(own.max() for own in magnitudes))
            _compare(key, [own[index] for own in cells], new[: len(cells)])
            scalars += new[len(cells) :]
        result = key.formula(*scalars, *tensors, *([positions(tensors[0])] if key.positioned else []))
        if amax is not None:
            _compare(key, amax[index].unbind(), [own.max() for own in result])
    _compare(key, found, expected)


def try_stage(program: StageProgram, queue: Queue, key: KernelKey, advance: None) -> None:
    grid, runs = Grid(2, 35, 96), list[list[Tensor]]()
    size, first = math.prod(grid), len(key.dtypes) - len(key.broadcast)
    for device in (queue.device, torch.device("cpu")):
        operands = [tensor.to(device) for tensor in example_operands(key, size)]
        shapes = map(grid.shape_of, key.broadcast)
        stacks = [
            own[: math.prod(shape)].view(1, *shape)
            for own, shape in zip(operands[first:], shapes, strict=True)
        ]
        sets: Any = [tuple(example_scalars(key, key.scalar_count))]
        bucket = Bucket(
            key, device, [[own] for own in operands[:first]], [size], sets, [0], grid=grid, broadcast=stacks
        )
        results = eager.prepare(bucket).run() if runs else program.bind(queue, Tables(), bucket)()
        # A sum's error grows with its terms.
        terms = [
            size // own.numel() if how.op == "sum" else 1
            for own, how in zip(results, key.reductions, strict=True)
        ]
        runs.append([*operands, *(own / count for own, count in zip(results, terms, strict=True))])
    _compare(key, *runs)


def try_norm(
    program: NormProgram, queue: Queue, finish: Callable[..., Any], count: int, dtypes: Sequence[torch.dtype]
) -> None:
    generator = torch.Generator().manual_seed(0)
    samples = [sample(dtype, BLOCK + 9, True, generator) for dtype in FLOATS]
    samples.append(sample(torch.float32, NORM_BLOCK + 9, True, generator))
    tensors = [*(own.to(queue.device) for own in samples), samples[0].to(queue.device)[1:99]]
    norm = torch.cat([own.double() for own in (*samples, samples[0][1:99])]).norm()
    values = [0.25 * (index + 1) for index in range(count)]
    outputs = [torch.full((), -1, dtype=dtype, device=queue.device) for dtype in dtypes]
    program.run(queue, Tables(), NormRows(tensors).locate(tensors), as_tensors(values, queue.device), outputs)
    _compare("the gradient norm", outputs, finish(norm, *as_tensors(values)))


def _compare(what: object, found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for own, wanted in zip(found, expected, strict=True):
        if not agree(own, wanted):
            raise TargetError(f"the triton kernel for {what} failed its check against eager torch")
