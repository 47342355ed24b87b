"""The implementations that are compared, one per row of the table."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import compiled_optim as co
from bench.shared.case import Case
from bench.shared.errors import BenchError
from bench.shared.optimizers import OPTIMIZERS

_ANY = tuple(OPTIMIZERS)
_IN_TORCH = tuple(name for name in OPTIMIZERS if name != "lion")
_FUSED_IN_TORCH = ("adamw", "adam", "sgd", "adagrad")


@dataclass(frozen=True)
class Stepper:
    optimizer: torch.optim.Optimizer
    step: Callable[[], object]


@dataclass(frozen=True)
class Row:
    label: str
    build: Callable[[Case, list[torch.Tensor]], Stepper]
    # Computes in at least fp32 with exact scalars and rounds once on store, which earns the tighter bound.
    rounds_once: bool = False
    on_request: bool = False
    must_reach_kernel: bool = False
    optimizers: tuple[str, ...] = _ANY
    only_device: str | None = None

    def supports(self, case: Case) -> bool:
        return case.optimizer in self.optimizers and self.only_device in (None, case.device)


def stock(case: Case, parameters: list[torch.Tensor], **implementation: Any) -> Stepper:
    spec = OPTIMIZERS[case.optimizer]
    optimizer = spec.stock_class(parameters, **spec.options, **implementation)
    return Stepper(optimizer, optimizer.step)


def for_loop(case: Case, parameters: list[torch.Tensor]) -> Stepper:
    return stock(case, parameters) if case.optimizer == "lion" else stock(case, parameters, foreach=False)


def npu_fused(case: Case, parameters: list[torch.Tensor]) -> Stepper:
    optimizer_class = importlib.import_module("torch_npu.optim").NpuFusedAdamW
    optimizer = optimizer_class(parameters, **OPTIMIZERS[case.optimizer].options)
    return Stepper(optimizer, optimizer.step)


def ours_eager(case: Case, parameters: list[torch.Tensor]) -> Stepper:
    spec = OPTIMIZERS[case.optimizer]
    optimizer = getattr(co, spec.stock_class.__name__)(parameters, **spec.options)
    return Stepper(optimizer, optimizer.step)


def ours_compiled(case: Case, parameters: list[torch.Tensor]) -> Stepper:
    optimizer = ours_eager(case, parameters).optimizer
    co.compile_step(optimizer, target=case.target, strict=True)
    return Stepper(optimizer, optimizer.step)


def ours_torch_compiled(case: Case, parameters: list[torch.Tensor]) -> Stepper:
    optimizer = ours_eager(case, parameters).optimizer
    return Stepper(optimizer, torch.compile(optimizer.step))


def ours_in_a_function(case: Case, parameters: list[torch.Tensor]) -> Stepper:
    optimizer = ours_eager(case, parameters).optimizer
    return Stepper(optimizer, torch.compile(lambda: optimizer.step()))


def ours_ending_a_graph(case: Case, parameters: list[torch.Tensor]) -> Stepper:
    optimizer = ours_eager(case, parameters).optimizer
    return Stepper(optimizer, torch.compile(lambda: optimizer.step(), fullgraph=True))


def ours_inside_a_graph(case: Case, parameters: list[torch.Tensor]) -> Stepper:
    optimizer = ours_eager(case, parameters).optimizer

    def step_and_go_on() -> int:
        optimizer.step()
        return len(optimizer.param_groups)

    return Stepper(optimizer, torch.compile(step_and_go_on, fullgraph=True))


def require_our_kernel(name: str, optimizer: torch.optim.Optimizer) -> None:
    """torch.compile has no `strict`, and a step that missed our kernels must not be reported as theirs."""
    report = co.explain(optimizer)
    targets = {bucket.target for bucket in report.buckets}
    if not targets or targets & {"eager", "torch.compile"}:
        raise BenchError(f"{name!r} did not run through a kernel of ours:\n{report}")


def stock_compiled(case: Case, parameters: list[torch.Tensor]) -> Stepper:
    optimizer = stock(case, parameters).optimizer
    return Stepper(optimizer, torch.compile(optimizer.step))


def our_backend(case: Case, parameters: list[torch.Tensor]) -> Stepper:
    if "compiled_optim" not in torch.compiler.list_backends():
        raise BenchError('the "compiled_optim" backend is not registered with torch: reinstall the package')
    optimizer = stock(case, parameters).optimizer
    step = torch.compile(optimizer.step, backend="compiled_optim", options={"target": case.target})
    return Stepper(optimizer, step)


_traced_row = partial(Row, rounds_once=True, on_request=True, must_reach_kernel=True)
ROWS = {
    "for-loop": Row("eager for-loop", for_loop),
    "foreach": Row("torch foreach", partial(stock, foreach=True), optimizers=_IN_TORCH),
    "fused": Row("torch fused", partial(stock, fused=True), rounds_once=True, optimizers=_FUSED_IN_TORCH),
    "npu-fused": Row("NpuFusedAdamW", npu_fused, optimizers=("adamw",), only_device="npu"),
    "eager": Row("ours eager", ours_eager, rounds_once=True),
    "compiled": Row("ours compiled", ours_compiled, rounds_once=True),
    "ours-torch-compile": Row(
        "ours, torch.compile(opt.step)", ours_torch_compiled, rounds_once=True, must_reach_kernel=True
    ),
    "function": _traced_row("ours, in a compiled function", ours_in_a_function),
    "fullgraph": _traced_row("ours, last with fullgraph", ours_ending_a_graph),
    "mid-graph": _traced_row("ours, not last with fullgraph", ours_inside_a_graph),
    "torch-compile": Row("torch.compile, stock", stock_compiled, on_request=True),
    "backend": Row("torch.compile, our backend", our_backend, on_request=True),
}


def known_defect(case: Case, row: str) -> str | None:
    """Why a peer is expected to fail the agreement check. Naming the row still runs it."""
    if (row, case.optimizer, case.device) == ("fused", "sgd", "cpu") and case.dtype in ("bf16", "fp16"):
        return "torch 2.13's fused SGD on CPU leaves most 16-bit weights unchanged"
    return None


def select_rows(case: Case, requested: list[str]) -> list[str]:
    """Row names in table order. `default` stands for every row that applies and is not on request."""
    supported = [name for name, row in ROWS.items() if row.supports(case)]
    for name in requested:
        if name != "default" and name not in supported:
            raise BenchError(f"{case} has no row {name!r}; its rows are {', '.join(supported)}")
    chosen = set(requested)
    if "default" in chosen:
        chosen |= {name for name in supported if not ROWS[name].on_request and not known_defect(case, name)}
    return [name for name in supported if name in chosen]
