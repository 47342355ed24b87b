"""Scratch inputs for trying a kernel out before it touches a weight, and the comparison with eager torch.

The eager side runs on the CPU. The scalars are made up, since a real step may be skipped or have an lr of 0.
"""

import torch
from torch import Tensor

from compiled_optim.ir.kernel import KernelKey

SIZE = 1027
# Where terms cancel, an NPU's own division and roots can move an element further than any fixed bound.
NPU_OUTLIERS = 0.005


def example_scalars(key: KernelKey, count: int) -> list[float]:
    """Large and unequal, so that two that are swapped or a term that is missing shows."""
    return [key.examples.get(index, 0.25 + index % 8 / 16) for index in range(count)]


def example_operands(key: KernelKey, size: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    # Only a weight and a gradient are sure to be allowed below zero.
    return [sample(dtype, size, index < 2, generator) for index, dtype in enumerate(key.dtypes)]


def sample(dtype: torch.dtype, size: int, signed: bool, generator: torch.Generator) -> Tensor:
    values = torch.rand(size, generator=generator, dtype=torch.float32, device="cpu") + 0.5
    if signed:
        values *= torch.randint(2, (size,), generator=generator, device="cpu") * 2 - 1
    return (values if dtype.is_floating_point else (values - 1) * 60000).to(dtype)


def as_tensors(values: list[float], device: torch.device | str = "cpu") -> list[Tensor]:
    return [torch.full((), value, dtype=torch.float64, device=device) for value in values]


def agree(found: Tensor, wanted: Tensor, outliers: float = 0.0) -> bool:
    """Eager torch rounds in other places, which can move a narrow value to its neighbour."""
    if not found.is_floating_point():  # A master's low bits, which wrap, and are noise in a value near zero.
        return bool(((found.cpu() - wanted).int().abs() > 256).float().mean() < 0.02)
    bound = max(1.01 * torch.finfo(found.dtype).eps, 1e-9 if found.dtype == torch.float64 else 2e-5)
    close = torch.isclose(found.cpu().double(), wanted.double(), bound, bound / 2, equal_nan=True)
    return bool((~close).sum() <= outliers * close.numel())
