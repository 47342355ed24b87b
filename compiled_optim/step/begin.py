"""`begin` starts a step for every way in, and `Plan.commit` ends it."""

from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.dynamo import is_being_traced, run_while_tracing
from compiled_optim._torch.optimizer import named_range
from compiled_optim.state.bookkeeping import GradOf
from compiled_optim.state.early_averages import BeforeFirstRealStep
from compiled_optim.state.signals import uninterrupted
from compiled_optim.state.spec import spec_of
from compiled_optim.state.spread import Spread
from compiled_optim.step.execute import Executor, StalePlan
from compiled_optim.step.leftovers import run_torch_step
from compiled_optim.step.plan import Plan
from compiled_optim.step.scaling import GradScaling, ScalingRequest
from compiled_optim.step.selection import GroupSlice, select
from compiled_optim.step.stepper import Stepper, stepper_of
from compiled_optim.targets.device_graphs import is_recording


def begin(optimizer: Any) -> "Step":
    """Start a step, or raise if the optimizer cannot take one. It needs no gradient. Dynamo can trace it."""
    stepper = stepper_of(optimizer)
    if stepper.has_ema_weights:
        _refuse_to_step_averages(optimizer)
    if torch.compiler.is_dynamo_compiling():
        _before_a_trace(optimizer)
        return Step(optimizer, stepper)
    step = Step(optimizer, stepper)
    _refuse_norm_options_in_groups(optimizer, stepper)
    if stepper.early_state.started_from and not (is_being_traced() or is_recording()):
        stepper.early_state.restart(optimizer)
    if stepper.early_averages.marks or (not optimizer.state and _keeps_averages(optimizer)):
        stepper.early_averages.restart()
        if stepper.early_averages.marks or not optimizer.state:
            step.bookkeeping = BeforeFirstRealStep(optimizer, stepper.early_averages, step.bookkeeping)
    return step


@run_while_tracing  # torch 2.7 drops the text of an error that traced code raises.
def _refuse_to_step_averages(optimizer: Any) -> None:
    raise RuntimeError("A step cannot be taken inside ema_weights()")


def _keeps_averages(optimizer: Any) -> bool:
    return any(group.get("ema_decay") is not None for group in optimizer.param_groups)


def _refuse_norm_options_in_groups(optimizer: Any, stepper: Stepper) -> None:
    for key in stepper.absent_norm_options:
        for group in optimizer.param_groups:
            if key in group and (group[key] or None) != (getattr(stepper, key) or None):
                raise ValueError(
                    f"{key} holds for all groups together, so setting it in a group has no effect. "
                    "Remove it there, and give it to compile_step"
                )


@run_while_tracing
def _before_a_trace(optimizer: Any) -> None:
    """What `begin` does in Python, once for all runs of the graph."""
    stepper = stepper_of(optimizer)
    _refuse_norm_options_in_groups(optimizer, stepper)
    stepper.early_averages.restart()
    stepper.early_averages.marks.clear()
    stepper.early_state.restart(optimizer)
    stepper.early_state.started_from.clear()


