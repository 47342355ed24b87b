"""Transformer Engine's FusedSGD, on SGD's rule."""

from typing import Any

from torch.optim.optimizer import ParamsT, required

from compiled_optim.optim.base import non_default
from compiled_optim.optim.fused_base import FusedBase
from compiled_optim.rules.rule import Group
from compiled_optim.rules.sgd import SGDRule
from compiled_optim.state.spec import OptimizerSpec
from compiled_optim.storage.options import DEFAULTS


class FusedSGDRule(SGDRule):
    def sparse_refusal(self, group: Group) -> str | None:
        return "FusedSGD does not support sparse gradients"


class FusedSGD(FusedBase):
    """SGD with the arguments and checkpoints of Transformer Engine's `FusedSGD`.

    Args:
        wd_after_momentum: add the weight decay to the update, and not to the momentum's input.
        materialize_master_grads: for apex's amp, and unused.
        fused, cautious_weight_decay, max_grad_norm, skip_nonfinite, norm_group: as in `RuleOptimizer`.

    Example:
        >>> optimizer = co.FusedSGD(model.parameters(), lr=0.1, momentum=0.9, fused=True)
    """

    _SETTINGS = ("wd_after_momentum", "materialize_master_grads", "set_grad_none")

    def __init__(
        self,
        params: ParamsT,
        lr: Any = required,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
        fused: bool | None = None,
        cautious_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        norm_group: Any = None,
    ) -> None:
        for name, value in {
            "learning rate": lr,
            "momentum value": momentum,
            "weight_decay value": weight_decay,
        }.items():
            if value is not required and value < 0:
                raise ValueError(f"Invalid {name}: {value}")
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        options = non_default({"fused": fused, "cautious_weight_decay": cautious_weight_decay})
        super().__init__(params, {**defaults, "nesterov": nesterov, **options})
        self.wd_after_momentum, self.materialize_master_grads = wd_after_momentum, materialize_master_grads
        self._keep_set_grad_none(set_grad_none)
        self._set_norm_options(max_grad_norm, skip_nonfinite, norm_group)

    def _optimizer_spec(self) -> OptimizerSpec:
        return OptimizerSpec(
            FusedSGDRule, {**DEFAULTS, "decoupled_weight_decay": bool(self.wd_after_momentum)}
        )
