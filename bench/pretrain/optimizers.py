"""The optimizers that are compared, and the learning rates that each may choose from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

import compiled_optim as co
from examples.soap import SOAP

# Every optimizer tries these multiples of its `lr`.
SWEEP = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0)
_SHARED: dict[str, Any] = {"weight_decay": 0.1, "fused": True}
# With this scaling, one learning rate suits both Muon's groups and AdamW's.
_MUON: dict[str, Any] = {"adjust_lr_fn": "match_rms_adamw"}
_QKV = {"in_proj_weight": 3}


class Entry(NamedTuple):
    label: str
    build: Callable[[nn.Module, float], list[torch.optim.Optimizer]]
    lr: float = 0.024
    # Without a schedule, the rate only warms up.
    is_scheduled: bool = True


def _on_all(cls: Any, **options: Any) -> Any:
    return lambda model, lr: [cls(model.parameters(), lr=lr, **_SHARED, **options)]


def _on_matrices(cls: Any, split: dict[str, int] | None = None, **options: Any) -> Any:
    return lambda model, lr: [cls(co.muon_groups(model, split=split), lr=lr, **_SHARED, **_MUON, **options)]


def _torchs_muon(model: nn.Module, lr: float) -> list[torch.optim.Optimizer]:
    matrices, others = (group["params"] for group in co.muon_groups(model))
    muon = torch.optim.Muon(matrices, lr=lr, weight_decay=_SHARED["weight_decay"], **_MUON)
    return [muon, torch.optim.AdamW(others, lr=lr, **_SHARED)]


ENTRIES = {
    "adamw": Entry("AdamW", _on_all(co.AdamW)),
    "muon": Entry("Muon", _on_matrices(co.Muon)),
    "polar-express": Entry(
        "Muon, Polar Express and split QKV", _on_matrices(co.Muon, _QKV, ns_coefficients="polar_express")
    ),
    "normuon": Entry("NorMuon, cautious decay", _on_matrices(co.NorMuon, cautious_weight_decay=True)),
    "soap": Entry("SOAP (the example)", _on_all(SOAP)),
    "schedule-free": Entry("Schedule-free AdamW", _on_all(co.AdamWScheduleFree), is_scheduled=False),
    # Its lr is a factor on the step size that it finds.
    "prodigy": Entry("Prodigy", _on_all(co.Prodigy, use_bias_correction=True, safeguard_warmup=True), lr=1.0),
}
if hasattr(torch.optim, "Muon"):
    ENTRIES["torch-muon"] = Entry("torch's Muon", _torchs_muon)
