"""One step of an optimizer that has a rule: check everything, then write."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.layout import PLAIN
from compiled_optim.state.scalars import count_group_steps
from compiled_optim.state.shards import global_norm
from compiled_optim.state.spec import OptimizerSpec, is_capturable, spec_of
from compiled_optim.state.stock import stock_class
from compiled_optim.step import emit as traced
from compiled_optim.step import native_scan, norm
from compiled_optim.step.caller_compile import CallerCompile
from compiled_optim.step.execute import Executor
from compiled_optim.step.leftovers import torchs_step, update_leftovers
from compiled_optim.step.master_watch import MasterWatch
from compiled_optim.step.overlap import OverlapCheck
from compiled_optim.step.prepare import Gatherer
from compiled_optim.step.scaling import GradScaling, gate_for
from compiled_optim.targets.base import TargetError, is_disabled

# Above this many elements per tensor, checks in Python are under 2% of a step: not worth building the scan.
_LARGE = 1 << 18


class Stepper:
    """Holds no tensor and no optimizer: only settings, and what was learned about layouts and targets."""

    def __init__(self, executor: Executor, max_grad_norm: float | None = None) -> None:
        self.executor, self.max_grad_norm = executor, max_grad_norm
        self.caller_compile = CallerCompile()
        self.master_watch = MasterWatch()
        # In a GE graph, comparing a master with its weight would triple the nodes.
        self._gatherer = Gatherer(lambda device: executor.target_for(device) == "ascend")
        self._overlap = OverlapCheck()
        self._scan: ctypes.CDLL | None = None
        self._wants_scan: bool | None = None
        self._native_norm: norm.NativeNorm | None = norm.NativeNorm()
        self._given_gate: GradScaling | None = None

    def for_capture(self, device: torch.device) -> "Stepper":
        executor = self.executor
        if executor.target_for(device) == "ascend" and device.type == "npu":
            # A GE graph is not known to run inside a capture, which takes only torch_npu's own ops.
            executor = Executor("eager", strict=False)
        return Stepper(executor, self.max_grad_norm)

    def step(self, optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # With the native scan, all tensors are on the CPU.
        if self._scan is None and "capturable" in optimizer.defaults and stock_class(optimizer) is not None:
            optimizer._accelerator_graph_capture_health_check()
        gate, self._given_gate = self._given_gate, None
        with torch.no_grad():
            if _passes_grad_scaler(optimizer):
                self.update(optimizer, gate or self.gate(optimizer))
        return loss

    def step_through(self, optimizer: torch.optim.Optimizer, gate: GradScaling) -> None:
        """`optimizer.step()` for a scaler. Unless capturable, it is not called at all after an overflow."""
        if not is_capturable(optimizer):
            if gate.skip is not None and gate.skip.item():
                return
            gate = GradScaling(gate.grad_factor)
        self._given_gate = gate
        try:
            optimizer.step()
        finally:
            self._given_gate = None

    @torch.no_grad()
    def gate(
        self, optimizer: Any, inverse_scale: Tensor | None = None, overflowed: Tensor | None = None
    ) -> GradScaling:
        """Read the gradients once if clipping or an overflow check needs it."""
        if self.max_grad_norm is None and inverse_scale is None:
            return GradScaling(skip=overflowed)
        grads = spec_of(optimizer).grads(optimizer.param_groups)
        total = self._norm(grads, inverse_scale) if grads else torch.zeros((), device="cpu")
        if self.max_grad_norm is not None:
            norm.norm_buffer(optimizer).copy_(total)
        return gate_for(total, self.max_grad_norm, inverse_scale, overflowed)

    def _norm(self, grads: list[Tensor], inverse_scale: Tensor | None) -> Tensor:
        if traced.is_being_traced():
            return norm.traceable_norm(grads, inverse_scale)
        order = math.inf if self.max_grad_norm is None else 2
        total = global_norm(grads, lambda own: self._local_norm(own, order), order)
        return total if inverse_scale is None else total * inverse_scale.to(total.device)

    def _local_norm(self, grads: list[Tensor], order: float) -> Tensor:
        on_cpu = self.executor.target_for(grads[0].device) == "cpu" and not is_disabled()
        if self._native_norm is not None and on_cpu:
            try:
                if (total := self._native_norm(grads)) is not None:
                    return total
            except TargetError as error:
                self.executor.fall_back(str(error), error)
                self._native_norm = None
        return norm.foreach_norm(grads, order)

    def update(self, optimizer: torch.optim.Optimizer, gate: GradScaling) -> None:
        groups, spec = optimizer.param_groups, spec_of(optimizer)
        if any(group.get("differentiable") for group in groups):
            self.executor.fall_back("differentiable=True is left to torch's own step")
            return torchs_step(optimizer, groups, gate)
        if traced.is_being_traced():
            return traced.update_groups(optimizer, spec, groups, gate)

        may_scan = not self.caller_compile.callback and not is_disabled()
        reports = self._scan and may_scan and native_scan.try_step(self._scan, optimizer, spec, gate)
        if isinstance(reports, list):
            self.executor.last = reports
        else:
            wants_scan = self._scan is None and may_scan and self._gains_from_scan(optimizer)
            self._update_by_plan(optimizer, spec, gate, wants_scan)
        if spec.counts_by_group:
            count_group_steps(groups, gate.skip)

    def _update_by_plan(
        self, optimizer: Any, spec: OptimizerSpec, gate: GradScaling, wants_scan: bool
    ) -> None:
        scan = native_scan.loading() if wants_scan else None
        plan = self._gatherer.plan(optimizer, spec, gate)
        if shared := self._overlap.shared(plan.batches):
            plan = self._gatherer.plan(optimizer, spec, gate, shared)
        for *_, reason in plan.left_over:
            if gate.captured:
                raise RuntimeError(f"This step cannot be captured: {reason}")
            self.executor.fall_back(f"{reason}, so the parameters concerned are updated one by one")
        self.master_watch.reconcile_changed(plan.trusted)
        write = self.executor.prepare(plan.batches, self.caller_compile.launcher())
        if scan is not None:
            self._adopt(scan.result())
        if plan.left_over:  # First, since they may still be refused.
            update_leftovers(optimizer, spec, [(group, param) for group, param, _ in plan.left_over], gate)
        write()
        plan.commit(optimizer)
        self.master_watch.remember(plan.trusted)

    def _gains_from_scan(self, optimizer: torch.optim.Optimizer) -> bool:
        if self._wants_scan is None:
            params = [param for group in optimizer.param_groups for param in group["params"]]
            on_cpu = all(
                type(p) in PLAIN and p.is_cpu and self.executor.target_for(p.device) == "cpu" for p in params
            )
            self._wants_scan = on_cpu and sum(p.numel() for p in params) < _LARGE * len(params)
        return self._wants_scan

    def _adopt(self, scan: ctypes.CDLL | str) -> None:
        if not any(report.target == "cpu" for report in self.executor.last):
            return
        if isinstance(scan, str):
            self.executor.note(f"compiled, but tensors are checked more slowly in Python: {scan}")
        else:
            self._scan = scan


def _passes_grad_scaler(optimizer: torch.optim.Optimizer) -> bool:
    """With `fused=True`, GradScaler leaves both the skip and the unscaling to the step."""
    found_inf, scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
    if found_inf is not None and bool(found_inf):
        return False
    if scale is not None:
        for grad in spec_of(optimizer).grads(optimizer.param_groups):
            grad.div_(scale.to(grad.device).reshape(()))
    return True
