"""The optimizers on offer and the settings that every row runs them with."""

from dataclasses import dataclass
from typing import Any

import torch

from bench.lion import Lion


@dataclass(frozen=True)
class OptimizerSpec:
    stock_class: type[torch.optim.Optimizer]
    options: dict[str, Any]
    state_keys: tuple[str, ...]


# Far above training values, which costs no time: with weights near 1, both the step and the decay have to
# stand clear of bf16 rounding for the agreement check to see them.
_RATES = {"lr": 0.1, "weight_decay": 0.1}

OPTIMIZERS = {
    "adamw": OptimizerSpec(torch.optim.AdamW, _RATES, ("exp_avg", "exp_avg_sq")),
    "adam": OptimizerSpec(torch.optim.Adam, _RATES, ("exp_avg", "exp_avg_sq")),
    "sgd": OptimizerSpec(torch.optim.SGD, {**_RATES, "momentum": 0.9}, ("momentum_buffer",)),
    "lion": OptimizerSpec(Lion, _RATES, ("exp_avg",)),
}
