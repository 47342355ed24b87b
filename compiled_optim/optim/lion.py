"""Lion, which torch.optim lacks. Its arguments and state are those of the paper's own code."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from compiled_optim.optim.base import RuleOptimizer
from compiled_optim.rules.lion import LionRule


class Lion(RuleOptimizer):
    """Lion (Chen et al., 2023), with `RuleOptimizer`'s keywords. Compiled if `fused=True`."""

    rule = LionRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        if not lr >= 0:
            raise ValueError(f"Invalid learning rate: {lr}")
        for index, beta in enumerate(betas):
            if not 0 <= beta <= 1:
                raise ValueError(f"Invalid beta parameter at index {index}: {beta}")
        if not weight_decay >= 0:
            raise ValueError(f"Invalid weight_decay value: {weight_decay}")
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, **options)
