"""Muon for a whole model: torch's arguments and checkpoints, and AdamW for the groups that ask for it."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from compiled_optim.optim.base import RuleOptimizer, require_betas
from compiled_optim.optim.muon_options import checked_options
from compiled_optim.rules.muon import MuonRule, is_flattened, split_fits
from compiled_optim.rules.normuon import NorMuonRule
from compiled_optim.state.spec import OptimizerSpec
from compiled_optim.state.validate import describe

_TorchMuon: Any = getattr(torch.optim, "Muon", torch.optim.Optimizer)
Coefficients = str | Sequence[float] | Sequence[Sequence[float]]


class Muon(RuleOptimizer, _TorchMuon):
    """Momentum whose update is orthogonalised (Jordan et al., 2024), with `RuleOptimizer`'s keywords.

    A group with `"algorithm": "adamw"` is stepped by AdamW, and may give its `betas` and `eps`. That is for
    embeddings, the output layer, biases and norms, which `muon_groups` finds.

    Args:
        ns_coefficients: three numbers for all rounds, "polar_express", or a list with three for each round.
            The length of such a list takes the place of `ns_steps`.
        adjust_lr_fn: "original" or None, "spectral_unclamped", or "match_rms_adamw", with which AdamW's lr
            suits Muon too.
        split: treat blocks of rows, such as heads, as separate matrices: their number, or a list of sizes.
        flatten: whether a weight of 3 or more dimensions is one matrix, as a convolution's is, or a stack of
            matrices, as experts' are. By default 3 dimensions are a stack, and more are flattened.
        process_group: the ranks of `DistributedDataParallel`, which then share the matrices out among them.

    Example:
        >>> optimizer = co.Muon(co.muon_groups(model, adamw={"lr": 3e-4}), lr=0.02, fused=True)
    """

    rule: ClassVar[type[MuonRule]] = MuonRule
    _algorithms: tuple[str, ...] = ("muon",)
    _adamw_betas = (0.9, 0.999)
    _more_defaults: Mapping[str, Any] = {}
    # It is not pickled.
    process_group: Any = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        flatten: bool | None = None,
        split: int | Sequence[int] | None = None,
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
        defaults |= {"adjust_lr_fn": adjust_lr_fn, **self._more_defaults}
        # Left at their defaults, these stay out of the groups, which are then torch's.
        defaults |= {name: on for name, on in {"flatten": flatten, "split": split}.items() if on is not None}
        self.process_group = process_group
        super().__init__(params, defaults | checked_options(defaults), **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and param_group.get("algorithm") == "adamw":
            require_betas(param_group.setdefault("betas", self._adamw_betas), 2)
            param_group.setdefault("eps", 1e-8)
        elif isinstance(param_group, dict):
            if (algorithm := param_group.get("algorithm", "muon")) not in self._algorithms:
                raise ValueError(
                    f'algorithm must be "{self._algorithms[0]}" or "adamw", but is {algorithm!r}'
                )
            param_group.update(checked_options({**self.defaults, **param_group}))
        super().add_param_group(param_group)
        if problem := self._why_unfit(self.param_groups[-1]):
            self.param_groups.pop()
            raise ValueError(problem)

    def load_state_dict(self, state_dict: StateDict) -> None:
        with self.register_load_state_dict_pre_hook(_refuse_normuon):
            super().load_state_dict(state_dict)

    def _why_unfit(self, group: dict[str, Any]) -> str | None:
        split = group.get("split")
        for param in () if group.get("algorithm") == "adamw" else group["params"]:
            if param.dim() < 2:
                return (
                    f"Muon needs a matrix, but {describe(self.param_groups, param)} has shape "
                    f'{tuple(param.shape)}. Put it in a group with "algorithm": "adamw", as muon_groups does'
                )
            rows = param.shape[0 if is_flattened(group.get("flatten"), param.dim()) else -2]
            if split is not None and not split_fits(split, rows):
                return f"split={split} does not fit the {rows} rows of {describe(self.param_groups, param)}"
        return None

    def _optimizer_spec(self) -> OptimizerSpec:
        return OptimizerSpec(self.rule, {"process_group": self.process_group}, widens_fp16=True)


def _refuse_normuon(optimizer: Any, checkpoint: StateDict) -> None:
    """Refuse a NorMuon checkpoint. It has all of Muon's keys, so it would load and change the formula."""
    if issubclass(optimizer.rule, NorMuonRule):
        return
    if any(
        isinstance(state, dict) and "variance_neuron" in state
        for state in checkpoint.get("state", {}).values()
    ):
        raise ValueError(
            f"The checkpoint does not fit {type(optimizer).__name__}: it has NorMuon's state "
            "'variance_neuron'. Load it into NorMuon"
        )


class NorMuon(Muon):
    """Muon with each row's step scaled by its running size (Li et al., 2025). The defaults are dion's.

    It takes `Muon`'s arguments and groups. An AdamW group's `betas` default to (0.9, 0.95).

    Args:
        muon_beta2: the decay of each row's mean square.

    Example:
        >>> optimizer = co.NorMuon(co.muon_groups(model), cautious_weight_decay=True, fused=True)
    """

    rule = NorMuonRule
    _algorithms = ("normuon", "muon")
    _adamw_betas = (0.9, 0.95)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.01,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        nesterov: bool = False,
        ns_coefficients: Coefficients = "polar_express",
        eps: float = 1e-8,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "spectral_unclamped",
        *,
        muon_beta2: float = 0.95,
        **options: Any,
    ) -> None:
        if not 0 <= muon_beta2 < 1:
            raise ValueError(f"muon_beta2 must be at least 0 and below 1, but is {muon_beta2}")
        self._more_defaults = {"muon_beta2": muon_beta2}
        super().__init__(
            params,
            lr,
            weight_decay,
            momentum,
            nesterov,
            ns_coefficients,
            eps,
            ns_steps,
            adjust_lr_fn,
            **options,
        )
