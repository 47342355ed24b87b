"""How an optimizer's groups become rules and storage."""

import functools
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from compiled_optim.rules.rule import WIDENED, Group, Rule, advance_reads
from compiled_optim.state.bookkeeping import NO_BOOKKEEPING, Bookkeeping
from compiled_optim.state.stock import OPTIONS, RULES, stock_class
from compiled_optim.storage.formats import SHAPES
from compiled_optim.storage.options import CAUTIONS, DEFAULTS, check_options, storage_for, with_dtypes
from compiled_optim.storage.storage import EMA, NORMS, Storage

_STORAGE_OPTIONS = (*DEFAULTS, "differentiable")


@dataclass(frozen=True)
class StateSpec:
    """A rule with its storage: all that decides what one parameter's state holds, and how it changes."""

    rule: Rule
    storage: Storage
    # Whether the parameter's state has a `step`.
    counted: bool
    # State that is one number, and reaches a kernel as a scalar.
    number_keys: tuple[str, ...] = field(compare=False)
    # The scalars that can differ between the parameters of a group.
    row_scalars: tuple[str, ...] = field(compare=False)
    # A copy of `storage.rounds_as_torch`, since every step reads it.
    rounds_as_torch: bool = field(compare=False)
    # The storage's `tensor_keys`, and then `number_keys`.
    keys: tuple[str, ...] = field(compare=False)

    def scalars(self, options: Group) -> dict[str, Any]:
        """The kernel's hyperparameters."""
        values = self.rule.scalars(options if self.rounds_as_torch else {**options, WIDENED: True})
        return {**values, "ema_decay": options["ema_decay"]} if EMA in self.storage.tracked else values

    def counts_on_device(self, options: Group) -> bool:
        """Whether `step` and the rule's scalar state are kept on the weight's device."""
        if options.get("fused") or options.get("capturable"):
            return True
        # Scalar state that depends on an lr on a device is kept there, or every step would synchronise.
        lr = options.get("lr") if advance_reads(self.rule, "lr") else None
        return isinstance(lr, Tensor) and lr.device.type != "cpu"


@dataclass(frozen=True)
class OptimizerSpec:
    """How one optimizer turns a group and a weight into a `StateSpec`."""

    rule_type: type[Rule]
    # Options that the optimizer sets for all groups, whatever they say.
    fixed: dict[str, Any] = field(default_factory=dict)
    # Whether fp16 weights get fp32 state and a master unless told otherwise.
    widens_fp16: bool = False
    # If not empty, only these keys of a group are read. Groups may carry another optimizer's keys.
    known: tuple[str, ...] = ()

    # The rest is for a subclass to change.
    grad_name = "grad"
    # Whether each group has a count, in place of each parameter.
    counts_in_groups = False
    # The keys of a group that the bookkeeping may advance.
    group_counts: ClassVar[tuple[str, ...]] = ("step",)
    saves_fp32 = False

    @property
    def state_dtypes(self) -> tuple[torch.dtype, ...]:
        """The dtype of each of the rule's state keys. If not empty, it overrides `state_dtype`."""
        return ()

    def check_step(self, optimizer: Any) -> None:
        """Raise if the optimizer cannot take a step now. `begin` calls it."""

    def holders(self, optimizer: Any, group: Group) -> list[Group]:
        """The groups that receive the new values of the rule's `group_keys`, when this group is updated."""
        return [group]

    def bookkeeping(self, optimizer: Any) -> Bookkeeping:
        """The hook that `begin` calls for each step. It must write nothing."""
        return NO_BOOKKEEPING

    def load_counts(self, group: Group, states: list[dict[str, Any]]) -> None:
        """Move a checkpoint's counts to where this optimizer keeps them."""
        if "step" in group and "bias_correction" in group:  # It is FusedAdam's.
            count = float(group.pop("step"))
            for state in filter(None, states):
                state.setdefault("step", count)

    def is_capturable(self, groups: list[Group]) -> bool:
        return all(self.options(group).get("capturable") for group in groups)

    def options(self, group: Group) -> Group:
        """A group as this optimizer reads it. Rules see nothing else."""
        if not self.known:
            return {**group, **self.fixed}
        read = {name: group[name] for name in self.known if name in group}
        return {**read, **self.fixed} if self.fixed else read

    def grad(self, param: Tensor) -> Tensor | None:
        return param.grad if self.grad_name == "grad" else getattr(param, self.grad_name, None)

    def grads(self, groups: list[Group]) -> list[Tensor]:
        grads = [self.grad(param) for group in groups for param in group["params"]]
        return [grad for grad in grads if grad is not None]

    def state_spec(self, group: Group, param: Tensor) -> StateSpec:
        options = {**self.options(group), **self.rule_type.param_choices(param)}
        return self.state_spec_from(options, param.dtype)

    def state_spec_from(self, options: Group, weight: torch.dtype) -> StateSpec:
        check_options(options)
        return self.build_state_spec(self.rule_type.for_group(options), weight, self.storage_options(options))

    def storage_options(self, options: Group) -> tuple[Any, ...]:
        """The values of the options that choose the storage."""
        # Only whether `ema_decay` is set affects the storage. Its value is a scalar of the kernel.
        return tuple(
            [options.get(n) is not None if n == "ema_decay" else options.get(n) for n in _STORAGE_OPTIONS]
        )

    def build_state_spec(
        self, rule: Rule, weight: torch.dtype, storage_options: tuple[Any, ...]
    ) -> StateSpec:
        # Dynamo would trace through the cache, and warn of it.
        make = _make_state_spec if torch.compiler.is_dynamo_compiling() else _known_state_spec
        return make(rule, weight, storage_options, self.state_dtypes, self.widens_fp16, self.counts_in_groups)


