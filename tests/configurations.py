"""Every combination of the options that change a formula."""

import itertools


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


def label(value):
    return ",".join(f"{k}={v}" for k, v in value.items() if v) if isinstance(value, dict) else None
