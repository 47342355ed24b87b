"""Dynamic loss scaling whose check and unscaling are folded into our step."""

import math
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState

from compiled_optim.amp.arguments import resolve
from compiled_optim.amp.paddle_names import PaddleNames
from compiled_optim.frontends import method, peers
from compiled_optim.state.groups import params_of
from compiled_optim.state.shards import is_sharded, local
from compiled_optim.state.spec import spec_of
from compiled_optim.step.stepper import steps_in_backward

_REQUIREMENTS = {
    "init_scale": (lambda value: 0 < value < math.inf, "positive and finite"),
    "growth_factor": (lambda value: value > 1, "above 1"),
    "backoff_factor": (lambda value: 0 < value < 1, "between 0 and 1"),
    "growth_interval": (lambda value: value >= 1, "at least 1"),
    "decr_every_n_nan_or_inf": (lambda value: value >= 1, "at least 1"),
}
# The values that match torch's scaler. A checkpoint holds these settings only if they differ.
_AS_IN_TORCH = {"decr_every_n_nan_or_inf": 1, "use_dynamic_loss_scaling": True}


class _Adjustment(NamedTuple):
    is_dynamic: bool
    growth_factor: float
    backoff_factor: float
    # How many good steps in a row grow the scale, and how many overflows shrink it.
    growth_interval: int
    backoff_interval: int

    def apply(self, overflow: Tensor, scale: Tensor, good_steps: Tensor, overflows: Tensor) -> None:
        if not self.is_dynamic:
            return
        failed = overflow != 0
        good, bad = (good_steps + 1).masked_fill(failed, 0), (overflows + 1).masked_fill(~failed, 0)
        grows, shrinks = good >= self.growth_interval, bad >= self.backoff_interval
        larger = scale * self.growth_factor
        grown = torch.where(grows & (larger < math.inf), larger, scale)
        scale.copy_(torch.where(shrinks, scale * self.backoff_factor, grown))
        good_steps.copy_(good.masked_fill(grows, 0))
        overflows.copy_(bad.masked_fill(shrinks, 0))


