"""How FusedAdam reads its groups, where that differs from our other classes."""

from dataclasses import dataclass
from typing import Any

import torch

from compiled_optim.optim.fused_adam_bookkeeping import FusedAdamBookkeeping
from compiled_optim.optim.megatron import is_megatron_group
from compiled_optim.rules.rule import Group
from compiled_optim.state.bookkeeping import Bookkeeping
from compiled_optim.state.empty_master import LISTS_EMPTY_MASTER
from compiled_optim.state.spec import OptimizerSpec, StateSpec

_WEIGHT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class FusedAdamSpec(OptimizerSpec):
    grad_name: str = "grad"
    moment_dtypes: tuple[torch.dtype, ...] = ()

    counts_in_groups = True
    saves_fp32 = True

    @property
    def state_dtypes(self) -> tuple[torch.dtype, ...]:
        return self.moment_dtypes

    def bookkeeping(self, optimizer: Any) -> Bookkeeping:
        return FusedAdamBookkeeping(optimizer, self)

    def options(self, group: Group) -> Group:
        # Megatron saves the keys that it finds, and fails on a weight without a master.
        lists_master = bool(self.fixed["master_weights"]) and is_megatron_group(group)
        return {**group, **self.fixed, LISTS_EMPTY_MASTER: lists_master}

    def state_spec_from(self, options: Group, weight: torch.dtype) -> StateSpec:
        if weight not in _WEIGHT_DTYPES:
            *others, last = map(str, _WEIGHT_DTYPES)
            raise RuntimeError(
                f"This optimizer supports {', '.join(others)}, and {last} weights, not {weight}"
            )
        return OptimizerSpec.state_spec_from(self, options, weight)

    def load_counts(self, group: Group, states: list[dict[str, Any]]) -> None:
        counts, capturable = [state.pop("step", 0) for state in states], self.fixed["capturable"]
        if "step" in group:
            group["step"] = group["step"] if capturable else int(group["step"])
        elif capturable or states:
            group["step"] = int(max(counts, default=0))
