"""`capture`: a step recorded once and replayed over the same buffers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.optimizer import has_hooks_or_profiler, mark_stepped
from compiled_optim.frontends import method, peers
from compiled_optim.frontends.compile_step import compile_step, executor_of
from compiled_optim.frontends.held import HeldTensors, no_longer_fits
from compiled_optim.frontends.recording import record
from compiled_optim.frontends.unmoved import Unmoved
from compiled_optim.rules.rule import Group
from compiled_optim.state.scalars import as_scalars
from compiled_optim.state.signals import uninterrupted
from compiled_optim.state.spec import is_capturable
from compiled_optim.step.begin import Step, begin
from compiled_optim.step.plan import Plan
from compiled_optim.step.scaling import GradScaling
from compiled_optim.step.selection import GroupSlice
from compiled_optim.step.stepper import Stepper, stepper_of
from compiled_optim.targets.coefficients import upload


def capture(optimizer: torch.optim.Optimizer, scaler: Any = None) -> "Replay":
    """Record the step of a `capturable=True` optimizer, after a backward pass has made its gradients.

    Call the result in place of `optimizer.step()`. Recording takes no step.

    Args:
        scaler: a `co.GradScaler`. The result then stands for `scaler.step(optimizer)`.

    Example:
        >>> optimizer = co.AdamW(model.parameters(), capturable=True)
        >>> loss_of(batch).backward()
        >>> replay = co.capture(optimizer)
        >>> replay()
    """
    if executor_of(optimizer) is None:
        compile_step(optimizer)
    if not method.has_our_step(optimizer):
        raise ValueError(f"{type(optimizer).__name__} cannot be captured: its step is not one of our rules")
    if not is_capturable(optimizer) or any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("capture needs capturable=True, and differentiable=False, in every group")
    scaler = method.require_scaler(scaler)
    if reason := peers.why_no_graph(optimizer, scaler is not None):
        raise ValueError(f"This step cannot be captured: {reason}")
    return Replay(optimizer, scaler)


class Replay:
    def __init__(self, optimizer: torch.optim.Optimizer, scaler: Any) -> None:
        self._optimizer, self._scaler = optimizer, scaler
        step = begin(optimizer)
        slices = step.select()
        self._held = HeldTensors(optimizer, slices)
        device = self._held.device
        self._stepper, self._executor = Stepper(), step.stepper.executor(optimizer)
        held = list(map(self._held.in_place_of, slices))
        for _, reason in self._stepper.planner.prepare(
            held, GradScaling(), self._executor.target_for
        ).leftovers:
            raise RuntimeError(f"This step cannot be captured: {reason}")
        self._is_released, self._norm_options = False, _norm_options(step.stepper)
        for part in (part for part in slices if part.spec.rule.initial(part.options)):
            for param in (param for param in part.params if not optimizer.state.get(param)):
                step.stepper.early_state.mark(param, part.options)
        # Whether recording made all the state, and no replay has followed.
        self._has_blank_state = not any(
            optimizer.state.get(param) for part in slices for param in part.params
        )
        with torch.no_grad():
            closing = step.closing(GradScaling(skip=torch.ones((), device=device)))
        self._graph: Callable[[], None] | None = None
        self._unmoved: Unmoved | None = None
        if self._executor.target_for(device).can_be_recorded:
            self._graph = self._record(step, held, device)
            self._held.fix_state()
        self._held.adopt(slices)
        closing.commit()

    def __call__(self) -> None:
        if self._is_released:
            raise RuntimeError("This captured step has been released")
        mark_stepped(self._optimizer)
        stepper_of(self._optimizer).last = self._executor
        if has_hooks_or_profiler(self._optimizer):
            torch.optim.Optimizer.profile_hook_step(self._replay)(self._optimizer)
        else:
            self._replay(self._optimizer)

    def release(self) -> None:
        """Free the graph and the buffers that it holds. The optimizer can still step as usual."""
        self._is_released, self._graph, self._unmoved = True, None, None
        self._held.release()

    def _record(self, step: Step, slices: list[GroupSlice], device: torch.device) -> Callable[[], None]:
        """Record the step on the held tensors. It reads its hyperparameters from a buffer."""
        count = sum(len(_inputs(part)) for part in slices)
        self._hyperparameters = torch.zeros(count, dtype=torch.float64, device=device)
        self._inverse_scale = torch.ones((), dtype=torch.float32, device=device)
        # Set during warm-up and recording, which therefore change nothing.
        self._skip = torch.ones((), dtype=torch.float32, device=device)
        self._overflow = torch.zeros((), dtype=torch.float32, device=device)
        self._load_hyperparameters(slices)
        buffers = iter(self._hyperparameters.unbind())
        slices = [_with_inputs(part, {name: next(buffers) for name in _inputs(part)}) for part in slices]
        # Receives the rule's `group_keys` from the recording, by the index of each slice's first parameter.
        self._results: dict[int, Group] = {part.indices[0]: {} for part in slices}
        slices = [dataclasses.replace(part, holders=[self._results[part.indices[0]]]) for part in slices]
        update = self._update(step, slices, self._scaler and self._inverse_scale, self._skip)
        overflow = self._overflow

        def recorded() -> None:
            overflow.copy_(update())

        counter = step.request().skipped_steps
        before = None if counter is None else counter.clone()
        graph = record(recorded, device)
        if counter is not None:
            counter.copy_(before)  # type: ignore[arg-type]  # The warm-up was skipped, but was no step.
        return graph

    def _update(
        self, step: Step, slices: list[GroupSlice], inverse_scale: Any, overflowed: Any
    ) -> Callable[[], Any]:
        """A function that updates the held tensors and returns the skip flag."""
        grads = [held.grad for _, held in sorted(self._held.params.items())]
        request, stepper, executor = step.request(inverse_scale, overflowed), self._stepper, self._executor

        @torch.no_grad()
        def update() -> Any:
            scaling = executor.resolve(request, grads)
            stepper.update(slices, scaling, executor)
            return scaling.skip

        return update

    @torch.no_grad()
    def _replay(self, optimizer: torch.optim.Optimizer) -> None:
        step = begin(optimizer)
        if _norm_options(step.stepper) != self._norm_options:
            raise no_longer_fits("max_grad_norm, skip_nonfinite or norm_group has changed")
        if (unmoved := self._unmoved) is not None:
            try:
                if (slices := unmoved.slices(step)) is not None:
                    self._take(step, slices, unmoved)
                    return
            finally:
                unmoved.release()
        slices, self._unmoved = step.select(), None
        self._held.check(slices)
        if self._take(step, slices, None):
            self._unmoved = Unmoved.after_adopting(step, self._held, slices)

    def _take(self, step: Step, slices: list[GroupSlice], unmoved: Unmoved | None) -> bool:
        """Take one replay's step. Returns False if it only made state."""
        optimizer = self._optimizer
        inverse_scale, overflowed = self._scaler._begin_step(optimizer) if self._scaler else (None, None)
        has_blank_state, self._has_blank_state = self._has_blank_state, False
        if step.bookkeeping.only_makes_state(has_blank_state):
            skip = step.scaling(self._executor, inverse_scale, overflowed).skip
            step.make_state()
            if self._scaler:
                self._scaler._end_step(optimizer, skip)
            return False
        closing = step.closing(GradScaling(), is_steady=True)
        if self._graph is None:
            launch = self._update(step, list(map(self._held.in_place_of, slices)), inverse_scale, overflowed)
        else:
            self._load_hyperparameters(slices)
            self._skip.fill_(0.0) if overflowed is None else self._skip.copy_(overflowed)
            if self._scaler:
                scale = self._inverse_scale
                scale.fill_(1.0) if inverse_scale is None else scale.copy_(inverse_scale)
            launch = self._graph
        uninterrupted(lambda: self._write(slices, unmoved, launch, closing))
        return True

    def _write(
        self, slices: list[GroupSlice], unmoved: Unmoved | None, launch: Callable[[], Any], closing: Plan
    ) -> None:
        if unmoved is None:
            self._held.adopt(slices)
            torch.autograd.graph.increment_version([held.param for held in self._held.params.values()])
        else:
            unmoved.adopt()
        skip = launch()
        if self._graph is not None:
            skip = self._overflow
            for part in slices:
                for key, value in self._results[part.indices[0]].items():
                    value = value.clone() if isinstance(value, Tensor) else value
                    for group in part.holders:
                        group[key] = value
        closing.scaling.skip = skip
        closing.commit()
        if self._scaler:
            self._scaler._end_step(self._optimizer, skip.clone())

    def _load_hyperparameters(self, slices: list[GroupSlice]) -> None:
        values = [value for part in slices for value in as_scalars(_inputs(part)).values()]
        on_host = torch.tensor(
            [0.0 if isinstance(v, Tensor) else v for v in values], dtype=torch.float64, device="cpu"
        )
        self._hyperparameters.copy_(upload(on_host, self._hyperparameters.device))
        for index, value in enumerate(values):
            if isinstance(value, Tensor):
                self._hyperparameters[index].copy_(value)


def _norm_options(stepper: Stepper) -> tuple[Any, ...]:
    """The settings of `compile_step` that a recording freezes, and that change the weights."""
    return stepper.max_grad_norm, stepper.skip_nonfinite, stepper.norm_group and stepper.norm_group.resolve()


def _inputs(part: GroupSlice) -> dict[str, Any]:
    """The values that a recording must not freeze: the hyperparameters, and any count that a group keeps."""
    return part.scalars if part.steps_taken is None else {**part.scalars, "steps_taken": part.steps_taken}


def _with_inputs(part: GroupSlice, inputs: dict[str, Any]) -> GroupSlice:
    scalars = {name: inputs[name] for name in part.scalars}
    return dataclasses.replace(part, scalars=scalars, steps_taken=inputs.get("steps_taken"))