class AmpScaler(PaddleNames, torch.amp.GradScaler):
    """`GradScaler` with Paddle's defaults: a first scale of 2**15, doubled after 1000 good steps.

    Example:
        >>> scaler = co.AmpScaler(init_loss_scaling=1024.0)
        >>> scaler.scale(loss_of(batch)).backward()
        >>> scaler.minimize(optimizer)
    """

    _DEFAULTS: ClassVar[dict[str, Any]] = {"init_scale": 2.0**15, "growth_interval": 1000}
    _decr_every_n_nan_or_inf: int
    _use_dynamic_loss_scaling: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        settings = {**self._DEFAULTS, **_AS_IN_TORCH, **resolve(args, kwargs)}
        super().__init__("cpu")
        self._enabled = bool(settings.pop("enabled", True))
        self._configure(**settings)
        if not self._enabled:
            self._init_scale = 1.0
        # Overflows in a row. Like the scale, it becomes a tensor once the loss shows the device.
        self._overflows = torch.zeros((), dtype=torch.int32, device="cpu")

    def _configure(self, **settings: Any) -> None:
        for name, value in settings.items():
            if self._enabled and name in _REQUIREMENTS and not _REQUIREMENTS[name][0](value):
                raise ValueError(f"{name} must be {_REQUIREMENTS[name][1]}, but is {value!r}")
        for name, value in settings.items():
            setattr(self, f"_{name}", float(value) if name == "init_scale" else value)

    def _lazy_init_scale_growth_tracker(self, dev: torch.device) -> None:
        super()._lazy_init_scale_growth_tracker(dev)
        self._device, self._overflows = dev.type, self._overflows.to(dev)

    def set_init_loss_scaling(self, new_init_loss_scaling: float) -> None:
        """Also sets the current scale."""
        self._configure(init_scale=new_init_loss_scaling)
        if self._scale is not None:
            self._scale.fill_(self._init_scale)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale and step, unless a gradient overflowed. With our step, `.grad` itself stays scaled."""
        if self._enabled and steps_in_backward(optimizer):
            raise RuntimeError(
                "step_in_backward cannot serve a GradScaler: backward has already stepped, unchecked"
            )
        if not self._enabled or args or kwargs or not method.can_fold_scaling(optimizer):
            return super().step(optimizer, *args, **kwargs)
        return method.scaled_step(optimizer, self)

    def _unscale_grads_(self, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool) -> Any:
        """As torch's, but it allows fp16 gradients for our optimizers, which keep fp32 masters."""
        inner = getattr(optimizer, "optim", optimizer)  # ZeroRedundancyOptimizer's.
        is_ours = hasattr(inner, "_optimizer_spec")
        name = spec_of(inner).grad_name if is_ours else "grad"
        params = params_of(optimizer)
        grads = [grad for param in params if (grad := getattr(param, name, None)) is not None]
        spread = peers.spread_for_flag(optimizer)
        # torch looks only at `.grad`, and takes every DTensor to be sharded like the first.
        if name != "grad" or any(map(is_sharded, grads)):
            holders = [local(grad).detach() for grad in grads]
            for holder in holders:
                holder.grad = holder.detach()
            optimizer = SimpleNamespace(param_groups=[{"params": holders}])
        flags = super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16 or is_ours)
        if spread is None:
            return flags
        return {found_inf.device: spread.flag(_any(list(flags.values()), found_inf.device))}

    def minimize(self, optimizer: torch.optim.Optimizer) -> None:
        """`step`, then `update`."""
        self.step(optimizer)
        self.update()

    def _begin_step(self, optimizer: torch.optim.Optimizer) -> tuple[Tensor | None, Tensor | None]:
        """Returns (inverse scale, None), or (None, overflow flag) if `unscale_` has already been called."""
        # Dynamo does not trace torch's scaler, so an ordinary step calls none of its code.
        scale = self._check_scale_growth_tracker("step")[0] if self._scale is None else self._scale
        if (state := self._per_optimizer_states.get(id(optimizer))) is not None:
            if state["stage"] is OptState.STEPPED:
                raise RuntimeError("step() has already been called since the last update().")
            if state["stage"] is OptState.UNSCALED:
                return None, _any(list(state["found_inf_per_device"].values()), scale.device)
        return scale.reciprocal(), None

    def _end_step(self, optimizer: torch.optim.Optimizer, overflow: Tensor) -> None:
        state = {"stage": OptState.STEPPED, "found_inf_per_device": {overflow.device: overflow}}
        self._per_optimizer_states[id(optimizer)] = state

    def _overflows_of(self, optimizer: torch.optim.Optimizer) -> list[Tensor]:
        """The optimizer's overflow flag on each device. Valid between `step` and `update`."""
        return list(self._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values())

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adjust the scale after a step, on the device, or set it to `new_scale`."""
        if not self._enabled or new_scale is not None:
            return super().update(new_scale)
        scale = self._check_scale_growth_tracker("update")[0] if self._scale is None else self._scale
        flags = [
            f for state in self._per_optimizer_states.values() for f in state["found_inf_per_device"].values()
        ]
        if not flags:
            raise AssertionError("No inf checks were recorded prior to update.")
        adjust, state = self._adjustment()
        adjust.apply(_any(flags, scale.device), *state)
        self._per_optimizer_states.clear()

    def _adjustment(self) -> tuple[_Adjustment, tuple[Any, ...]]:
        """The rule that adjusts the scale, and the tensors that it writes. `compile_train_step` traces it."""
        factors = self._growth_factor, self._backoff_factor
        intervals = self._growth_interval, self._decr_every_n_nan_or_inf
        adjust = _Adjustment(self._use_dynamic_loss_scaling, *factors, *intervals)
        return adjust, (self._scale, self._growth_tracker, self._overflows)

    def state_dict(self) -> dict[str, Any]:
        """torch's layout, so that either scaler loads the other's."""
        state = super().state_dict()
        extras = {name: getattr(self, f"_{name}") for name in _AS_IN_TORCH}
        if state and extras != _AS_IN_TORCH:
            state.update(extras, _overflows=int(self._overflows))
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._enabled and state_dict and (missing := super().state_dict().keys() - state_dict.keys()):
            raise ValueError(f"This is not a scaler's checkpoint: it lacks {', '.join(sorted(missing))}")
        super().load_state_dict(state_dict)
        if self._enabled:
            self._configure(**{name: state_dict[name] for name in _AS_IN_TORCH if name in state_dict})
            self._overflows.fill_(state_dict.get("_overflows", 0))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_overflows": self._overflows.cpu()}


class GradScaler(AmpScaler):
    """`torch.amp.GradScaler`, with the unscaling done inside our step. So `.grad` stays scaled.

    Args:
        init_scale, growth_factor, backoff_factor, growth_interval, enabled: as in torch. Paddle's names for
            them work too.
        decr_every_n_nan_or_inf: how many overflows in a row shrink the scale.
        use_dynamic_loss_scaling: if False, the scale never changes.

    Example:
        >>> scaler = co.GradScaler()
        >>> scaler.scale(loss_of(batch)).backward()
        >>> scaler.step(optimizer)
        >>> scaler.update()
    """

    _DEFAULTS: ClassVar[dict[str, Any]] = {"init_scale": 2.0**16, "growth_interval": 2000}


def _any(flags: list[Tensor], device: torch.device) -> Tensor:
    total = sum((flag.to(device, non_blocking=True) for flag in flags), torch.zeros((), device=device))
    return (total != 0).float()
