"""AdEMAMix, with the arguments of the authors' code."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from compiled_optim.optim.base import RuleOptimizer, require_betas, require_not_negative
from compiled_optim.rules.ademamix import AdEMAMixRule


class AdEMAMix(RuleOptimizer):
    """AdamW plus a slow average of the gradient (Pagliardini et al., 2024), with `RuleOptimizer`'s keywords.

    Args:
        betas: for the fast average, the second moment and the slow average.
        alpha: the weight of the slow average.
        beta3_warmup, alpha_warmup: the number of steps over which these two rise, or None.

    Example:
        >>> optimizer = co.AdEMAMix(model.parameters(), alpha=5.0, alpha_warmup=10_000, beta3_warmup=10_000)
    """

    rule = AdEMAMixRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 2.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        rates = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        warmups = {"beta3_warmup": beta3_warmup, "alpha_warmup": alpha_warmup}
        require_not_negative(**rates, **{name: steps or 0 for name, steps in warmups.items()})
        require_betas(betas, 3)
        super().__init__(params, {**rates, "betas": betas, **warmups}, **options)
