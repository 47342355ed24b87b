"""The optimizers on offer and the settings that every row runs them with."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from bench.shared.lion import Lion


@dataclass(frozen=True)
class OptimizerSpec:
    stock_class: type[torch.optim.Optimizer]
    options: dict[str, Any]
    state_keys: tuple[str, ...]
    checked_steps: int = 3


# Far above training values, which costs no time: with weights near 1, both the step and the decay have to
# stand clear of bf16 rounding for the agreement check to see them.
_RATES = {"lr": 0.1, "weight_decay": 0.1}
_MOMENTS = ("exp_avg", "exp_avg_sq")

OPTIMIZERS = {
    "adamw": OptimizerSpec(torch.optim.AdamW, _RATES, _MOMENTS),
    "adam": OptimizerSpec(torch.optim.Adam, _RATES, _MOMENTS),
    "sgd": OptimizerSpec(torch.optim.SGD, {**_RATES, "momentum": 0.9}, ("momentum_buffer",)),
    # Its first steps are about lr * sqrt(eps).
    "adadelta": OptimizerSpec(
        torch.optim.Adadelta, {**_RATES, "lr": 0.5, "eps": 1e-2}, ("square_avg", "acc_delta")
    ),
    "adagrad": OptimizerSpec(torch.optim.Adagrad, _RATES, ("sum",)),
    "adamax": OptimizerSpec(torch.optim.Adamax, _RATES, ("exp_avg", "exp_inf")),
    # By default it averages only after a million steps, and copies the weights until then.
    "asgd": OptimizerSpec(torch.optim.ASGD, {**_RATES, "lambd": 0.5, "t0": 0}, ("ax",)),
    # The momentum's schedule is steep enough to see, and its product, which is kept in fp32 even beside fp64
    # weights, is exact there for the checked steps.
    "nadam": OptimizerSpec(
        torch.optim.NAdam, {**_RATES, "betas": (0.75, 0.999), "momentum_decay": math.log(0.5, 0.96)}, _MOMENTS
    ),
    # It is SGD with momentum until step 6. With beta2 at 0.999, the steps just after are too small to check.
    "radam": OptimizerSpec(torch.optim.RAdam, {**_RATES, "betas": (0.8, 0.9)}, _MOMENTS, checked_steps=9),
    # Its first steps are ten times lr.
    "rmsprop": OptimizerSpec(torch.optim.RMSprop, {**_RATES, "lr": 0.02}, ("square_avg",)),
    "rprop": OptimizerSpec(torch.optim.Rprop, {"lr": 0.1}, ("prev", "step_size")),
    "lion": OptimizerSpec(Lion, _RATES, ("exp_avg",)),
}
