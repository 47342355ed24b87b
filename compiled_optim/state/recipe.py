"""How an optimizer's groups become rules and storage."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from compiled_optim.rules.rule import Group, Rule
from compiled_optim.state.stock import RULES, stock_class
from compiled_optim.storage.formats import Format
from compiled_optim.storage.options import DEFAULTS, check_options, storage_for
from compiled_optim.storage.storage import Storage, scale_key


@dataclass(frozen=True)
class Scheme:
    """All that decides what a parameter's state holds, and how a step changes it."""

    rule: Rule
    storage: Storage
    # Whether the parameter has a `step` of its own.
    counted: bool

    @property
    def number_keys(self) -> tuple[str, ...]:
        """State that is one number, and reaches a kernel as a scalar."""
        count = ("step",) if self.counted else ()
        return (*count, *self.rule.number_keys, *(scale_key(key) for key in self.storage.scaled))

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.storage.keys, *self.number_keys)

    @property
    def row_scalars(self) -> tuple[str, ...]:
        """The scalars that can differ between the parameters of a group."""
        seed = ("seed",) if self.storage.stochastic else ()
        return ("steps_taken", *(key for key in self.number_keys if key != "step"), *seed)

    def trusting_master(self) -> "Scheme":
        """Without the per-element comparison of an fp32 master with its weight."""
        if self.storage.master != Format(torch.float32):
            return self
        return dataclasses.replace(self, storage=dataclasses.replace(self.storage, reconciles=False))


@dataclass(frozen=True)
class Recipe:
    rule_type: type[Rule]
    # Options that the optimizer sets for all groups, whatever they say.
    fixed: dict[str, Any] = field(default_factory=dict)
    # Whether fp16 weights get fp32 state and a master unless told otherwise.
    guards_fp16: bool = False
    grad_name: str = "grad"
    # Each key's own dtype, in place of `state_dtype`.
    state_dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    # The only weights that are accepted, if any are named.
    weight_dtypes: tuple[torch.dtype, ...] = ()
    # FusedAdam's way: `step` is in the group, all parameters get state, and checkpoints are in fp32.
    counts_by_group: bool = False

    def options(self, group: Group) -> Group:
        return {**group, **self.fixed}

    def rule(self, group: Group) -> Rule:
        return self.rule_type.for_group(self.options(group))

    def grad(self, param: Tensor) -> Tensor | None:
        return param.grad if self.grad_name == "grad" else getattr(param, self.grad_name, None)

    def grads(self, groups: list[Group]) -> list[Tensor]:
        grads = [self.grad(param) for group in groups for param in group["params"]]
        return [grad for grad in grads if grad is not None]

    def scheme(self, group: Group, weight: torch.dtype) -> Scheme:
        options = self.options(group)
        check_options(options)
        if self.weight_dtypes and weight not in self.weight_dtypes:
            *others, last = map(str, self.weight_dtypes)
            raise RuntimeError(
                f"This optimizer supports {', '.join(others)}, and {last} weights, not {weight}"
            )
        rule, asked = self.rule_type.for_group(options), options.get("state_dtype")
        wide = asked and (torch.float64 if weight == torch.float64 else torch.float32)
        dtypes = {
            k: self.state_dtypes.get(k, wide if k in rule.wide_keys else asked) for k in rule.state_keys
        }
        storage = storage_for(options, weight, dtypes, rule.second_moments, self.guards_fp16)
        return Scheme(rule, storage, not self.counts_by_group and (rule.counts_steps or storage.stochastic))


def recipe_of(optimizer: Any) -> Recipe:
    """Our classes state their own. A stock class keeps torch's storage, whatever a checkpoint says."""
    return optimizer._recipe() if hasattr(optimizer, "_recipe") else stock_recipe(optimizer, DEFAULTS, False)


def stock_recipe(optimizer: Any, fixed: dict[str, Any], guards_fp16: bool) -> Recipe:
    cls = stock_class(optimizer)
    assert cls is not None
    if cls is torch.optim.Adagrad:  # It ignores a group's own value.
        fixed = {**fixed, "initial_accumulator_value": optimizer.defaults["initial_accumulator_value"]}
    return Recipe(RULES[cls], fixed, guards_fp16)


def is_capturable(optimizer: Any) -> bool:
    recipe = recipe_of(optimizer)
    return all(recipe.options(group).get("capturable") for group in optimizer.param_groups)
