"""A model that is only weights, and the process group of one rank that engines need for it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        context.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return (None, *context.gradients)


class Weights(torch.nn.Module):
    """Its loss has the gradients that it is called with, so backward costs only the engine's part."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        for index, weight in enumerate(weights):
            self.register_parameter(f"weight{index}", torch.nn.Parameter(weight.clone()))

    def forward(self, gradients: list[Tensor]) -> Tensor:
        return _WithGradients.apply(gradients, *self.parameters())


@contextlib.contextmanager
def one_rank() -> Iterator[None]:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
