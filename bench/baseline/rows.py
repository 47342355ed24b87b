"""What is timed beside an earlier commit: every optimizer, storage format and way to compile a step."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from bench.shared.case import Case
from bench.shared.optimizers import OPTIMIZERS
from bench.shared.storage import STORAGE

Step = Callable[[], object]
# Makes the step from a copy of the package and an optimizer.
Way = Callable[[Any, Any], Step]
_RATES = OPTIMIZERS["adamw"].options


def compiled(library: Any, optimizer: Any) -> Step:
    step: Step = library.compile_step(optimizer, strict=True).step
    return step


def _in_a_function(library: Any, optimizer: Any) -> Step:
    return torch.compile(lambda: optimizer.step(), fullgraph=True)


def _through_the_backend(library: Any, optimizer: Any) -> Step:
    stock = torch.optim.AdamW(optimizer.param_groups[0]["params"], **_RATES)
    backend = importlib.import_module(f"{library.__name__}.frontends.dynamo.backend").backend
    return torch.compile(stock.step, backend=backend)


def _training(library: Any, optimizer: Any) -> Step:
    params = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    step: Step = library.compile_train_step(lambda: sum(param.sin().sum() for param in params), optimizer)
    return step


# Each with its set of parameters. Where a graph has every tensor, a small set keeps the compile time short.
_WAYS: dict[str, tuple[Way, str]] = {
    "uncompiled": (lambda library, optimizer: optimizer.step, "lora"),
    "torch.compile": (lambda library, optimizer: torch.compile(optimizer.step), "lora"),
    "function": (_in_a_function, "lora"),
    "backend": (_through_the_backend, "narrow"),
    "training": (_training, "narrow"),
}
_REDUCTIONS_AND_EXTRAS: dict[str, tuple[str, dict[str, Any]]] = {
    "lamb": ("Lamb", {}),
    "lars": ("Lars", {"momentum": 0.9}),
    "adafactor": ("Adafactor", {}),
    "cautious": ("AdamW", {"cautious": True}),
    "ema": ("AdamW", {"ema_decay": 0.999}),
    "norms": ("AdamW", {"track_norms": True}),
    "clipped": ("AdamW", {"max_grad_norm": 1.0}),
}


class Row(NamedTuple):
    label: str
    case: Case
    class_name: str
    options: dict[str, Any]
    way: Way = compiled

    @property
    def bound(self) -> float:
        """How far the commits' updates may differ. They round int8 state with different random numbers."""
        return 0.06 if self.options.get("state_dtype") == torch.int8 else 0.01

    def optimizer(self, library: Any, params: list[torch.Tensor]) -> Any:
        return getattr(library, self.class_name)(params, **self.options)


def rows(sets: list[str]) -> Iterator[Row]:
    """AdamW and the rules with reductions on each set. Other optimizers and formats take the first set."""
    for params in sets:
        for dtype in ("fp32", "bf16"):
            yield Row(f"adamw {params} {dtype}", Case("adamw", params, dtype), "AdamW", _RATES)
        for name, (class_name, options) in _REDUCTIONS_AND_EXTRAS.items():
            yield Row(f"{name} {params}", Case("adamw", params, "fp32"), class_name, _RATES | options)
    for name, spec in OPTIMIZERS.items():
        if name != "adamw":
            yield Row(
                f"{name} {sets[0]}", Case(name, sets[0], "fp32"), spec.stock_class.__name__, spec.options
            )
    for name, options in STORAGE.items():
        case = Case("adamw", sets[0], "bf16" if options else "fp16")
        yield Row(f"adamw {sets[0]} {name}", case, "AdamW", _RATES | options)
    yield Row("muon lora", Case("adamw", "lora", "fp32"), "Muon", _RATES)
    for name, (way, params) in _WAYS.items():
        yield Row(f"adamw {params} {name}", Case("adamw", params, "fp32"), "AdamW", _RATES, way)
