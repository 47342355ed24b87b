"""Forward, backward, scaling, clipping and update as one traced function, and the host's part around it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from compiled_optim.frontends.dynamo.backend import RecordingBackend
from compiled_optim.ir import layout
from compiled_optim.rules.rule import Group
from compiled_optim.state.init import State, adopt, init_or_convert_state
from compiled_optim.state.scalars import as_scalar, cell_type, count_group_steps, host_value
from compiled_optim.state.scheme import StateSpec
from compiled_optim.state.spec import is_capturable, spec_of
from compiled_optim.state.validate import describe, is_new, why_no_step
from compiled_optim.step.caller_compile import private_copy
from compiled_optim.step.emit import as_tensor, update_parameter
from compiled_optim.step.execute import Executor
from compiled_optim.step.norm import norm_buffer, traceable_norm
from compiled_optim.step.report import GraphReport
from compiled_optim.step.scaling import GradScaling, gate_for
from compiled_optim.step.stepper import Stepper
from compiled_optim.targets.ascend.graph_passes import torchair_backend


class _Entry(NamedTuple):
    scheme: StateSpec
    param: Tensor
    accumulated: Tensor | None
    state: list[Tensor]
    scalars: dict[str, Tensor]
    # Only those that the graph itself writes. A count on the host is a scalar instead.
    numbers: dict[str, Tensor]


def _train(
    loss_fn: Callable[..., Tensor],
    batch: tuple[tuple[Any, ...], dict[str, Any]],
    entries: list[_Entry],
    accumulate: int,
    updates: bool,
    scaler: Any,
    clipping: tuple[float, Tensor] | None,
) -> tuple[Tensor, list[Any], Tensor | None]:
    """Return the loss, each parameter's gradient (after an update, just whether it had one), and the skip."""
    loss = loss_fn(*batch[0], **batch[1])
    objective = loss if scaler is None else loss * scaler._scale
    objective = objective if accumulate == 1 else objective / accumulate
    new = torch.autograd.grad(objective, [entry.param for entry in entries], allow_unused=True)
    with torch.no_grad():
        grads = [_total(entry.accumulated, grad, updates) for entry, grad in zip(entries, new, strict=True)]
        if not updates:
            return loss.detach(), grads, None
        gate = GradScaling()
        if scaler is not None or clipping is not None:
            inverse_scale = None if scaler is None else scaler._scale.reciprocal()
            norm = traceable_norm([grad for grad in grads if grad is not None], inverse_scale)
            gate = gate_for(norm, None if clipping is None else clipping[0], inverse_scale, None)
            if clipping is not None:
                clipping[1].copy_(norm)
        for entry, grad in zip(entries, grads, strict=True):
            if grad is not None:
                update_parameter(
                    entry.scheme, entry.scalars, (entry.param, grad, *entry.state), entry.numbers, gate
                )
        if scaler is not None:
            scaler._adjust(gate.skip)
    return loss.detach(), [grad is not None for grad in grads], gate.skip


def _total(accumulated: Tensor | None, grad: Tensor | None, is_last: bool) -> Tensor | None:
    if accumulated is None:
        # Autograd may hand two parameters the same tensor, or an expanded one.
        return grad if is_last or grad is None else grad.clone(memory_format=torch.contiguous_format)
    if grad is None:
        return accumulated
    return accumulated + grad if is_last else accumulated.add_(grad)


