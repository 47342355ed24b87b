"""One step of an optimizer that has a rule: check everything, then write."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from compiled_optim.rules.rule import Group
from compiled_optim.step import native_scan
from compiled_optim.step.caller_compile import CallerCompile
from compiled_optim.step.dispatch import Dispatcher
from compiled_optim.step.gather import Gatherer, Plan
from compiled_optim.step.overlap import OverlapCheck
from compiled_optim.step.stock import RULES, run_stock_step, stock_class
from compiled_optim.targets.target import is_disabled


class Stepper:
    """Holds no tensor and no optimizer: only what was learned about layouts and targets."""

    def __init__(self, optimizer: torch.optim.Optimizer, dispatcher: Dispatcher) -> None:
        cls = stock_class(optimizer)
        assert cls is not None
        self.dispatcher = dispatcher
        self.caller_compile = CallerCompile()
        self._rule_type = RULES[cls]
        self._gatherer = Gatherer(self._rule_type)
        self._scan: ctypes.CDLL | None = None
        self._overlap = OverlapCheck()

    def step(self, optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if "capturable" in optimizer.defaults:
            optimizer._accelerator_graph_capture_health_check()
        with torch.no_grad():
            if _passes_grad_scaler(optimizer):
                self._update(optimizer)
        return loss

    def _update(self, optimizer: torch.optim.Optimizer) -> None:
        for option in ("differentiable", "capturable"):
            if any(group.get(option) for group in optimizer.param_groups):
                self.dispatcher.fall_back(f"{option}=True is left to torch's own step")
                run_stock_step(optimizer, optimizer.param_groups)
                return

        if self._scan is not None and not self.caller_compile.callback and not is_disabled():
            reports = native_scan.try_step(self._scan, optimizer, self._rule_type)
            if reports is not None:
                self.dispatcher.last = reports
                return

        scan = native_scan.loading() if self._scan is None and self._may_use_cpu_target(optimizer) else None
        plan = self._gatherer.plan(optimizer)
        if shared := self._overlap.shared(plan.batches):
            plan = self._gatherer.plan(optimizer, shared)
        leftovers = self._groups_for_torch(plan)
        write = self.dispatcher.prepare(plan.batches, self.caller_compile.launcher())
        if scan is not None:
            self._adopt(scan.result())
        if leftovers:
            run_stock_step(optimizer, leftovers)  # First, since it may still refuse them.
        write()
        plan.commit(optimizer)

    def _may_use_cpu_target(self, optimizer: torch.optim.Optimizer) -> bool:
        if self.dispatcher.target_for(torch.device("cpu")) != "cpu" or self.caller_compile.callback:
            return False
        return not is_disabled() and all(
            p.is_cpu for group in optimizer.param_groups for p in group["params"]
        )

    def _adopt(self, scan: ctypes.CDLL | str) -> None:
        if not any(report.target == "cpu" for report in self.dispatcher.last):
            return
        if isinstance(scan, str):
            self.dispatcher.note(f"compiled, but tensors are checked more slowly in Python: {scan}")
        else:
            self._scan = scan

    def _groups_for_torch(self, plan: Plan) -> list[Group]:
        groups: dict[int, Group] = {}
        for group, param, reason in plan.left_to_torch:
            self.dispatcher.fall_back(f"{reason}, so torch's own step updates the parameters concerned")
            # torch's fused CPU kernels assume what these tensors lack: plain, separate memory.
            own = groups.setdefault(
                id(group), {**group, "params": [], "fused": group["fused"] and not param.is_cpu}
            )
            own["params"].append(param)
        return list(groups.values())


def _passes_grad_scaler(optimizer: torch.optim.Optimizer) -> bool:
    """With `fused=True`, GradScaler leaves both the skip and the unscaling to the step."""
    found_inf, scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
    if found_inf is not None and bool(found_inf):
        return False
    if scale is not None:
        for group in optimizer.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.grad.div_(scale.to(param.grad.device).reshape(()))
    return True
