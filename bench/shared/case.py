"""What one comparison runs on."""

import math
from dataclasses import dataclass

import torch

from bench.shared.optimizers import OPTIMIZERS
from bench.shared.parameter_sets import PARAMETER_SETS, Shape

DTYPES = {"fp32": torch.float32, "fp64": torch.float64, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Case:
    optimizer: str
    params: str
    dtype: str
    device: str = "cpu"
    target: str = "auto"

    def __str__(self) -> str:
        return f"{self.optimizer} {self.params} {self.dtype} on {self.device}"

    @property
    def shapes(self) -> list[Shape]:
        return PARAMETER_SETS[self.params]

    @property
    def elements(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    @property
    def weight_bytes(self) -> int:
        return self.elements * DTYPES[self.dtype].itemsize

    @property
    def resident_bytes(self) -> int:
        """Weights, gradients and state."""
        return self.weight_bytes * (2 + len(OPTIMIZERS[self.optimizer].state_keys))

    @property
    def moved_bytes(self) -> int:
        """The least a step can move: it reads everything once and writes all but the gradients."""
        return 2 * self.resident_bytes - self.weight_bytes
