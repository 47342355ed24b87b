"""Scratch operands and scalars for trying a kernel out.

The scalars are made up, since a real step may be skipped or have an lr of 0.
"""

from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.tracing import TorchDispatchMode
from compiled_optim.ir.kernel import KernelKey, positions_if
from compiled_optim.ir.whole_ops import block_count, kept_whole, reconciled
from compiled_optim.passes.kernel.stage_formula import stages_of

# With this block offset, the int8 bytes from `sample` decode to values near 1.
_OFFSET_OF_ONE = 815


def example_scalars(key: KernelKey, count: int) -> list[float]:
    """Made-up scalars. They are large and unequal, so that a swapped pair or a missing term shows."""
    return [key.examples.get(index, 0.25 + index % 8 / 16) for index in range(count)]


def example_buffers(key: KernelKey, size: int) -> list[Tensor]:
    """Memory for each operand, from which `cut` takes rows."""
    generator = torch.Generator().manual_seed(0)
    # Only a weight and a gradient are sure to be allowed below zero.
    buffers = [sample(dtype, size, index < 2, generator) for index, dtype in enumerate(key.dtypes)]
    for index in key.blocked:
        buffers[index].remainder_(8).add_(_OFFSET_OF_ONE)
    if key.dtypes[0].itemsize == 2 and not stages_of(key):
        _round_half_from_masters(key, buffers)
    return buffers


class _MasterReader(TorchDispatchMode):
    """Records the decoded master that a formula passes to `reconciled`."""

    master: Tensor | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is reconciled.op:
            self.master = args[0].clone()
        return op(*args, **(kwargs or {}))


def _round_half_from_masters(key: KernelKey, buffers: list[Tensor]) -> None:
    """Set every second weight to its rounded master. The others then look as if they were overwritten."""
    row = cut(key, [buffer.clone() for buffer in buffers], slice(0, len(buffers[0])))
    row += positions_if(key.positioned, row)
    with kept_whole(), _MasterReader() as reader:
        key.formula(*as_tensors(example_scalars(key, key.scalar_count)), *row)
    if reader.master is not None:
        buffers[0][::2] = reader.master[::2]


def cut(key: KernelKey, buffers: list[Tensor], row: slice) -> list[Tensor]:
    blocks = slice(row.start, row.start + block_count(row.stop - row.start))
    return [buffer[blocks if index in key.blocked else row] for index, buffer in enumerate(buffers)]


def sample(dtype: torch.dtype, size: int, signed: bool, generator: torch.Generator) -> Tensor:
    values = torch.rand(size, generator=generator, dtype=torch.float32, device="cpu") + 0.5
    if signed:
        values *= torch.randint(2, (size,), generator=generator, device="cpu") * 2 - 1
    if dtype == torch.int8:
        return (values.abs() * 20 + 95).to(dtype)
    return (values if dtype.is_floating_point else (values - 1) * 60000).to(dtype)


def as_tensors(values: list[float], device: torch.device | str = "cpu") -> list[Tensor]:
    return [torch.full((), value, dtype=torch.float64, device=device) for value in values]
