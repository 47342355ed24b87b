"""Muon one matrix at a time, as torch has it, but with products in the weights' own dtype."""

import torch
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
                x = (x.T if rows > columns else x) / x.norm().clamp(min=1e-7)
                for _ in range(5):
                    gram = x @ x.T
                    x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.sub_(x.T if rows > columns else x, alpha=group["lr"] * max(1, rows / columns) ** 0.5)
