"""Transformer Engine's FusedAdam, on Adam's rule."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from compiled_optim.frontends import method
from compiled_optim.optim import megatron
from compiled_optim.optim.base import non_default
from compiled_optim.optim.fused_adam_spec import FusedAdamSpec
from compiled_optim.optim.fused_base import FusedBase
from compiled_optim.rules.adam import AdamRule
from compiled_optim.rules.rule import Group
from compiled_optim.state.groups import first_param, params_of
from compiled_optim.state.init import State, adopt, init_or_convert_state
from compiled_optim.state.saving import true_value
from compiled_optim.state.shards import is_sharded, local, spread_like
from compiled_optim.state.spec import OptimizerSpec, StateSpec
from compiled_optim.state.validate import why_state_is_invalid
from compiled_optim.storage.formats import FP8
from compiled_optim.storage.options import DEFAULTS
from compiled_optim.storage.storage import MASTER, REMAINDER, scale_key

_MOMENTS = ("exp_avg", "exp_avg_sq")
_SCALES = tuple(map(scale_key, (*_MOMENTS, MASTER)))
_MASTER_DTYPES = (torch.float32, torch.float16)
# uint8 is Transformer Engine's name for fp8.
_MOMENT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.uint8, FP8)


class FusedAdam(FusedBase):
    """Adam with the arguments and checkpoints of Transformer Engine's `FusedAdam`, which Megatron expects.

    Args:
        adam_w_mode: decay the weights as AdamW does. If False, the decay is added to the gradient.
        master_weights: keep a copy of each 16-bit weight in `master_weight_dtype`.
        store_param_remainders: for bf16 weights, keep only the 16 bits that they lack in place of that copy.
        exp_avg_dtype, exp_avg_sq_dtype: how the moments are kept. `torch.uint8` means fp8.
        use_decoupled_grad: read `param.decoupled_grad` in place of `param.grad`.
        fused, cautious_weight_decay, capturable, max_grad_norm, skip_nonfinite, norm_group: as in
            `RuleOptimizer`.

    Example:
        >>> optimizer = co.FusedAdam(model.parameters(), exp_avg_dtype=torch.bfloat16, fused=True)
    """

    step = method.step_with_scaler
    fp8_exp_avg_sq_storage = "sqrt"
    _SET_FOR_ALL_GROUPS = ("capturable",)
    # The last group that kept one count for all its parameters. Per-parameter counts start from it.
    _counted_group: Group | None = None
    _SETTINGS = (
        *("adam_w_mode", "capturable", "master_weights", "master_weight_dtype", "exp_avg_dtype"),
        *("exp_avg_sq_dtype", "use_decoupled_grad", "store_param_remainders", "set_grad_none"),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
        fused: bool | None = None,
        cautious_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        norm_group: Any = None,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam does not support the AMSGrad variant.")
        master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype = (
            getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
            for dtype in (master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype)
        )
        if master_weights:
            _require("master_weight_dtype", master_weight_dtype, _MASTER_DTYPES)
        _require("exp_avg_dtype", exp_avg_dtype, _MOMENT_DTYPES)
        _require("exp_avg_sq_dtype", exp_avg_sq_dtype, _MOMENT_DTYPES)
        self.adam_w_mode, self.capturable = int(bool(adam_w_mode)), capturable
        self.master_weights, self.master_weight_dtype = master_weights, master_weight_dtype
        self.exp_avg_dtype, self.exp_avg_sq_dtype = exp_avg_dtype, exp_avg_sq_dtype
        self.use_decoupled_grad = use_decoupled_grad
        has_fp32_master = bool(master_weights) and master_weight_dtype == torch.float32
        self.store_param_remainders = bool(store_param_remainders) and has_fp32_master
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        options = non_default({"fused": fused, "cautious_weight_decay": cautious_weight_decay})
        super().__init__(params, {**defaults, "weight_decay": weight_decay, **options})
        self._keep_set_grad_none(set_grad_none)
        self._set_norm_options(max_grad_norm, skip_nonfinite, norm_group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self.capturable:
            # An empty group takes its device from the others.
            first = first_param(self)
            for group in (g for g in self.param_groups if g is param_group or not g["params"]):
                device = next(iter(group["params"]), first).device
                group["lr"] = torch.as_tensor(group["lr"]).to(device, torch.float32, copy=True)
                group["step"] = torch.as_tensor(group.get("step", 0)).reshape(1).to(device, torch.int32)

    def _optimizer_spec(self) -> OptimizerSpec:
        master = (
            "remainder" if self.store_param_remainders else self.master_weights and self.master_weight_dtype
        )
        fixed = {**DEFAULTS, "master_weights": master, "capturable": bool(self.capturable), "amsgrad": False}
        dtypes = [FP8 if d == torch.uint8 else d for d in (self.exp_avg_dtype, self.exp_avg_sq_dtype)]
        return FusedAdamSpec(
            AdamRule,
            {**fixed, "decoupled_weight_decay": bool(self.adam_w_mode)},
            grad_name="decoupled_grad" if self.use_decoupled_grad else "grad",
            moment_dtypes=tuple(dtypes),
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._counted_group = None  # Loading replaces the groups.

    def load_state_dict(self, state_dict: StateDict) -> None:
        if self.state or not self._has_megatron_groups:
            return super().load_state_dict(state_dict)
        with self.register_load_state_dict_pre_hook(FusedAdam._with_usable_placeholders):
            super().load_state_dict(state_dict)

    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        """Give `param` zero moments and any master, in the formats that the constructor chose."""
        self._conform(param, {})

    def get_unscaled_state(self, param: Tensor, state_name: str, skip_unscale: bool = False) -> Tensor:
        """The true value in fp32, or with `skip_unscale` the stored tensor. A remainder stays int16."""
        if state_name in _SCALES:  # Megatron asks for every key of `state`, and cuts each like the weight.
            return self.state[param][state_name].expand(param.shape).clone()
        state_spec, _ = self._state_spec_of(param, state_name)
        if state_name == MASTER and state_spec.storage.master is None:
            return param.detach().float()  # The weight is its own master.
        if self.state.get(param, {}).get(state_name) is None:
            self._conform(param, self.state.get(param, {}))
        state = self.state[param]
        return state[state_name] if skip_unscale else true_value(state_spec, state, state_name, in_fp32=True)

    @torch.no_grad()
    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Store a true value, or an int16 remainder. A master that is a true value also sets the weight."""
        if state_name in _SCALES:
            return  # A scale follows from the true values.
        state_spec, options = self._state_spec_of(param, state_name)
        value, is_master = unscaled_state.detach().to(param.device), state_name == MASTER
        if is_sharded(param) and not is_sharded(value) and value.shape == local(param).shape:
            value = spread_like(param, value)  # Transformer Engine takes this rank's part.
        is_remainder = is_master and self._is_remainder(value, param, state_spec.storage.master == REMAINDER)
        value = value.to(torch.int16) if is_remainder else value
        if not (is_remainder or value.is_floating_point()) or value.shape != param.shape:
            raise ValueError(
                f"{state_name} must be a float tensor of shape {tuple(param.shape)}, "
                f"but is {value.dtype} of shape {tuple(value.shape)}"
            )
        state = self._conform(param, self.state.get(param, {}))
        if state_name in state_spec.keys:
            given = {key: old for key, old in state.items() if key != scale_key(state_name)}
            new = init_or_convert_state(state_spec, options, param, {**given, state_name: value})
            for key in new.keys() & {state_name, scale_key(state_name)}:
                state[key].copy_(new[key])
        if is_master and not is_remainder:
            param.copy_(
                true_value(state_spec, state, MASTER, True) if MASTER in state_spec.storage.scaled else value
            )

    @property
    def _scales(self) -> Mapping[Tensor, Mapping[str, Tensor]]:
        """A read-only view of each parameter's scales, as in Transformer Engine.

        Unscaled narrow state shows 1.
        """
        scales = {}
        for param, state in self.state.items():
            narrow = [k for k in (*_MOMENTS, MASTER) if k in state and state[k].dtype in _MOMENT_DTYPES[1:]]
            one = torch.ones((), dtype=torch.float32, device=param.device)
            scales[param] = MappingProxyType({key: state.get(scale_key(key), one).clone() for key in narrow})
        return MappingProxyType({param: by_key for param, by_key in scales.items() if by_key})

    @property
    def _has_megatron_groups(self) -> bool:
        return any(map(megatron.is_megatron_group, self.param_groups))

    def _with_usable_placeholders(self: Any, checkpoint: StateDict) -> StateDict:
        states = dict(checkpoint["state"])
        params = params_of(self)
        indices = (index for group in checkpoint["param_groups"] for index in group["params"])
        for param, index in zip(params, indices, strict=False):
            if index in states:
                keeps_remainder = self._state_spec_of(param)[0].storage.master == REMAINDER
                states[index] = megatron.with_usable_placeholders(states[index], param, keeps_remainder)
        return {**checkpoint, "state": states}

    def _is_remainder(self, master: Tensor, param: Tensor, keeps_remainder: bool) -> bool:
        """Whether a given master is a remainder. One mistaken for a true value would overwrite the weight."""
        widened = (keeps_remainder or self._has_megatron_groups) and megatron.may_be_widened_remainder(
            master, param
        )
        is_remainder = master.dtype == torch.int16 or (widened and self._has_megatron_groups)
        # Outside Megatron, values that bf16 holds exactly, such as zeros and ones, are true values.
        if widened and not is_remainder and not torch.equal(local(master).bfloat16().float(), local(master)):
            raise ValueError(
                "master_param is all whole numbers, and looks like a remainder that was cast to fp32. "
                "Pass a remainder as int16, or such a true value as float64"
            )
        if is_remainder and not keeps_remainder:
            raise ValueError(
                "master_param is a remainder, which needs store_param_remainders=True and bf16 weights"
            )
        return is_remainder

    def _state_spec_of(self, param: Tensor, state_name: str = MASTER) -> tuple[StateSpec, Group]:
        """A weight's spec and options, by the first group.

        Megatron asks about weights before it lists them.
        """
        if state_name not in (*_MOMENTS, MASTER):
            raise ValueError(
                f"state_name must be one of {', '.join((*_MOMENTS, MASTER))}, not {state_name!r}"
            )
        spec, group = self._optimizer_spec(), next(iter(self.param_groups), self.defaults)
        return spec.state_spec(group, param), spec.options(group)

    @torch.no_grad()
    def _conform(self, param: Tensor, state: State) -> State:
        state_spec, options = self._state_spec_of(param)
        if problem := why_state_is_invalid(state_spec, param, state):
            raise RuntimeError(problem)
        adopt(self.state, param, init_or_convert_state(state_spec, options, param, state))
        return self.state[param]


def _require(name: str, dtype: torch.dtype, allowed: tuple[torch.dtype, ...]) -> None:
    if dtype not in allowed:
        raise NotImplementedError(f"{name} must be one of {', '.join(map(str, allowed))}, but is {dtype}")