class Step:
    """A step that has begun. It ends when one of its plans commits, and may be dropped before that."""

    # Set if other ranks hold some of the gradients.
    spread: Spread | None = None
    # Set once the ranks have compared gradients. It maps the id of each parameter whose gradient only other
    # ranks have to zeros.
    stand_ins: dict[int, Tensor] | None = None

    def __init__(self, optimizer: Any, stepper: Stepper) -> None:
        self.optimizer, self.stepper, self.spec = optimizer, stepper, spec_of(optimizer)
        self.spec.check_step(optimizer)
        unfinished = stepper.unfinished
        self.bookkeeping = self.spec.bookkeeping(optimizer) if unfinished is None else unfinished

    def is_capturable(self) -> bool:
        return self.spec.is_capturable(self.optimizer.param_groups)

    def request(
        self, inverse_scale: Tensor | None = None, overflowed: Tensor | None = None
    ) -> ScalingRequest:
        """The optimizer's clipping and overflow check, together with a scaler's arguments."""
        optimizer, stepper = self.optimizer, self.stepper
        if not torch.compiler.is_dynamo_compiling():  # Under Dynamo, they were made when the trace began.
            stepper.make_buffers(optimizer)
        buffer = None if stepper.max_grad_norm is None else optimizer.grad_norm
        counter = optimizer.skipped_steps if stepper.skip_nonfinite else None
        return ScalingRequest(stepper.max_grad_norm, buffer, inverse_scale, overflowed, counter, self.spread)

    def scaling(
        self, executor: Executor, inverse_scale: Tensor | None = None, overflowed: Tensor | None = None
    ) -> GradScaling:
        """The gradient factor and the skip flag.

        It reads the gradients once, if clipping or a check needs to.
        """
        stepper = self.stepper
        known = None if stepper.folded is None else stepper.folded.grad_factor
        if stepper.max_grad_norm is None and inverse_scale is None and not stepper.skip_nonfinite:
            return GradScaling(known, overflowed)
        with torch.no_grad(), named_range("grad_norm"):
            grads = self.spec.grads(self.optimizer.param_groups)
            if known is None:
                return executor.resolve(self.request(inverse_scale, overflowed), grads)
            # The norm includes this factor, as it does a scaler's. Unlike a scaler, it does not ask for a
            # skip.
            found = executor.resolve(self.request(known), grads)
            return found if stepper.skip_nonfinite else GradScaling(found.grad_factor)

    def select(
        self, grad_of: GradOf | None = None, only: dict[int, list[int]] | None = None
    ) -> list[GroupSlice]:
        """Slices of the parameters that have a gradient.

        `only` maps group numbers to the indices to consider.
        """
        return select(
            self.optimizer, self.spec, self.bookkeeping.steps_taken, grad_of or self.spec.grad, only
        )

    def closing(self, scaling: GradScaling, grad_of: GradOf | None = None, is_steady: bool = False) -> Plan:
        """The plan that ends a step: it has no buckets, only the idle state and the groups' counts."""
        idle = self.bookkeeping.idle_state(grad_of or self.spec.grad, is_steady)
        return Plan(scaling, new_state=idle, counts=[self.bookkeeping.count])

    @torch.no_grad()
    def plan(self, scaling: GradScaling, executor: Executor, grad_of: GradOf | None = None) -> Plan:
        """Check and plan the whole step without running it. The caller runs its buckets, and then commits it.

        `grad_of` gives stand-ins for gradients that are yet to be made, or None for a parameter that will
        have none. Only their layouts count, so a weight can stand in for its gradient. `scaling` may hold
        placeholders too, if `plan.scaling` is set to the real one before the commit.
        """
        self.stepper.last = executor
        with named_range("check"):
            slices, planner = self.select(grad_of), self.stepper.planner
            plan = planner.prepare(slices, scaling, executor.target_for, has_stand_ins=grad_of is not None)
        plan.include(self.closing(scaling, grad_of))
        plan.reads_skip = scaling.skip is not None and not self.is_capturable()
        return plan

    def take(self, scaling: GradScaling, executor: Executor) -> None:
        """Update every parameter that has a gradient, and commit."""
        optimizer, stepper = self.optimizer, self.stepper
        stepper.last = executor
        for group in optimizer.param_groups:
            if group.get("differentiable"):
                executor.fall_back("differentiable=True is left to torch's own step")
                return run_torch_step(optimizer, optimizer.param_groups, scaling)
        if self.bookkeeping.only_makes_state():
            return self.make_state()
        if self.stand_ins is not None:
            grad_of = self._grad_or_stand_in if self.stand_ins else None
            return stepper.update(self.select(grad_of), scaling, executor, self.closing(scaling, grad_of))
        if is_being_traced() or stepper.folded is not None:
            return stepper.update(self.select(), scaling, executor, self.closing(scaling))
        try:
            with named_range("check"):
                plan = stepper.scan.prepare(optimizer, self.spec, self.bookkeeping, scaling, executor)
            if plan:
                plan.new_state += self.bookkeeping.idle_state(self.spec.grad, True)
                plan.counts.append(self.bookkeeping.count)
                return executor.run(plan, self.select)
        except StalePlan:
            pass
        finally:
            stepper.scan.release()
        stepper.update(self.select(), scaling, executor, self.closing(scaling))

    def _grad_or_stand_in(self, param: Tensor) -> Tensor | None:
        return (self.stand_ins or {}).get(id(param), self.spec.grad(param))

    @torch.no_grad()
    def make_state(self) -> None:
        """End the step as if no parameter had a gradient, and without counting it."""
        skipped = GradScaling(skip=torch.ones((), device="cpu"))
        uninterrupted(self.closing(skipped, lambda param: None).commit)
