"""Muon one matrix at a time, as torch has it, but with products in the weights' own dtype."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT


class MuonLoop(torch.optim.Optimizer):
    def __init__(self, params: ParamsT, lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for param in group["params"]:
                state, (rows, columns) = self.state[param], param.shape
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(param)
                x = param.grad.lerp(state["momentum_buffer"].lerp_(param.grad, 0.05), 0.95)
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.sub_(_iterated(x), alpha=group["lr"] * max(1, rows / columns) ** 0.5)


class IterationLoop(NamedTuple):
    """That loop's Newton-Schulz iteration alone. It keeps no momentum and writes no weight."""

    params: list[Tensor]

    def step(self) -> None:
        for param in self.params:
            assert param.grad is not None
            _iterated(param.grad)


def _iterated(matrix: Tensor) -> Tensor:
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix) / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if is_tall else x
