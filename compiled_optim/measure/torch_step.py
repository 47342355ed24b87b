"""An optimizer's job done with torch alone: torch's fastest step, and around it what a user would add."""

import functools
import inspect
import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim.swa_utils import get_ema_multi_avg_fn

from compiled_optim.measure.copies import norm_group_of
from compiled_optim.optim.fused_adam import FusedAdam
from compiled_optim.optim.fused_sgd import FusedSGD
from compiled_optim.optim.layerwise import Lars
from compiled_optim.rules.rule import Group
from compiled_optim.state.groups import params_of
from compiled_optim.state.refresh import read_weight
from compiled_optim.state.shards import local, spread_like
from compiled_optim.state.spec import spec_of
from compiled_optim.state.spread import Spread, cut_of
from compiled_optim.state.stock import stock_class
from compiled_optim.step.stepper import NormOptions
from compiled_optim.storage.options import CAUTIONS
from compiled_optim.storage.storage import EMA, MASTER

# Keywords that are not passed on, since this module chooses how a step runs.
_ROUTES = ("params", "fused", "foreach", "capturable", "differentiable")
# The only options passed to a class for another algorithm. They affect its cost, and its lr would not suit.
_COSTS = ("momentum", "nesterov", "ns_steps")


class _Choice(NamedTuple):
    """How torch steps one parameter."""

    cls: Any
    options: Group
    has_master: bool
    # What the optimizer does for it and torch cannot.
    lacks: list[str]


