"""One step of an optimizer that has a rule: select, prepare, run, commit."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.dynamo import is_being_traced
from compiled_optim._torch.optimizer import named_range
from compiled_optim.state.shards import is_sharded
from compiled_optim.state.spec import spec_of
from compiled_optim.step.dummy_step import is_dummy_step, take_dummy_step
from compiled_optim.step.emit import check_all, emit
from compiled_optim.step.execute import Executor, StalePlan
from compiled_optim.step.formula import has_stages
from compiled_optim.step.leftovers import torchs_step
from compiled_optim.step.native_scan import NativeScan
from compiled_optim.step.prepare import Planner
from compiled_optim.step.scaling import GradScaling, ScalingRequest, norm_buffer, skip_counter
from compiled_optim.step.selection import GroupSlice, idle_state, select

STEPPER = "_compiled_optim_stepper"
# The `max_grad_norm` and `skip_nonfinite` that one of our constructors was given.
GUARDS = "_compiled_optim_guards"


class Stepper:
    """An optimizer's settings, and what its steps have learned. It holds no weight and no optimizer."""

    def __init__(self, max_grad_norm: float | None = None, skip_nonfinite: bool = False) -> None:
        self.max_grad_norm, self.skip_nonfinite = max_grad_norm, skip_nonfinite
        # Set while `step_in_backward` serves this optimizer.
        self.steps_in_backward = False
        # Set inside `ema_weights`, whose end would undo a step.
        self.has_ema_weights = False
        # The executor that `compile_step` chose, if it was applied.
        self.chosen: Executor | None = None
        # The others, by their settings and the way in.
        self.executors: dict[Any, Executor] = {}
        # What `explain` reports on: an executor, or the number of a trace that ran without one.
        self.last: Executor | int | None = None
        # Keeps alive what compiled graphs refer to by number.
        self.traces: list[Any] = []
        self.planner, self._scan = Planner(), NativeScan()

    def executor(self, optimizer: Any) -> Executor:
        """The executor for a plain call to `step`."""
        if self.chosen is not None:
            return self.chosen
        fused = any(options.get("fused") for options in (optimizer.defaults, *optimizer.param_groups))
        target = "auto" if fused else "eager"
        return self.executors.get(target) or self.executors.setdefault(target, Executor(target))

    def request(
        self, optimizer: Any, inverse_scale: Tensor | None = None, overflowed: Tensor | None = None
    ) -> ScalingRequest:
        buffer = None if self.max_grad_norm is None else norm_buffer(optimizer)
        counter = skip_counter(optimizer) if self.skip_nonfinite else None
        return ScalingRequest(self.max_grad_norm, buffer, inverse_scale, overflowed, counter)

    def scaling(
        self,
        optimizer: Any,
        executor: Executor,
        inverse_scale: Tensor | None = None,
        overflowed: Tensor | None = None,
    ) -> GradScaling:
        """Read the gradients once, if clipping or an overflow check needs it."""
        if self.max_grad_norm is None and inverse_scale is None and not self.skip_nonfinite:
            return GradScaling(skip=overflowed)
        with torch.no_grad(), named_range("grad_norm"):
            grads = spec_of(optimizer).grads(optimizer.param_groups)
            return executor.resolve(self.request(optimizer, inverse_scale, overflowed), grads)

    def require_own_weights(self) -> None:
        """Raise inside `ema_weights`. Every way of taking a step calls this before it writes."""
        if self.has_ema_weights:
            raise RuntimeError("A step cannot be taken inside ema_weights()")

    def step(self, optimizer: Any, scaling: GradScaling, executor: Executor) -> None:
        """Update every parameter that has a gradient."""
        groups, spec, self.last = optimizer.param_groups, spec_of(optimizer), executor
        self.require_own_weights()
        if any(group.get("differentiable") for group in groups):
            executor.fall_back("differentiable=True is left to torch's own step")
            return torchs_step(optimizer, groups, scaling)
        if is_dummy_step(optimizer, spec):
            return take_dummy_step(optimizer, spec)
        counts = [spec.counter.begin(optimizer)]
        try:
            with named_range("check"):
                plan = self._scan.prepare(optimizer, spec, scaling, executor)
            if plan:
                plan.counts += counts
                executor.run(plan)
        except StalePlan:
            plan = None
        finally:
            self._scan.release()
        if not plan:
            self.update(select(optimizer, spec), scaling, executor, idle_state(optimizer, spec), counts)

    def update(
        self,
        slices: list[GroupSlice],
        scaling: GradScaling,
        executor: Executor,
        new_state: Sequence[Any] = (),
        counts: Sequence[Callable[[Tensor | None], None]] = (),
    ) -> None:
        """Update some parameters. `new_state` and `counts` are committed with the plan's own."""
        self.last = executor
        if is_being_traced():
            check_all(slices)
            if any(has_stages(part.spec) and any(map(is_sharded, part.params)) for part in slices):
                raise NotImplementedError("A rule with reductions cannot be traced by make_fx on DTensors")
            for part in slices:
                emit(part, scaling)
            for count_step in counts:
                count_step(scaling.skip)
            return
        with named_range("check"):
            plan = self.planner.prepare(slices, scaling, executor.target_for)
        plan.new_state += new_state
        plan.counts += counts
        try:
            executor.run(plan)
        except StalePlan:
            return self.update(slices, scaling, executor, new_state, counts)


def stepper_of(optimizer: Any) -> Stepper:
    if (stepper := getattr(optimizer, STEPPER, None)) is None:
        setattr(optimizer, STEPPER, stepper := Stepper(*getattr(optimizer, GUARDS, ())))
    return stepper