class WholeGraph:
    def __init__(self, stepper: Stepper, executor: Executor) -> None:
        self._stepper, self._executor = stepper, executor
        self._recorder = RecordingBackend(executor)
        self._compiled = torch.compile(private_copy(_train), backend=self._backend, fullgraph=True)
        self._params: list[Tensor] = []
        # State for parameters that have not been updated yet. It keeps its first values until they are.
        self._unborn: dict[Tensor, tuple[Any, State]] = {}
        self._checked: dict[int, Callable[..., bool]] = {}

    def run(
        self, optimizer: Any, loss_fn: Any, batch: Any, accumulate: int, updates: bool, scaler: Any
    ) -> Tensor:
        entries, states = self._entries(optimizer)
        self._params = [entry.param for entry in entries]
        if scaler is not None and scaler._scale is None:
            scaler._lazy_init_scale_growth_tracker(self._params[0].device)
        max_norm = self._stepper.max_grad_norm
        clipping = None if max_norm is None else (max_norm, norm_buffer(optimizer))
        with torch._dynamo.config.patch(trace_autograd_ops=True), torch.enable_grad():
            loss, grads, skip = self._compiled(loss_fn, batch, entries, accumulate, updates, scaler, clipping)
        if not self._on_ascend():
            self._recorder.publish()

        for entry, grad in zip(entries, grads, strict=True):
            entry.param.grad = None if updates else grad
        if updates and (skip is None or is_capturable(optimizer) or not skip.item()):
            counts = []
            for entry, state, was_updated in zip(entries, states, grads, strict=True):
                if was_updated and self._unborn.pop(entry.param, None):
                    adopt(optimizer, entry.param, state)
                if was_updated and entry.scheme.counted and "step" not in entry.numbers:
                    counts.append(state["step"])
            if counts:
                torch._foreach_add_(counts, 1)
            if spec_of(optimizer).counts_by_group:
                count_group_steps(optimizer.param_groups, skip)
        return loss

    @torch.no_grad()
    def _entries(self, optimizer: Any) -> tuple[list[_Entry], list[State]]:
        spec, entries, states, first = spec_of(optimizer), [], [], 0
        for group in optimizer.param_groups:
            options = spec.options(group)
            by_count: dict[Any, dict[str, Tensor]] = {}
            schemes = {dtype: spec.scheme(group, dtype) for dtype in {p.dtype for p in group["params"]}}
            for place, param in enumerate(group["params"], first):
                if not param.requires_grad:
                    continue
                scheme = schemes[param.dtype]
                state = self._state(optimizer, scheme, options, group, param)
                numbers = {key: state[key] for key in scheme.number_keys}
                taken = as_scalar(
                    "step", group.get("step", 0) if spec.counts_by_group else param not in self._unborn
                )
                if scheme.counted and not options.get("capturable") and cell_type(state["step"]):
                    taken = host_value(numbers.pop("step"))
                if taken not in by_count:
                    values = {**GradScaling().scalars(scheme.rule, group), "steps_taken": taken}
                    by_count[taken] = {name: as_tensor(value) for name, value in values.items()}
                scalars = (
                    {**by_count[taken], "seed": as_tensor(place)}
                    if scheme.storage.stochastic
                    else by_count[taken]
                )
                tensors = [state[key] for key in scheme.storage.keys]
                entries.append(_Entry(scheme, param, param.grad, tensors, scalars, numbers))
                states.append(state)
            first += len(group["params"])
        if not entries:
            raise RuntimeError("None of the optimizer's parameters requires a gradient")
        return entries, states

    def _state(self, optimizer: Any, scheme: StateSpec, options: Group, group: Group, param: Tensor) -> State:
        state, keys = optimizer.state.get(param, {}), scheme.keys
        if is_new(scheme, state) and any(state.get(key) is None for key in keys):
            # Some first values depend on the lr, which may move on while steps overflow.
            origin = (
                scheme,
                param.dtype,
                [v for v in scheme.rule.initial(options).values() if not torch.is_tensor(v)],
            )
            if param not in self._unborn or self._unborn[param][0] != origin:
                self._unborn[param] = origin, init_or_convert_state(scheme, options, param, state)
            state = self._unborn[param][1]
        else:
            self._unborn.pop(param, None)
        key = hash((id(param), scheme))
        if key not in self._checked or not self._checked[key](param, *map(state.get, keys)):
            if problem := why_no_step(scheme, options, param, param.grad, state):
                raise RuntimeError(f"{describe(optimizer.param_groups, group, param)}: {problem}")
            if keys and param not in self._unborn:
                adopt(optimizer, param, init_or_convert_state(scheme, options, param, state))
            # A device's graph that writes to the host must wait for the device on every call.
            state.update(
                {name: state[name].to(param.device) for name in scheme.number_keys if name != "step"}
            )
            self._checked[key] = layout.guard((param, *map(state.get, keys)))
        return state

    def _on_ascend(self) -> bool:
        return self._executor.target_for(self._params[0].device) == "ascend"

    def _backend(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        ours = set(map(id, self._params))
        for tensor in (*example_inputs, *gm.parameters()):
            if isinstance(tensor, Tensor) and tensor.requires_grad and id(tensor) not in ours:
                raise RuntimeError(
                    f"a tensor of shape {tuple(tensor.shape)} needs a gradient but is not optimized"
                )
        if not self._on_ascend():
            return self._recorder(gm, example_inputs)
        # One GE graph holds the model and the fused update.
        compiled = torchair_backend(self._executor.compiler_config)(gm, example_inputs)
        self._executor.compilations += 1
        self._executor.graphs = [GraphReport((), len(gm.graph.nodes), "torchair")]
        return compiled