class TorchStep:
    """Steps the parameters of `optimizer`, a copy whose state it takes over."""

    def __init__(self, optimizer: Any, norm_options: NormOptions) -> None:
        (self._max_norm, self._skips), self._norm_group = norm_options, norm_group_of(optimizer)
        self.params = [param for param in params_of(optimizer) if param.requires_grad]
        self._masters: dict[Tensor, Tensor] = {}
        self.averages: dict[float, dict[Tensor, Tensor]] = defaultdict(dict)
        self._tracked: list[Tensor] = []
        self.norms: tuple[Any, ...] = ()
        chosen = {
            (number, param): _choose(optimizer, group, param)
            for number, group in enumerate(optimizer.param_groups)
            for param in group["params"]
            if param.requires_grad
        }
        self.lacks = list(dict.fromkeys(lack for choice in chosen.values() for lack in choice.lacks))
        self._optimizers = self._build(optimizer, chosen)
        self._spans_meshes = len(set(map(cut_of, self.params))) > 1

    @property
    def name(self) -> str:
        routes = [_route_of(stock.defaults) for stock in self._optimizers]
        if self.lacks:
            names = dict.fromkeys(type(stock).__name__ for stock in self._optimizers)
            return f"nearest in torch: {' and '.join(names)}"
        return f"torch, {max(routes, key='fused=True'.__eq__) or 'default'}"

    @property
    def description(self) -> str:
        around = {
            "the gradient norm": self._max_norm == math.inf,
            "clip_grad_norm_": self._max_norm not in (None, math.inf),
            "a finite check": self._skips,
            "fp32 master copies": self._masters,
            "an EMA": self.averages,
            "each tensor's norms": self._tracked,
        }
        parts = [f"{type(stock).__name__}({_route_of(stock.defaults)})" for stock in self._optimizers]
        text = ", ".join([*parts, *(name for name, is_there in around.items() if is_there)])
        return f"{text}. torch has no {' and no '.join(self.lacks)}" if self.lacks else text

    @torch.no_grad()
    def step(self) -> None:
        if self._max_norm is not None or self._skips:
            norm = self._gradient_norm()
            if self._skips and not norm.isfinite():
                return
            if self._max_norm is not None and self._max_norm < math.inf:
                self._clip(self._max_norm, norm)
        before = [self._stepped(param).clone() for param in self._tracked]
        for param, master in self._masters.items():
            master.grad = None if param.grad is None else param.grad.float()
        for stock in self._optimizers:
            stock.step()
        if self._masters:
            torch._foreach_copy_(list(map(local, self._masters)), list(map(local, self._masters.values())))
            for master in self._masters.values():
                master.grad = None
        for decay, averages in self.averages.items():
            weights = [local(self._stepped(param)).to(mean.dtype) for param, mean in averages.items()]
            get_ema_multi_avg_fn(decay)(list(averages.values()), weights, None)
        if self._tracked:
            self.norms = tuple(
                ((self._stepped(param) - old).norm(), self._stepped(param).norm())
                for param, old in zip(self._tracked, before, strict=True)
            )

    def zero_grad(self) -> None:
        for param in self.params:
            param.grad = None

    def _gradient_norm(self) -> Tensor:
        grads = [param.grad for param in self.params]
        if self._norm_group is None and not self._spans_meshes:
            norm: Any = get_total_norm([grad for grad in grads if grad is not None])
            return norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        # torch takes a norm on one mesh only, and leaves it to the user to add them up.
        others = () if self._norm_group is None else (self._norm_group,)
        return Spread(self.params, grads, others=others).norm(get_total_norm, 2)

    def _clip(self, max_norm: float, norm: Tensor) -> None:
        if not self._spans_meshes:
            return clip_grads_with_norm_(self.params, max_norm, norm)
        for param in self.params:
            clip_grads_with_norm_(param, max_norm, norm)

    def _stepped(self, param: Tensor) -> Tensor:
        return self._masters.get(param, param)

    def _build(self, optimizer: Any, chosen: dict[tuple[int, Tensor], _Choice]) -> list[Any]:
        """One of torch's optimizers for each class and route."""
        groups: dict[Any, dict[Any, Group]] = defaultdict(dict)
        states, can_fuse = {}, {}
        for (number, param), choice in chosen.items():
            group, state = optimizer.param_groups[number], optimizer.state.get(param, {})
            if choice.has_master:
                self._masters[param] = spread_like(param, read_weight(param, state))
            weight, is_sparse = self._stepped(param), param.grad is not None and param.grad.is_sparse
            if (kind := (choice.cls, weight.dtype, cut_of(param))) not in can_fuse:
                can_fuse[kind] = _can_fuse(choice.cls, weight)
            route = () if is_sparse else _fastest_route(choice.cls, weight, can_fuse[kind])
            if state and not self.lacks:
                states[weight] = _as_torch_state(
                    {**state, "step": state.get("step", group.get("step", 0))}, weight
                )
                if "fused" in route:
                    states[weight]["step"] = states[weight]["step"].to(weight.device)
            # A fused step takes one mesh at a time. SGD's needs momentum for all of a group, or for none.
            key, blank = (number, cut_of(param), weight in states), {**choice.options, "params": []}
            groups[choice.cls, route].setdefault(key, blank)["params"].append(weight)
            if hasattr(optimizer, "_optimizer_spec"):
                self._watch(param, spec_of(optimizer).options(group), state)
        optimizers = []
        for (cls, routes), listed in groups.items():
            first, *_ = listed.values()
            stock = cls(**{**first, "params": list(listed.values())}, **dict.fromkeys(routes, True))
            stock.state.update({weight: states[weight] for weight in params_of(stock) if weight in states})
            optimizers.append(stock)
        return optimizers

    def _watch(self, param: Tensor, options: Group, state: dict[str, Any]) -> None:
        if (decay := options.get("ema_decay")) is not None:
            wide = torch.promote_types(param.dtype, torch.float32)
            self.averages[float(decay)][param] = local(state.get(EMA, param)).detach().to(wide, copy=True)
        if options.get("track_norms"):
            self._tracked.append(param)


def _choose(optimizer: Any, group: Group, param: Tensor) -> _Choice:
    has_rule = hasattr(optimizer, "_optimizer_spec")
    options = spec_of(optimizer).options(group) if has_rule else group
    cls, lacks = _same_class(optimizer), []
    taken = [name for name in _keywords(cls) if name not in _ROUTES] if cls else _COSTS
    if cls is None or type(optimizer).__module__.partition(".")[0] not in ("torch", "compiled_optim"):
        cls = cls or _nearest_class(optimizer, group, param)
        name = type(optimizer).__name__
        lacks.append(f"{name} like this one" if hasattr(torch.optim, name) else name)
    has_master = False
    if has_rule:
        has_master, formats = _formats(optimizer, group, param)
        lacks += [*formats, *(f"{name}=True" for name in CAUTIONS if options.get(name))]
    if isinstance(optimizer, FusedAdam) and not options.get("bias_correction", True):
        lacks.append("bias_correction=False")
    if isinstance(optimizer, FusedSGD) and optimizer.wd_after_momentum:
        lacks.append("wd_after_momentum=True")
    shared = {name: _plain(options[name]) for name in taken if name in options and name in _keywords(cls)}
    return _Choice(cls, shared, has_master, lacks)


