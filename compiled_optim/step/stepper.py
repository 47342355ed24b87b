"""One step of an optimizer that has a rule: check everything, then write."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiled_optim.rules.rule import Group, Rule
from compiled_optim.state.stock import run_stock_step
from compiled_optim.step import native_scan, norm, traced
from compiled_optim.step.caller_compile import CallerCompile
from compiled_optim.step.dispatch import Dispatcher
from compiled_optim.step.gate import Gate, gate_for
from compiled_optim.step.gather import Gatherer, Plan
from compiled_optim.step.overlap import OverlapCheck
from compiled_optim.targets.target import TargetError, is_disabled

# Above this many elements per tensor, checks in Python are under 2% of a step: not worth building the scan.
_LARGE = 1 << 18


def is_capturable(optimizer: torch.optim.Optimizer) -> bool:
    return all(group.get("capturable") for group in optimizer.param_groups)


class Stepper:
    """Holds no tensor and no optimizer: only settings, and what was learned about layouts and targets."""

    def __init__(
        self, rule_type: type[Rule], dispatcher: Dispatcher, max_grad_norm: float | None = None
    ) -> None:
        self.rule_type, self.dispatcher, self.max_grad_norm = rule_type, dispatcher, max_grad_norm
        self.caller_compile = CallerCompile()
        self._gatherer = Gatherer(rule_type)
        self._overlap = OverlapCheck()
        self._scan: ctypes.CDLL | None = None
        self._wants_scan: bool | None = None
        self._native_norm: norm.NativeNorm | None = norm.NativeNorm()
        self._given_gate: Gate | None = None

    def for_capture(self, device: torch.device) -> "Stepper":
        dispatcher = self.dispatcher
        if dispatcher.target_for(device) == "ascend" and device.type == "npu":
            # A GE graph is not known to run inside a capture, which takes only torch_npu's own ops.
            dispatcher = Dispatcher("eager", strict=False)
        return Stepper(self.rule_type, dispatcher, self.max_grad_norm)

    def step(self, optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if isinstance(optimizer, torch.optim.Adam):
            optimizer._accelerator_graph_capture_health_check()
        gate, self._given_gate = self._given_gate, None
        with torch.no_grad():
            if _passes_grad_scaler(optimizer):
                self.update(optimizer, gate or self.gate(optimizer))
        return loss

    def step_through(self, optimizer: torch.optim.Optimizer, gate: Gate) -> None:
        """`optimizer.step()` for a scaler. Unless capturable, it is not called at all after an overflow."""
        if not is_capturable(optimizer):
            if gate.skip is not None and gate.skip.item():
                return
            gate = Gate(gate.grad_factor)
        self._given_gate = gate
        try:
            optimizer.step()
        finally:
            self._given_gate = None

    @torch.no_grad()
    def gate(
        self, optimizer: Any, inverse_scale: Tensor | None = None, overflowed: Tensor | None = None
    ) -> Gate:
        """Read the gradients once if clipping or an overflow check needs it."""
        if self.max_grad_norm is None and inverse_scale is None:
            return Gate(skip=overflowed)
        grads = [
            grad for g in optimizer.param_groups for param in g["params"] if (grad := param.grad) is not None
        ]
        total = self._norm(grads, inverse_scale) if grads else torch.zeros((), device="cpu")
        if self.max_grad_norm is not None:
            norm.norm_buffer(optimizer).copy_(total)
        return gate_for(total, self.max_grad_norm, inverse_scale, overflowed)

    def _norm(self, grads: list[Tensor], inverse_scale: Tensor | None) -> Tensor:
        if traced.is_being_traced():
            return norm.traceable_norm(grads, inverse_scale)
        total = None
        if (
            self._native_norm is not None
            and self.dispatcher.target_for(grads[0].device) == "cpu"
            and not is_disabled()
        ):
            try:
                total = self._native_norm(grads)
            except TargetError as error:
                self.dispatcher.fall_back(str(error), error)
                self._native_norm = None
        if total is None:
            total = norm.foreach_norm(grads, math.inf if self.max_grad_norm is None else 2)
        return total if inverse_scale is None else total * inverse_scale.to(total.device)

    def update(self, optimizer: torch.optim.Optimizer, gate: Gate) -> None:
        if any(group["differentiable"] for group in optimizer.param_groups):
            self.dispatcher.fall_back("differentiable=True is left to torch's own step")
            return _torchs_step(optimizer, optimizer.param_groups, gate)
        if traced.is_being_traced():
            return traced.update_groups(optimizer, self.rule_type, optimizer.param_groups, gate)

        may_scan = not self.caller_compile.callback and not is_disabled()
        if self._scan is not None and may_scan:
            reports = native_scan.try_step(self._scan, optimizer, self.rule_type, gate)
            if reports is not None:
                self.dispatcher.last = reports
                return

        scan = (
            native_scan.loading()
            if self._scan is None and may_scan and self._gains_from_scan(optimizer)
            else None
        )
        plan = self._gatherer.plan(optimizer, gate)
        if shared := self._overlap.shared(plan.batches):
            plan = self._gatherer.plan(optimizer, gate, shared)
        leftovers = self._leftover_groups(plan)
        write = self.dispatcher.prepare(plan.batches, self.caller_compile.launcher())
        if scan is not None:
            self._adopt(scan.result())
        # First, since they may still be refused.
        if any(group.get("capturable") for group in leftovers):
            traced.update_groups(optimizer, self.rule_type, leftovers, gate)
        elif leftovers:
            _torchs_step(optimizer, leftovers, gate)
        write()
        plan.commit(optimizer)

    def _gains_from_scan(self, optimizer: torch.optim.Optimizer) -> bool:
        if self._wants_scan is None:
            params = [param for group in optimizer.param_groups for param in group["params"]]
            on_cpu = all(p.is_cpu and self.dispatcher.target_for(p.device) == "cpu" for p in params)
            self._wants_scan = on_cpu and sum(p.numel() for p in params) < _LARGE * len(params)
        return self._wants_scan

    def _adopt(self, scan: ctypes.CDLL | str) -> None:
        if not any(report.target == "cpu" for report in self.dispatcher.last):
            return
        if isinstance(scan, str):
            self.dispatcher.note(f"compiled, but tensors are checked more slowly in Python: {scan}")
        else:
            self._scan = scan

    def _leftover_groups(self, plan: Plan) -> list[Group]:
        groups: dict[int, Group] = {}
        for group, param, reason in plan.left_to_torch:
            if plan.gate.captured:
                raise RuntimeError(f"This step cannot be captured: {reason}")
            self.dispatcher.fall_back(f"{reason}, so the parameters concerned are updated one by one")
            # torch's fused CPU kernels assume what these tensors lack: plain, separate memory.
            fused = group["fused"] and not param.is_cpu
            groups.setdefault(id(group), {**group, "params": [], "fused": fused})["params"].append(param)
        return list(groups.values())


def _torchs_step(optimizer: torch.optim.Optimizer, groups: list[Group], gate: Gate) -> None:
    """torch's own code knows no gate, so it gets scaled copies of the gradients."""
    if gate.skip is not None and gate.skip.item():
        return
    grads = {p: p.grad for group in groups for p in group["params"] if p.grad is not None}
    try:
        if gate.grad_factor is not None:
            for param, grad in grads.items():
                with torch.enable_grad():
                    param.grad = (grad * gate.grad_factor.to(grad.device)).to(grad.dtype)
        run_stock_step(optimizer, groups)
    finally:
        for param, grad in grads.items():
            param.grad = grad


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