def _make_state_spec(
    rule: Rule,
    weight: torch.dtype,
    storage_options: tuple[Any, ...],
    state_dtypes: tuple[torch.dtype, ...],
    widens_fp16: bool,
    group_counts: bool,
) -> StateSpec:
    """`storage_options` has the values of `_STORAGE_OPTIONS`. The last three come from the optimizer."""
    options = with_dtypes(dict(zip(_STORAGE_OPTIONS, storage_options, strict=True)))
    narrow = options["state_dtype"]
    wide = narrow and (torch.float64 if weight == torch.float64 else torch.float32)
    chosen = state_dtypes or [wide if key in rule.wide_keys else narrow for key in rule.state_keys]
    dtypes = dict(zip(rule.state_keys, chosen, strict=True))
    for key, shape in rule.state_shapes.items():
        if key not in dtypes or not (callable(shape) or shape in SHAPES):
            raise TypeError(
                f"state_shapes must map state_keys to a function or one of {SHAPES}, but has {key!r}"
            )
    for key in [
        key
        for key in (EMA, *NORMS)
        if key in dtypes and options["ema_decay" if key == EMA else "track_norms"]
    ]:
        raise ValueError(
            f"{rule.name} has its own state {key!r}, which ema_decay or track_norms would also use"
        )
    storage = storage_for(options, weight, dtypes, rule.second_moments, rule.state_shapes, widens_fp16)

    counted = not group_counts and (rule.counts_steps or storage.stochastic)
    numbers = rule.number_keys
    row_scalars = ("steps_taken", *numbers, "seed") if storage.stochastic else ("steps_taken", *numbers)
    number_keys = ("step", *numbers) if counted else numbers
    keys = (*storage.tensor_keys, *number_keys)
    return StateSpec(rule, storage, counted, number_keys, row_scalars, storage.rounds_as_torch, keys)


_known_state_spec = functools.cache(_make_state_spec)
_stock_specs: dict[tuple[type, bool], OptimizerSpec] = {}


def spec_of(optimizer: Any) -> OptimizerSpec:
    """The optimizer's spec. One of torch's classes always has torch's storage, whatever its groups say."""
    if hasattr(optimizer, "_optimizer_spec"):
        return optimizer._optimizer_spec()
    return stock_spec(optimizer, is_ours=False)


def stock_spec(optimizer: Any, is_ours: bool) -> OptimizerSpec:
    """The spec of one of torch's classes, or of our subclass of it."""
    may_keep = not torch.compiler.is_dynamo_compiling()
    if may_keep and (known := _stock_specs.get((type(optimizer), is_ours))):
        return known
    cls, fixed = stock_class(optimizer), {} if is_ours else {**DEFAULTS, **dict.fromkeys(CAUTIONS, False)}
    assert cls is not None
    if cls is torch.optim.Adagrad:  # torch's Adagrad ignores a group's value for this.
        fixed = {**fixed, "initial_accumulator_value": optimizer.defaults["initial_accumulator_value"]}
    spec = OptimizerSpec(RULES[cls], fixed, is_ours, known=(*OPTIONS[cls], *DEFAULTS, *CAUTIONS))
    if may_keep and cls is not torch.optim.Adagrad and issubclass(type(optimizer), cls):
        _stock_specs[type(optimizer), is_ours] = spec
    return spec


def is_capturable(optimizer: Any) -> bool:
    return spec_of(optimizer).is_capturable(optimizer.param_groups)
