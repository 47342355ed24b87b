"""The optimizers and options that tests run over."""

import inspect
import itertools

import torch

import compiled_optim as co
from tests.support.slow import slow_if


def _grid(name, **axes):
    return [(name, dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]


BOTH = (False, True)
ALL = [
    *_grid("Adam", weight_decay=(0, 0.1), decoupled_weight_decay=BOTH, amsgrad=BOTH, maximize=BOTH),
    *_grid("AdamW", weight_decay=(0, 0.1), amsgrad=BOTH, maximize=BOTH),
    *_grid("AdamW", betas=((0.0, 0.0), (0.3, 0.9)), eps=(1e-3,)),
    *_grid("SGD", weight_decay=(0, 0.1), momentum=(0, 0.9), dampening=(0, 0.3), maximize=BOTH),
    *_grid("SGD", weight_decay=(0, 0.1), momentum=(0.9,), nesterov=(True,), maximize=BOTH),
]
# Between them these take both sides of every branch, for compilers that need seconds per kind.
COVERING = [
    ("AdamW", {}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True, "maximize": True, "betas": (0.3, 0.9)}),
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "maximize": True}),
]
# Each other rule, with every branch that its default leaves out.
_DECAY = {"weight_decay": 0.1, "maximize": True}
OTHER_RULES = [
    ("Adadelta", {"rho": 0.8, **_DECAY}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2, **_DECAY}),
    ("Adamax", {"betas": (0.8, 0.9), **_DECAY}),
    ("ASGD", {"lambd": 0.5, "t0": 3, **_DECAY}),
    ("NAdam", {"momentum_decay": 0.1, "decoupled_weight_decay": True, **_DECAY}),
    ("RAdam", _DECAY),
    ("RMSprop", {"momentum": 0.5, "centered": True, "alpha": 0.9, **_DECAY}),
    ("Rprop", {"step_sizes": (0.004, 0.02), "maximize": True}),
    ("Lion", {"weight_decay": 0.1}),
]
EVERY_RULE = [COVERING[0], COVERING[1], COVERING[3], *OTHER_RULES]


def label(value):
    return ",".join(f"{k}={v}" for k, v in value.items() if v) if isinstance(value, dict) else None


# They take only matrices, and have separate tests.
MUONS = ["Muon", "NorMuon"]
WITH_A_RULE = [
    name
    for name in co.__all__
    if hasattr(getattr(co, name), "_optimizer_spec") and name not in ("RuleOptimizer", *MUONS)
]


def build(name, params, target, **options):
    """An exported optimizer, with state, compiled unless `target` is None."""
    cls = getattr(co, name)
    # With this `d0`, Prodigy's first steps are as large as the others'.
    usual = {
        key: value
        for key, value in (("momentum", 0.9), ("d0", 1.0))
        if key in inspect.signature(cls).parameters
    }
    optimizer = cls(params, **{"lr": 0.01, **usual, **options})
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer if target is None else co.compile_step(optimizer, target, strict=True)


FP8 = torch.float8_e4m3fn
# The weights' dtype, and the keywords.
FORMATS = {
    "fp16_default": (torch.float16, {}),
    "master": (torch.bfloat16, {"master_weights": True}),
    "fp16_master": (torch.bfloat16, {"master_weights": torch.float16, "state_dtype": torch.float16}),
    "remainder": (torch.bfloat16, {"master_weights": "remainder", "state_dtype": torch.bfloat16}),
    "8_bytes": (torch.bfloat16, {"master_weights": "remainder", "state_dtype": FP8}),
    "6_bytes": (torch.bfloat16, {"stochastic_rounding": True, "state_dtype": FP8}),
    "stochastic_int8": (torch.bfloat16, {"stochastic_rounding": True, "state_dtype": torch.int8}),
    "stochastic": (torch.bfloat16, {"stochastic_rounding": True}),
    "fp16_stochastic": (
        torch.float16,
        {"stochastic_rounding": True, "master_weights": False, "state_dtype": torch.float16},
    ),
}
# For compilers that need seconds a format. Those left to the slow suite only combine parts of the others.
FORMAT_CASES = [slow_if(form in ("6_bytes", "stochastic", "remainder"), form) for form in FORMATS]
