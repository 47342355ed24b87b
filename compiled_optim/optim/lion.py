"""Lion, which torch.optim lacks. Its arguments and state are those of the authors' code."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from compiled_optim.optim.base import RuleOptimizer, require_betas, require_not_negative
from compiled_optim.rules.lion import LionRule


class Lion(RuleOptimizer):
    """Lion (Chen et al., 2023), with `RuleOptimizer`'s keywords. It steps by the sign of a momentum.

    Args:
        lr: usually 3 to 10 times smaller than AdamW's, with `weight_decay` as much larger.
        betas: the weight of the momentum in the update, and in its own next value.

    Example:
        >>> optimizer = co.Lion(model.parameters(), lr=1e-4, weight_decay=0.1, fused=True)
    """

    rule = LionRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        require_not_negative(lr=lr, weight_decay=weight_decay)
        require_betas(betas, 2, allows_one=True)
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, **options)
