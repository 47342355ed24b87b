"""`capture`: a step recorded once and replayed over the same buffers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.optimizer import mark_stepped
from compiled_optim.frontends import method
from compiled_optim.frontends.compile_step import compile_step, executor_of
from compiled_optim.frontends.held import HeldTensors
from compiled_optim.frontends.recording import record
from compiled_optim.state.scalars import as_scalars
from compiled_optim.state.signals import uninterrupted
from compiled_optim.state.spec import is_capturable, spec_of
from compiled_optim.step.scaling import GradScaling
from compiled_optim.step.selection import GroupSlice, select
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
    return Replay(optimizer, method.require_scaler(scaler))


class Replay:
    def __init__(self, optimizer: torch.optim.Optimizer, scaler: Any) -> None:
        self._optimizer, self._scaler = optimizer, scaler
        self._held = HeldTensors(optimizer)
        device, slices = self._held.device, select(optimizer, spec_of(optimizer))
        self._stepper, self._executor = Stepper(), stepper_of(optimizer).executor(optimizer)
        own = [self._held.in_place_of(part, part.scalars) for part in slices]
        for _, reason in self._stepper.planner.prepare(
            own, GradScaling(), self._executor.target_for
        ).leftovers:
            raise RuntimeError(f"This step cannot be captured: {reason}")
        self._is_released = False
        self._graph: Callable[[], None] | None = None
        if self._executor.target_for(device).can_be_recorded:
            self._graph = self._record(slices, device)
        self._held.adopt(slices)

    def __call__(self) -> None:
        if self._is_released:
            raise RuntimeError("This captured step has been released")
        stepper_of(self._optimizer).require_own_weights()
        mark_stepped(self._optimizer)
        stepper_of(self._optimizer).last = self._executor
        torch.optim.Optimizer.profile_hook_step(self._replay)(self._optimizer)

    def release(self) -> None:
        """Free the graph and the buffers that it holds. The optimizer can still step as usual."""
        self._is_released, self._graph, self._held.params = True, None, {}

    def _record(self, own_slices: list[GroupSlice], device: torch.device) -> Callable[[], None]:
        """The recorded step sees only the held tensors, and reads its hyperparameters from a buffer."""
        count = sum(len(part.scalars) for part in own_slices)
        self._hyperparameters = torch.zeros(count, dtype=torch.float64, device=device)
        self._inverse_scale = torch.ones((), dtype=torch.float32, device=device)
        # Set during warm-up and recording, which therefore change nothing.
        self._skip = torch.ones((), dtype=torch.float32, device=device)
        self._overflow = torch.zeros((), dtype=torch.float32, device=device)
        self._load_hyperparameters(own_slices)
        buffers = iter(self._hyperparameters.unbind())
        slices = [
            self._held.in_place_of(part, {name: next(buffers) for name in part.scalars})
            for part in own_slices
        ]
        step = self._step(slices, self._scaler and self._inverse_scale, self._skip)
        overflow = self._overflow

        def recorded() -> None:
            overflow.copy_(step())

        counter = stepper_of(self._optimizer).request(self._optimizer).skipped_steps
        before = None if counter is None else counter.clone()
        graph = record(recorded, device)
        if counter is not None:
            counter.copy_(before)  # type: ignore[arg-type]  # The warm-up was skipped, but was no step.
        return graph

    def _step(self, slices: list[GroupSlice], inverse_scale: Any, overflowed: Any) -> Callable[[], Any]:
        """A function that steps the held tensors and returns the skip flag."""
        grads = [held.grad for _, held in sorted(self._held.params.items())]
        counter, counts = spec_of(self._optimizer).counter, self._held.counts
        request = stepper_of(self._optimizer).request(self._optimizer, inverse_scale, overflowed)
        stepper, executor = self._stepper, self._executor

        @torch.no_grad()
        def step() -> Any:
            scaling = executor.resolve(request, grads)
            stepper.update(slices, scaling, executor)
            counter.advance(counts, scaling.skip)
            return scaling.skip

        return step

    @torch.no_grad()
    def _replay(self, optimizer: torch.optim.Optimizer) -> None:
        slices = select(optimizer, spec_of(optimizer))
        self._held.check(slices)
        inverse_scale, overflowed = self._scaler._begin_step(optimizer) if self._scaler else (None, None)
        if self._graph is None:
            own = [self._held.in_place_of(part, part.scalars) for part in slices]
            launch = self._step(own, inverse_scale, overflowed)
        else:
            self._load_hyperparameters(slices)
            for buffer, value, default in (
                (self._inverse_scale, inverse_scale, 1.0),
                (self._skip, overflowed, 0.0),
            ):
                buffer.fill_(default) if value is None else buffer.copy_(value)
            launch = self._graph
        uninterrupted(lambda: self._write(slices, launch))

    def _write(self, slices: list[GroupSlice], launch: Callable[[], Any]) -> None:
        self._held.adopt(slices)
        skip = launch()
        if self._graph is not None:
            torch.autograd.graph.increment_version([held.param for held in self._held.params.values()])
        if self._scaler:
            self._scaler._end_step(self._optimizer, self._overflow.clone() if self._graph else skip)

    def _load_hyperparameters(self, slices: list[GroupSlice]) -> None:
        values = [value for part in slices for value in as_scalars(part.scalars).values()]
        on_host = torch.tensor(
            [0.0 if isinstance(v, Tensor) else v for v in values], dtype=torch.float64, device="cpu"
        )
        self._hyperparameters.copy_(upload(on_host, self._hyperparameters.device))
        for index, value in enumerate(values):
            if isinstance(value, Tensor):
                self._hyperparameters[index].copy_(value)
