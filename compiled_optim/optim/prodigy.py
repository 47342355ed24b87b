"""Prodigy, with the arguments and the checkpoints of the `prodigyopt` package."""

import functools
import math
import numbers
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from compiled_optim._torch.dynamo import run_while_tracing
from compiled_optim._torch.sharding import is_flattened
from compiled_optim.optim.base import RuleOptimizer, require_betas, require_not_negative
from compiled_optim.rules.prodigy import ProdigyRule
from compiled_optim.rules.rule import Group
from compiled_optim.rules.terms import python_max
from compiled_optim.state.bookkeeping import Bookkeeping
from compiled_optim.state.empty_master import holds_master
from compiled_optim.state.groups import params_in
from compiled_optim.state.init import adopt, init_or_convert_state
from compiled_optim.state.refresh import read_weight
from compiled_optim.state.shards import is_sharded, local
from compiled_optim.state.spec import OptimizerSpec, spec_of
from compiled_optim.step.emit import as_input

# There is one estimate for all groups, so the first group's values of these hold for all.
_SHARED = (
    *ProdigyRule.group_keys,
    "betas",
    "beta3",
    "d_coef",
    "growth_rate",
    "use_bias_correction",
    "decouple",
)


class Prodigy(RuleOptimizer):
    """Adam that finds its step size (Mishchenko and Defazio, 2024). It takes `RuleOptimizer`'s keywords.

    Args:
        lr: a factor on the step size `d`. Leave it at 1. All groups have the same one, or 0.
        beta3: for the sums that estimate `d`. By default, the root of `betas[1]`.
        decouple: decay the weights as AdamW does, and not as Adam does.
        safeguard_warmup: leave `lr` out of the estimate's denominator, so that a warm-up does not inflate it.
        d0, d_coef, growth_rate: the first `d`, a factor on its estimate, and the most it may grow in a step.
        fsdp_in_use: not needed, since the estimate always spans the shards of torch's FSDP.
        slice_p: estimate `d` from every p-th element, which shrinks two of the four state tensors.

    Example:
        >>> optimizer = co.Prodigy(model.parameters(), weight_decay=0.01, fused=True)
    """

    rule = ProdigyRule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **options: Any,
    ) -> None:
        positive = {"eps": eps, "d0": d0, "d_coef": d_coef, "growth_rate": growth_rate}
        for name in (name for name, value in positive.items() if not value > 0):
            raise ValueError(f"{name} must be above 0, but is {positive[name]}")
        require_not_negative(lr=lr, weight_decay=weight_decay)
        require_betas(betas, 2)
        require_betas((*betas, beta3 or 0), 3, allows_one=True)
        defaults = {
            "lr": lr,
            "betas": betas,
            "beta3": beta3,
            "weight_decay": weight_decay,
            "decouple": decouple,
            "use_bias_correction": use_bias_correction,
            "safeguard_warmup": safeguard_warmup,
            "fsdp_in_use": fsdp_in_use,
            "slice_p": slice_p,
        }
        estimate = {"d": d0, "d_max": d0, "d_numerator": 0.0, "d_denom": 0.0, "d_hat": d0, "k": 0}
        super().__init__(params, {**defaults, **positive, **estimate}, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            stride = param_group.get("slice_p", self.defaults["slice_p"])
            if not isinstance(stride, numbers.Integral) or stride < 1:
                raise ValueError(f"slice_p must be a whole number from 1 up, but is {stride!r}")
        super().add_param_group(param_group)

    def state_dict(self) -> StateDict:
        """Saves the estimate as floats, which is what a distributed checkpoint finds in a new optimizer."""
        with self.register_state_dict_post_hook(_estimate_as_floats, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        with self.register_load_state_dict_pre_hook(_from_prodigyopt):
            super().load_state_dict(state_dict)

    def _optimizer_spec(self) -> OptimizerSpec:
        first, rates = self.param_groups[0], [as_input(group, "lr") for group in self.param_groups]
        fixed = {name: first.get(name, self.defaults[name]) for name in _SHARED}
        return _ProdigySpec(
            self.rule, {**fixed, "top_lr": functools.reduce(python_max, rates)}, widens_fp16=True
        )


@dataclass(frozen=True)
class _ProdigySpec(OptimizerSpec):
    counts_in_groups = True

    def check_step(self, optimizer: Any) -> None:
        _check_groups(optimizer)
        _reset_p0(optimizer)

    def bookkeeping(self, optimizer: Any) -> Bookkeeping:
        return _RuleCount(self.fixed["k"])

    def holders(self, optimizer: Any, group: Group) -> list[Group]:
        """All groups, or none at an lr of 0.

        That step changes nothing, so `k` stays on the host for `_reset_p0`.
        """
        top_lr = self.fixed["top_lr"]
        return [{}] if isinstance(top_lr, float) and top_lr == 0 else optimizer.param_groups

    def load_counts(self, group: Group, states: list[dict[str, Any]]) -> None:
        for state in states:
            state.pop("step", None)  # prodigyopt keeps one, and never reads it.


class _RuleCount(Bookkeeping):
    def __init__(self, count: Any) -> None:
        self._count = count

    def steps_taken(self, group: Group) -> Any:
        return self._count


@run_while_tracing
def _check_groups(optimizer: Any) -> None:
    groups = optimizer.param_groups
    # Reading a rate from a device would stall the step.
    rates = {float(group["lr"]) for group in groups if getattr(group["lr"], "is_cpu", True)}
    if len(rates - {0.0}) > 1:
        raise RuntimeError(f"Prodigy's groups must have the same lr, or 0, but have {sorted(rates)}")
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    if any(group["slice_p"] != 1 and any(map(is_sharded, group["params"])) for group in groups):
        raise RuntimeError("slice_p would gather every DTensor whole. Leave it at 1, which shards all state")
    if groups[0]["fsdp_in_use"] and torch.distributed.get_world_size() > 1:
        params = params_in(groups)
        if not any(is_sharded(param) or is_flattened(param) for param in params):
            raise RuntimeError(
                "fsdp_in_use is set, but Prodigy finds no shards of torch's FSDP. Use fully_shard"
            )


@run_while_tracing
@torch.no_grad()
def _reset_p0(optimizer: Any) -> None:
    """Until the first real step, set `p0` from the weights, which may be loaded after the state is made."""
    count, spec = optimizer.param_groups[0]["k"], spec_of(optimizer)
    if not optimizer.state or not getattr(count, "is_cpu", True) or count != 0:
        return
    for group in optimizer.param_groups:
        for param in group["params"]:
            if "p0" in (state := optimizer.state.get(param, {})) or holds_master(state, param):
                state_spec: Any = spec.state_spec(group, param)
                adopt(
                    optimizer.state,
                    param,
                    init_or_convert_state(state_spec, spec.options(group), param, state),
                )
                local(state["p0"]).copy_(state_spec.rule.sample(read_weight(param, state)))


def _estimate_as_floats(optimizer: Any, checkpoint: StateDict) -> None:
    for saved in checkpoint["param_groups"]:
        saved.update({key: float(saved[key]) for key in ProdigyRule.group_keys if key in saved})


def _from_prodigyopt(optimizer: Any, checkpoint: StateDict) -> StateDict | None:
    """Convert prodigyopt's checkpoint, which has flat `s` and `p0`, and a single 0 for a `p0` of zeros."""
    if not {"state", "param_groups"} <= checkpoint.keys():
        return None
    states = dict(checkpoint["state"])
    for group, saved in zip(optimizer.param_groups, checkpoint["param_groups"], strict=False):
        if "d_numerator" not in saved:
            raise ValueError("The checkpoint does not fit Prodigy: its groups have no 'd_numerator'")
        for param, index in zip(group["params"], saved["params"], strict=False):
            state = states.get(index)
            if isinstance(state, dict) and all(isinstance(state.get(key), Tensor) for key in ("s", "p0")):
                s, p0 = state["s"], state["p0"]
                p0 = p0.expand_as(s).clone() if p0.dim() < s.dim() else p0
                if saved.get("slice_p", 1) == 1 and s.shape == p0.shape == (param.numel(),):
                    s, p0 = s.reshape(param.shape), p0.reshape(param.shape)
                states[index] = {**state, "s": s, "p0": p0}
    # Before slice_p existed, all elements were used.
    groups = [{"slice_p": 1, **saved} for saved in checkpoint["param_groups"]]
    return {**checkpoint, "state": states, "param_groups": groups}
