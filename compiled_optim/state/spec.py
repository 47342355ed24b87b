"""How an optimizer's groups become rules and storage."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from compiled_optim.rules.rule import Group, Rule
from compiled_optim.state.scheme import StateSpec, make_state_spec
from compiled_optim.state.stock import RULES, stock_class
from compiled_optim.storage.options import DEFAULTS, check_options


@dataclass(frozen=True)
class OptimizerSpec:
    rule_type: type[Rule]
    # Options that the optimizer sets for all groups, whatever they say.
    fixed: dict[str, Any] = field(default_factory=dict)
    # Whether fp16 weights get fp32 state and a master unless told otherwise.
    guards_fp16: bool = False
    grad_name: str = "grad"
    # A dtype for each of the rule's keys, in place of `state_dtype`.
    state_dtypes: tuple[torch.dtype, ...] = ()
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

    def scheme(self, group: Group, weight: torch.dtype) -> StateSpec:
        options = self.options(group)
        check_options(options)
        if self.weight_dtypes and weight not in self.weight_dtypes:
            *others, last = map(str, self.weight_dtypes)
            raise RuntimeError(
                f"This optimizer supports {', '.join(others)}, and {last} weights, not {weight}"
            )
        asked = tuple([options.get(name) for name in (*DEFAULTS, "differentiable")])
        # Dynamo would trace through the cache, and warn of it.
        make = make_state_spec if torch.compiler.is_dynamo_compiling() else _known_scheme
        rule = self.rule_type.for_group(options)
        return make(rule, weight, asked, self.state_dtypes, self.guards_fp16, self.counts_by_group)


_known_scheme = functools.cache(make_state_spec)


def spec_of(optimizer: Any) -> OptimizerSpec:
    """Our classes state their own. A stock class keeps torch's storage, whatever a checkpoint says."""
    return (
        optimizer._optimizer_spec()
        if hasattr(optimizer, "_optimizer_spec")
        else stock_spec(optimizer, DEFAULTS, False)
    )


def stock_spec(optimizer: Any, fixed: dict[str, Any], guards_fp16: bool) -> OptimizerSpec:
    cls = stock_class(optimizer)
    assert cls is not None
    if cls is torch.optim.Adagrad:  # It ignores a group's own value.
        fixed = {**fixed, "initial_accumulator_value": optimizer.defaults["initial_accumulator_value"]}
    return OptimizerSpec(RULES[cls], fixed, guards_fp16)


def is_capturable(optimizer: Any) -> bool:
    spec = spec_of(optimizer)
    return all(spec.options(group).get("capturable") for group in optimizer.param_groups)
