"""Copies of an optimizer, which a benchmark can step while the original stays as it is."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor

from compiled_optim.frontends import method
from compiled_optim.frontends.compile_step import compile_step, settings_of
from compiled_optim.state.groups import params_of
from compiled_optim.state.shards import is_sharded, local, spread_like
from compiled_optim.step.stepper import (
    NO_NORM_OPTIONS,
    STEPPER,
    NormOptions,
    Stepper,
    constructor_norm_options,
)


def trained_params(optimizer: Any) -> list[Tensor]:
    return [param for param in params_of(optimizer) if param.requires_grad or param.grad is not None]


def norm_options_of(optimizer: Any) -> NormOptions:
    """The `max_grad_norm` and `skip_nonfinite` that are in force."""
    (max_norm, skips), settings = constructor_norm_options(optimizer), settings_of(optimizer)
    asked = settings.get("max_grad_norm")
    return max_norm if asked is None else float(asked) or None, settings.get("skip_nonfinite", skips)


def norm_group_of(optimizer: Any) -> Any:
    named = getattr(getattr(optimizer, STEPPER, None), "norm_group", None)
    return None if named is None else named.resolve()


def copy_of(optimizer: Any, shares_params: bool = False) -> Any:
    """A copy without hooks or a compiled step. Parameters that are copied all get a gradient."""
    twin = object.__new__(type(optimizer))
    params = params_of(optimizer)
    memo = dict(zip(map(id, params), params if shares_params else _copied_params(optimizer), strict=True))
    memo[id(optimizer)] = twin
    for name, value in vars(optimizer).items():
        if name.startswith("_optimizer_") and name.endswith("hooks"):
            vars(twin)[name] = type(value)()
        elif name == "process_group":
            vars(twin)[name] = value
        elif _is_copied(optimizer, name, value):
            if inspect.isfunction(value) and any(
                held is optimizer for held in inspect.getclosurevars(value).nonlocals.values()
            ):
                raise ValueError(
                    f"benchmark cannot copy {name!r}: that function would act on the original optimizer"
                )
            vars(twin)[name] = copy.deepcopy(value, memo)
    if hasattr(optimizer, STEPPER):
        setattr(twin, STEPPER, stepper := Stepper(constructor_norm_options(optimizer)))
        stepper.norm_group = getattr(optimizer, STEPPER).norm_group
    if callable(getattr(twin, "train", None)):  # A schedule-free optimizer steps only in that mode.
        twin.train()
    return twin


def eager_copy(optimizer: Any, shares_params: bool = False) -> Any:
    twin = copy_of(optimizer, shares_params)
    # Uncompiled, one of torch's classes takes torch's step, which knows nothing of our clipping.
    if norm_options_of(optimizer) == NO_NORM_OPTIONS and not method.is_ours(type(optimizer).step):
        return twin
    settings: dict[str, Any] = {**settings_of(optimizer), "target": "eager", "compiler_config": None}
    return compile_step(twin, **settings)


def compiled_copy(optimizer: Any, shares_params: bool = False) -> Any:
    settings = settings_of(optimizer)
    settings = {**settings, "target": "auto"} if settings.get("target") == "eager" else settings
    return compile_step(copy_of(optimizer, shares_params), **settings)


def _copied_params(optimizer: Any) -> list[Tensor]:
    copies, generator = [], torch.Generator()
    name_of_grad = "decoupled_grad" if getattr(optimizer, "use_decoupled_grad", False) else "grad"
    for place, param in enumerate(params_of(optimizer)):
        if not param.requires_grad and param.grad is None:
            copies.append(param.detach())  # No step writes it.
            continue
        copies.append(weight := param.detach().clone().requires_grad_())
        grad = getattr(param, name_of_grad, None)
        if grad is None:
            # A seed for each, so that replicas get the same gradient also after shards of unequal sizes.
            noise = torch.randn(local(param).shape, generator=generator.manual_seed(place)) * 0.01
            weight.grad = spread_like(param, torch.empty_like(local(weight).detach()).copy_(noise))
        elif grad.is_sparse or is_sharded(grad):
            weight.grad = grad.detach().to(weight.dtype, copy=True)
        else:
            weight.grad = torch.empty_like(weight).copy_(grad.detach())
        setattr(weight, name_of_grad, weight.grad)
    return copies


def _is_copied(optimizer: Any, name: str, value: Any) -> bool:
    """Whether a copy gets this attribute.

    It does not get the stepper, or methods replaced on the instance.
    """
    replaces_method = callable(value) and callable(getattr(type(optimizer), name, None))
    return not (replaces_method or name == STEPPER)
