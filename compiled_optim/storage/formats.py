"""`Format`: how one tensor is stored. It is widened on load, and rounded once on store."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from compiled_optim.ir.stages import StateShape
from compiled_optim.storage import blocks
from compiled_optim.storage.bits import power_above
from compiled_optim.storage.rounding import round_root_stochastically, round_stochastically

FP8 = torch.float8_e4m3fn
# State may have one number for each of these. Rows and columns are those of the last two dimensions.
SHAPES = ("rows", "columns", "tensor")
# The largest scaled value. Each is a power of two, which leaves room to round up.
_LIMITS = {torch.float16: 2.0**15, FP8: 2.0**8}
# fp8 has no infinity. In a second moment its largest value, which is above the limit, stands for one.
_FP8_INFINITY = torch.finfo(FP8).max
_NARROW = (torch.bfloat16, torch.float16, FP8)


def widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


@dataclass(frozen=True)
class Format:
    # None is the weight's dtype, or any wider one that the tensor already has. It is never scaled.
    dtype: torch.dtype | None = None
    stochastic: bool = False
    second_moment: bool = False
    # One of `SHAPES`, a function of the weight's shape, or None for that shape itself.
    shape: StateShape | None = None

    @property
    def blocked(self) -> bool:
        """Whether it is int8, with an offset for each block in place of a scale. See blocks.py."""
        return self.dtype == torch.int8

    def shape_for(self, weight: Sequence[int]) -> tuple[int, ...]:
        if callable(self.shape):
            return tuple(self.shape(tuple(weight)))
        sizes = list(weight)
        if self.shape == "tensor" or not sizes:
            return ()
        if self.shape == "rows":
            sizes[-1] = 1
        elif self.shape == "columns" and len(sizes) > 1:
            sizes[-2] = 1
        return tuple(sizes)

    @property
    def scaled(self) -> bool:
        """Whether each tensor has a scale. That is a power of two, so changing it rounds nothing in range."""
        return self.dtype in _LIMITS

    @property
    def keeps_root(self) -> bool:
        """Whether the square root is stored. fp8 has too little range for a second moment itself."""
        return self.second_moment and self.dtype == FP8

    def dtype_for(self, weight: torch.dtype, found: torch.dtype | None = None) -> torch.dtype:
        return self.dtype or (weight if found is None else torch.promote_types(weight, found))

    def decode(self, stored: Tensor, scale: Tensor | None) -> Tensor:
        if self.blocked:
            return blocks.decode(stored, scale, not self.second_moment)  # type: ignore[arg-type]
        value = widened(stored)
        if self.keeps_root:
            value = torch.where(value == _FP8_INFINITY, math.inf, value)
        value = value if scale is None else value * scale
        return value * value if self.keeps_root else value

    def encode(
        self, value: Tensor, dtype: torch.dtype, scale: Tensor | None, noise: Callable[[], Tensor] | None
    ) -> Tensor:
        if scale is not None:
            value = (value.sqrt() if self.keeps_root else value).float() * scale.reciprocal()
            if self.second_moment:
                # A second moment must not round to zero, or the next update would divide by eps alone.
                smallest = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
                value = torch.where((value > 0) & (value < smallest), smallest, value)
        if self.stochastic and noise is not None and dtype in _NARROW:
            rounding = round_root_stochastically if self.keeps_root else round_stochastically
            return rounding(value.float(), dtype, noise())
        return (value.clamp(max=_FP8_INFINITY) if self.keeps_root else value).to(dtype)

    def scale_for(self, amax: Tensor) -> Tensor:
        """The scale for a tensor whose largest `magnitudes` is `amax`."""
        assert self.dtype is not None
        # Any smaller, and the least stored value would decode to a subnormal.
        least = 2.0**-50 if self.keeps_root else 2.0**-100
        needed = (amax.sqrt() if self.keeps_root else amax) * (1 / _LIMITS[self.dtype])
        return power_above(needed.clamp(min=least))

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        return f"scaled {name}" if self.scaled else name


def magnitudes(value: Tensor) -> Tensor:
    """Absolute values, with 0 for inf and NaN, so that one of those cannot ruin the tensor's scale."""
    value = value.float()
    return torch.where(value.abs() < math.inf, value, 0.0).abs()
