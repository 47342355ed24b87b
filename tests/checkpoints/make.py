"""Saves the checkpoints that every later release must load: `python -m tests.checkpoints.make`.

It only adds files. Never change or delete one; a new state format gets a new case.
"""

import pickle
from pathlib import Path

import torch

import compiled_optim as co
from tests.support.configurations import FORMATS, WITH_A_RULE, build
from tests.support.twins import clones

FOLDER = Path(__file__).parent
_NARROW_FUSED = {"master_weights": True, "exp_avg_dtype": torch.float16, "exp_avg_sq_dtype": torch.uint8}
CASES = {
    **{name: (name, torch.float32, {}) for name in WITH_A_RULE},
    **{f"AdamW-{form}": ("AdamW", *settings) for form, settings in FORMATS.items()},
    "AdamW-int8_linear_noise": ("AdamW", torch.float32, {"state_dtype": torch.int8}, (5, 9)),
    "AdamW-watched": ("AdamW", torch.bfloat16, {"ema_decay": 0.9, "track_norms": True, "cautious": True}),
    "Adafactor-factored": ("Adafactor", torch.float32, {}, (4, 6)),
    "Muon": ("Muon", torch.float64, {}, (4, 6)),
    "AdamWScheduleFree-capturable": (
        "AdamWScheduleFree",
        torch.bfloat16,
        {"capturable": True, "master_weights": True},
    ),
    "Prodigy-sliced": ("Prodigy", torch.float32, {"slice_p": 5, "lr": 1.0, "d0": 0.01}, (4, 6)),
    "Muon-split": (
        "Muon",
        torch.float64,
        {"split": (3, 1), "ns_coefficients": [(3, -3, 1), (2, -1.5, 0.5)]},
        (4, 6),
    ),
    "NorMuon": ("NorMuon", torch.float64, {"split": 2, "cautious_weight_decay": True}, (4, 6)),
    "SGD-capturable": ("SGD", torch.float32, {"capturable": True, "dampening": 0.1}),
    "FusedAdam-capturable": ("FusedAdam", torch.bfloat16, {"capturable": True, "master_weights": True}),
    "FusedAdam-remainders": ("FusedAdam", torch.bfloat16, {**_NARROW_FUSED, "store_param_remainders": True}),
}


def take_steps(optimizer, gradients):
    (param,) = optimizer.param_groups[0]["params"]
    for param.grad in gradients:
        optimizer.step()
    return param.detach().clone()


def record(name, dtype, options, shape=(16,)):
    torch.manual_seed(0)
    weight, *gradients = (tensor.clone() for tensor in torch.randn(7, *shape).to(dtype))
    optimizer = build(name, clones([weight]), "cpu", **options)
    saved = {"class": name, "options": options, "weight": take_steps(optimizer, gradients[:3])}
    saved["checkpoint"] = pickle.loads(pickle.dumps(optimizer.state_dict()))
    return {**saved, "gradients": gradients[3:], "later": take_steps(optimizer, gradients[3:])}


def main():
    for case, settings in CASES.items():
        if not (path := FOLDER / f"{case}.pt").exists():
            torch.save(record(*settings), path)
    if not (path := FOLDER / "compiled.pickle").exists():
        optimizer = co.compile_step(co.SGD(clones([torch.zeros(1)]), lr=1.0), max_grad_norm=0.5)
        path.write_bytes(pickle.dumps(optimizer))
    if not (path := FOLDER / "guarded.pickle").exists():
        options = {"lr": 1.0, "max_grad_norm": 0.5, "skip_nonfinite": True}
        sgd, fused, compiled = (
            cls(clones([torch.zeros(1)]), **options) for cls in (co.SGD, co.FusedSGD, co.SGD)
        )
        path.write_bytes(pickle.dumps([sgd, fused, co.compile_step(compiled)]))


if __name__ == "__main__":
    main()
