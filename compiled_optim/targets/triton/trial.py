"""Compares a program with eager torch on scratch tensors, before it is trusted with a weight.

The eager side runs on the CPU. The scalars are made up, since a real step may be skipped or have an lr of 0.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.kernel import Advance, KernelKey, positions
from compiled_optim.ir.ops import FLOATS
from compiled_optim.targets.base import Bucket, TargetError
from compiled_optim.targets.triton.programs import NormProgram, NormRows, UpdateProgram
from compiled_optim.targets.triton.runtime import Queue
from compiled_optim.targets.triton.source import BLOCK, NORM_BLOCK
from compiled_optim.targets.triton.tables import Tables

# In one buffer: a whole block with a tail, and a misaligned view. What lies around them must not change.
_ROWS = (slice(0, BLOCK + 37), slice(BLOCK + 49, BLOCK + 150))
_LENGTH = BLOCK + 160


def try_update(program: UpdateProgram, queue: Queue, key: KernelKey, advance: Advance | None) -> None:
    generator = torch.Generator().manual_seed(0)
    # Only a weight and a gradient are sure to be allowed below zero.
    expected = [_sample(dtype, _LENGTH, index < 2, generator) for index, dtype in enumerate(key.dtypes)]
    found = [tensor.to(queue.device, copy=True) for tensor in expected]
    given = key.scalar_count - (advance.measured if advance else 0)
    values = [key.examples.get(index, 0.25 + index % 8 / 16) for index in range(given)]
    cells = [
        torch.full((len(_ROWS),), values[position], dtype=dtype, device=queue.device)
        for position, dtype in (advance.cells if advance else ())
    ]
    # One row takes its scalars by value, and the other by address.
    sets: list[Any] = [tuple(values), tuple(_scalars(values, queue.device))]
    columns = [[tensor[row] for row in _ROWS] for tensor in found]
    bucket = Bucket(key, queue.device, columns, [row.stop - row.start for row in _ROWS], sets, [0, 1])
    bucket.advance, bucket.cells = advance, array("Q", [c.data_ptr() for own in cells for c in own.unbind()])
    amax = program.bind(queue, Tables(), bucket)()

    for index, row in enumerate(_ROWS):
        scalars, tensors = _scalars(values, torch.device("cpu")), [tensor[row] for tensor in expected]
        if advance is not None:
            magnitudes = advance.measure.formula(*scalars, *tensors) if advance.measure else ()
            new = advance.formula(*scalars, *(own.max() for own in magnitudes))
            _compare(key, [own[index] for own in cells], new[: len(cells)])
            scalars += new[len(cells) :]
        result = key.formula(*scalars, *tensors, *([positions(tensors[0])] if key.positioned else []))
        if amax is not None:
            _compare(key, amax[index].unbind(), [own.max() for own in result])
    _compare(key, found, expected)


def try_norm(
    program: NormProgram, queue: Queue, finish: Callable[..., Any], count: int, dtypes: Sequence[torch.dtype]
) -> None:
    generator = torch.Generator().manual_seed(0)
    samples = [_sample(dtype, BLOCK + 9, True, generator) for dtype in FLOATS]
    samples.append(_sample(torch.float32, NORM_BLOCK + 9, True, generator))
    tensors = [*(sample.to(queue.device) for sample in samples), samples[0].to(queue.device)[1:99]]
    norm = torch.cat([own.double() for own in (*samples, samples[0][1:99])]).norm()
    values = [0.25 * (index + 1) for index in range(count)]
    outputs = [torch.full((), -1, dtype=dtype, device=queue.device) for dtype in dtypes]
    program.run(queue, Tables(), NormRows(tensors).locate(tensors), _scalars(values, queue.device), outputs)
    _compare("the gradient norm", outputs, finish(norm, *_scalars(values, torch.device("cpu"))))


def _scalars(values: list[float], device: torch.device) -> list[Tensor]:
    return [torch.full((), value, dtype=torch.float64, device=device) for value in values]


def _sample(dtype: torch.dtype, size: int, signed: bool, generator: torch.Generator) -> Tensor:
    values = torch.rand(size, generator=generator, dtype=torch.float32, device="cpu") + 0.5
    if signed:
        values *= torch.randint(2, (size,), generator=generator, device="cpu") * 2 - 1
    return (values if dtype.is_floating_point else (values - 1) * 60000).to(dtype)


def _compare(what: object, found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for own, wanted in zip(found, expected, strict=True):
        if not _agree(own.cpu(), wanted):
            raise TargetError(f"the triton kernel for {what} failed its check against eager torch")


def _agree(found: Tensor, wanted: Tensor) -> bool:
    """Eager torch rounds in other places, which can move a narrow value to its neighbour."""
    if not found.is_floating_point():  # A master's low bits, which wrap, and are noise in a value near zero.
        return bool(((found - wanted).int().abs() > 256).float().mean() < 0.02)
    bound = max(1.01 * torch.finfo(found.dtype).eps, 1e-9 if found.dtype == torch.float64 else 2e-5)
    return torch.allclose(found.double(), wanted.double(), bound, bound / 2, equal_nan=True)
