"""Muon for a whole model: torch's arguments and checkpoints, and AdamW for the groups that ask for it."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from compiled_optim.optim.base import RuleOptimizer, require_betas
from compiled_optim.rules.muon import MuonRule
from compiled_optim.state.spec import OptimizerSpec
from compiled_optim.state.validate import describe

_TorchsMuon: Any = getattr(torch.optim, "Muon", torch.optim.Optimizer)


class Muon(RuleOptimizer, _TorchsMuon):
    """Momentum whose update is orthogonalised (Jordan et al., 2024), with `RuleOptimizer`'s keywords.

    A group with `"algorithm": "adamw"` is stepped by AdamW, and may give its `betas` and `eps`. That is for
    embeddings, the output layer, biases and norms.

    Args:
        adjust_lr_fn: "original" or None, or "match_rms_adamw", with which AdamW's lr suits Muon too.
        flatten: whether a weight of 3 or more dimensions is one matrix, as a convolution's is, or a stack of
            matrices, as experts' are. By default 3 dimensions are a stack, and more are flattened.
        process_group: the ranks of `DistributedDataParallel`, which then share the matrices out among them.

    Example:
        >>> groups = [{"params": hidden_matrices}, {"params": others, "algorithm": "adamw", "lr": 3e-4}]
        >>> optimizer = co.Muon(groups, lr=0.02, fused=True)
    """

    rule = MuonRule
    # It is not pickled.
    process_group: Any = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        flatten: bool | None = None,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        if isinstance(lr, Tensor) and lr.numel() != 1:
            raise ValueError("Tensor lr must be 1-element")
        for name, value in {"Learning rate": lr, "momentum": momentum, "weight decay": weight_decay}.items():
            if not value >= 0:
                raise ValueError(f"{name} should be >= 0 but is: {value}")
        defaults: dict[str, Any] = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
        }
        defaults |= {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps}
        defaults |= {"adjust_lr_fn": adjust_lr_fn, **({} if flatten is None else {"flatten": flatten})}
        self.process_group = process_group
        super().__init__(params, defaults, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and param_group.get("algorithm") == "adamw":
            require_betas(param_group.setdefault("betas", (0.9, 0.999)), 2)
            param_group.setdefault("eps", 1e-8)
        super().add_param_group(param_group)
        if problem := self._why_unfit(self.param_groups[-1]):
            self.param_groups.pop()
            raise ValueError(problem)

    def _why_unfit(self, group: dict[str, Any]) -> str | None:
        if (algorithm := group.get("algorithm", "muon")) != "muon":
            return (
                None if algorithm == "adamw" else f'algorithm must be "muon" or "adamw", but is {algorithm!r}'
            )
        if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
            return f"Adjust learning rate function {group['adjust_lr_fn']} is not supported"
        if len(group["ns_coefficients"]) != 3 or not 0 <= group["ns_steps"] < 100:
            return "ns_coefficients must have 3 values, and ns_steps must be from 0 to 99"
        for param in (param for param in group["params"] if param.dim() < 2):
            name = describe(self.param_groups, param)
            return (
                f"Muon needs a matrix, but {name} has shape {tuple(param.shape)}. "
                'Put it in a group with "algorithm": "adamw"'
            )
        return None

    def _optimizer_spec(self) -> OptimizerSpec:
        return OptimizerSpec(self.rule, {"process_group": self.process_group}, guards_fp16=True)