def _same_class(optimizer: Any) -> Any:
    """torch's class for the same algorithm, or None."""
    if type(optimizer).__module__.startswith("torch.optim"):
        return type(optimizer)
    if isinstance(optimizer, FusedAdam):
        return torch.optim.AdamW if optimizer.adam_w_mode else torch.optim.Adam
    if isinstance(optimizer, FusedSGD):
        return torch.optim.SGD
    return torch.optim.AdamW if isinstance(optimizer, torch.optim.AdamW) else stock_class(optimizer)


def _nearest_class(optimizer: Any, group: Group, param: Tensor) -> Any:
    if param.grad is not None and param.grad.is_sparse:
        return torch.optim.SparseAdam
    # torch's Muon takes only matrices, and leaves all else to AdamW.
    if "ns_steps" in group and group.get("algorithm") != "adamw" and param.dim() == 2:
        return getattr(torch.optim, "Muon", torch.optim.AdamW)
    return torch.optim.SGD if isinstance(optimizer, Lars) else torch.optim.AdamW


def _formats(optimizer: Any, group: Group, param: Tensor) -> tuple[bool, list[str]]:
    """Whether this weight needs an fp32 master to keep small updates, and the formats that torch lacks."""
    storage = spec_of(optimizer).state_spec(group, param).storage
    has_master = storage.master is not None or storage.weight.stochastic
    lacks = ["stochastic rounding"] if storage.weight.stochastic else []
    if storage.master is not None and storage.master.dtype == torch.float16:
        lacks.append("16-bit masters")
    stepped = torch.float32 if has_master else param.dtype
    for key, fmt in zip(storage.keys, storage.formats, strict=True):
        is_moment = key not in (MASTER, *storage.tracked) and fmt.shape is None
        if is_moment and fmt.dtype not in (None, stepped):
            lacks.append(f"{_word(fmt.dtype)} state for a step in {_word(stepped)}")
        elif is_moment and fmt.stochastic:
            lacks.append("stochastic rounding")
    return has_master, lacks


def _can_fuse(cls: Any, weight: Tensor) -> bool:
    """Whether `fused=True` works for this class and weight. It depends on the release, so this tries a step.

    On a CPU, torch 2.13's fused SGD raises nothing, and leaves most of a 16-bit weight as it was.
    """
    if "fused" not in _keywords(cls):
        return False
    sample = weight.detach().new_zeros(256)
    sample.grad = torch.ones_like(sample)
    try:
        cls([sample], lr=0.5, fused=True).step()
    except (RuntimeError, AssertionError):  # The latter for DTensors in torch 2.7.
        return False
    return bool(local(sample).all())


def _fastest_route(cls: Any, weight: Tensor, can_fuse: bool) -> tuple[str, ...]:
    """The keywords to switch on."""
    if can_fuse:
        return ("fused",)
    # On a CPU, torch's foreach ops are loops that only make more temporaries.
    return ("foreach",) if "foreach" in _keywords(cls) and not weight.is_cpu else ()


def _route_of(options: Group) -> str:
    return next((f"{name}=True" for name in ("fused", "foreach") if options.get(name)), "")


def _as_torch_state(state: dict[str, Any], weight: Tensor) -> dict[str, Any]:
    """The state as torch would load it: in the weight's dtype, with an fp32 count."""
    moments = {key: value for key, value in state.items() if key not in (MASTER, EMA)}
    cast = {key: value.to(weight.dtype) for key, value in moments.items() if getattr(value, "ndim", 0)}
    return {**moments, **cast, "step": torch.tensor(float(state["step"]), dtype=torch.float32)}


@functools.cache
def _keywords(cls: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(cls).parameters)


def _plain(value: Any) -> Any:
    """A hyperparameter as Python numbers, since torch refuses tensors on some routes."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if hasattr(value, "item") else value


def _word(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
