"""`capture`: a step recorded once and replayed over the same buffers."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim.api import compile_step, dispatcher_of
from compiled_optim.graph_mode.recording import record
from compiled_optim.rules.rule import Rule
from compiled_optim.state import layout
from compiled_optim.state.entries import all_keys, describe, is_new, new_state, why_invalid
from compiled_optim.step import entry
from compiled_optim.step.gate import Gate
from compiled_optim.step.norm import norm_buffer
from compiled_optim.targets.coefficients import upload


def capture(optimizer: torch.optim.Optimizer, scaler: Any = None) -> "Replay":
    """Record the step of a `capturable=True` optimizer, after a backward pass has made its gradients.

    The result is called in place of `optimizer.step()`, or of `scaler.step(optimizer)`.
    Recording takes no step.
    """
    if dispatcher_of(optimizer) is None:
        compile_step(optimizer)
    if not entry.has_our_step(optimizer):
        raise ValueError(f"{type(optimizer).__name__} cannot be captured: its step is not one of our rules")
    if not all(group.get("capturable") and not group["differentiable"] for group in optimizer.param_groups):
        raise ValueError("capture needs capturable=True, and differentiable=False, in every group")
    return Replay(optimizer, entry.require_scaler(scaler))


class _Captured(NamedTuple):
    param: Tensor
    # Aliases, which keep the recorded memory alive whatever the user replaces.
    weight: Tensor
    grad: Tensor | None
    state: dict[str, Tensor]


class Replay:
    def __init__(self, optimizer: torch.optim.Optimizer, scaler: Any) -> None:
        self._optimizer, self._scaler = optimizer, scaler
        self._stepper = entry.stepper_of(optimizer)
        groups = optimizer.param_groups
        self._rules = [self._stepper.rule_type.for_group(group) for group in groups]
        self._groups = [
            [self._admit(r, g, p) for p in g["params"]] for r, g in zip(self._rules, groups, strict=True)
        ]
        devices = {held.param.device for group in self._groups for held in group if held.grad is not None}
        if len(devices) != 1:
            raise ValueError(f"capture needs gradients on exactly one device, but they are on {len(devices)}")
        (device,) = devices

        self._names = [
            [name for name in rule.scalars(g, 0) if name != "steps_taken"]
            for rule, g in zip(self._rules, groups, strict=True)
        ]
        self._hyperparameters = torch.zeros(sum(map(len, self._names)), dtype=torch.float64, device=device)
        self._inverse_scale = torch.ones((), dtype=torch.float32, device=device)
        # Set during warm-up and recording, which therefore change nothing.
        self._skip = torch.ones((), dtype=torch.float32, device=device)
        self._overflow = torch.zeros((), dtype=torch.float32, device=device)
        self._load_hyperparameters()
        self._launch: Callable[[], None] | None = self._record(device)

    def __call__(self) -> None:
        if self._launch is None:
            raise RuntimeError("This captured step has been released")
        self._optimizer._opt_called = True  # type: ignore[attr-defined]
        torch.optim.Optimizer.profile_hook_step(self._replay)(self._optimizer)

    def release(self) -> None:
        """Free the graph and the buffers that it holds. The optimizer can still step as usual."""
        self._launch, self._groups = None, []

    def _admit(self, rule: Rule, group: dict[str, Any], param: Tensor) -> _Captured:
        where = describe(self._optimizer.param_groups, group, param)
        if param.grad is None:
            if param.requires_grad:
                raise RuntimeError(
                    f"{where} has no gradient, so no replay would update it; run backward first"
                )
            return _Captured(param, param.detach(), None, {})
        state = self._optimizer.state.get(param, {})
        state = (
            new_state(rule, group, param)
            if is_new(rule, state)
            else {k: state.get(k) for k in all_keys(rule)}
        )
        problem = why_invalid(rule, group, param, state)
        if problem := problem or layout.why_unreachable((param, param.grad, *state.values())):
            raise RuntimeError(f"{where}: {problem}")
        state = {key: value.to(param.device) for key, value in state.items()}
        return _Captured(param, param.detach(), param.grad.detach(), state)

    def _record(self, device: torch.device) -> Callable[[], None]:
        """The step sees only the captured tensors, through a stand-in for the optimizer."""
        view: Any = types.SimpleNamespace(param_groups=[], state={}, defaults=self._optimizer.defaults)
        buffers, captured = iter(self._hyperparameters.unbind()), {}
        for group, held, names in zip(self._optimizer.param_groups, self._groups, self._names, strict=True):
            view.param_groups.append({**group, "params": []})
            captured[id(view.param_groups[-1])] = {name: next(buffers) for name in names}
            for item in (item for item in held if item.grad is not None):
                item.weight.grad_dtype, item.weight.grad = None, item.grad
                view.param_groups[-1]["params"].append(item.weight)
                view.state[item.weight] = item.state
        if self._stepper.max_grad_norm is not None:
            view.grad_norm = norm_buffer(self._optimizer)
        stepper = self._stepper.for_capture(device)
        inverse_scale, skip, overflow = self._scaler and self._inverse_scale, self._skip, self._overflow

        @torch.no_grad()
        def step() -> None:
            gate = stepper.gate(view, inverse_scale, skip)
            stepper.update(view, Gate(gate.grad_factor, gate.skip, captured))
            overflow.copy_(gate.skip)  # type: ignore[arg-type]

        launch = record(step, device)
        self._adopt_state()
        return launch

    @torch.no_grad()
    def _replay(self, optimizer: torch.optim.Optimizer) -> None:
        assert self._launch is not None
        self._check()
        inverse_scale, overflowed = self._scaler._begin_step(optimizer) if self._scaler else (None, None)
        self._load_hyperparameters()
        for buffer, value, default in (
            (self._inverse_scale, inverse_scale, 1.0),
            (self._skip, overflowed, 0.0),
        ):
            buffer.fill_(default) if value is None else buffer.copy_(value)
        self._adopt_state()
        for held in (held for group in self._groups for held in group if held.grad is not None):
            if not _same_memory(held.param.grad, held.grad):
                held.grad.copy_(held.param.grad)  # type: ignore[union-attr, arg-type]
            torch.autograd.graph.increment_version(held.param)
        self._launch()
        if self._scaler:
            self._scaler._end_step(optimizer, self._overflow.clone())

    def _check(self) -> None:
        """Refuse whatever the recorded graph would ignore."""
        groups = self._optimizer.param_groups
        if len(groups) != len(self._groups):
            raise _changed(f"there are now {len(groups)} groups, not {len(self._groups)}")
        for index, (group, rule, captured) in enumerate(zip(groups, self._rules, self._groups, strict=True)):
            if len(group["params"]) != len(captured):
                raise _changed(
                    f"group {index} now has {len(group['params'])} parameters, not {len(captured)}"
                )
            if (now := rule.for_group(group)) != rule:
                raise _changed(f"the options of group {index} now give {now}, not {rule}")
            for param, held in zip(group["params"], captured, strict=True):
                if problem := self._why_changed(rule, group, param, held):
                    raise _changed(f"{describe(groups, group, param)}: {problem}")

    def _why_changed(self, rule: Rule, group: dict[str, Any], param: Tensor, held: _Captured) -> str | None:
        if (param.grad is None) != (held.grad is None):
            return "its gradient has vanished" if param.grad is None else "a gradient has appeared"
        if held.grad is None:
            return None
        if param is not held.param or not _same_memory(param, held.weight):
            return "it has been replaced or has moved"
        state = self._optimizer.state.get(param, {})
        if param.grad.layout == torch.strided and all(state.get(k) is v for k, v in held.state.items()):  # type: ignore[union-attr]
            return None
        return why_invalid(rule, group, param, held.state if is_new(rule, state) else state)

    def _adopt_state(self) -> None:
        """`state` stays the truth: tensors that were replaced are copied into the captured ones."""
        for held in (held for group in self._groups for held in group if held.state):
            state = self._optimizer.state[held.param]
            for key, tensor in held.state.items():
                if state.get(key) is not tensor:
                    tensor.zero_() if state.get(key) is None else tensor.copy_(
                        state[key].reshape(tensor.shape)
                    )
                    state[key] = tensor

    def _load_hyperparameters(self) -> None:
        groups = zip(self._rules, self._optimizer.param_groups, self._names, strict=True)
        values = [
            value
            for rule, g, names in groups
            for name, value in Gate().scalars(rule, g, 0).items()
            if name in names
        ]
        on_host = torch.tensor(
            [0.0 if isinstance(v, Tensor) else v for v in values], dtype=torch.float64, device="cpu"
        )
        self._hyperparameters.copy_(upload(on_host, self._hyperparameters.device))
        for index, value in enumerate(values):
            if isinstance(value, Tensor):
                self._hyperparameters[index].copy_(value)


def _same_memory(tensor: Any, other: Any) -> bool:
    layouts = [(t.data_ptr(), t.shape, t.stride(), t.dtype, t.device) for t in (tensor, other)]
    return layouts[0] == layouts[1]


def _changed(what: str) -> RuntimeError:
    return RuntimeError(f"The captured step no longer fits: {what}. Release it and capture again.")
