"""Lamb and Lars, which scale each tensor's update to its norm. Arguments and state are timm's."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from compiled_optim.optim.base import RuleOptimizer, require_betas, require_not_negative
from compiled_optim.rules.lamb import LambRule
from compiled_optim.rules.lars import LarsRule


class Lamb(RuleOptimizer):
    """LAMB (You et al., 2020), with `RuleOptimizer`'s keywords. Unlike timm's, it clips only if asked to.

    Args:
        grad_averaging: weigh the gradient by `1 - beta1` in the first moment.
        trust_clip: never scale an update up.
        always_adapt: scale the updates of groups without weight decay too.
        decoupled_decay: shrink the weights first, and leave the decay out of the update's norm.

    Example:
        >>> optimizer = co.Lamb(model.parameters(), lr=1e-3, fused=True)
    """

    rule = LambRule
    _clips_as_saved = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        *,
        trust_clip: bool = False,
        always_adapt: bool = False,
        decoupled_decay: bool = False,
        **options: Any,
    ) -> None:
        require_not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        require_betas(betas, 2)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        choices = {
            "bias_correction": bias_correction,
            "grad_averaging": grad_averaging,
            "trust_clip": trust_clip,
        }
        choices |= {"always_adapt": always_adapt, "decoupled_decay": decoupled_decay}
        super().__init__(params, {**defaults, **choices}, **options)


class Lars(RuleOptimizer):
    """LARS (You et al., 2017): SGD with a rate for each tensor. It takes `RuleOptimizer`'s keywords.

    Args:
        trust_coeff: the update's norm as a share of the weight's, before `lr`.
        trust_clip: LARC, in which a tensor's own rate replaces `lr` only where it is smaller.
        always_adapt: scale the gradients of groups without weight decay too.

    Example:
        >>> optimizer = co.Lars(model.parameters(), lr=1.0, momentum=0.9, weight_decay=1e-4, fused=True)
    """

    rule = LarsRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        trust_coeff: float = 0.001,
        eps: float = 1e-8,
        trust_clip: bool = False,
        always_adapt: bool = False,
        **options: Any,
    ) -> None:
        rates = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "trust_coeff": trust_coeff,
            "eps": eps,
        }
        require_not_negative(**rates)
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        choices = {"nesterov": nesterov, "trust_clip": trust_clip, "always_adapt": always_adapt}
        super().__init__(params, {**rates, "dampening": dampening, **choices}, **options)
