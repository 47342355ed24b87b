"""`step` inside a graph that Dynamo traces: one op over all tensors, or torch ops for another backend.

Dynamo traces the reading of the groups and the making of state, and so guards on both. The op takes the
tensors and hyperparameters as inputs, and runs the ordinary step on them. A number identifies the trace.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.custom_ops import define_host_op
from compiled_optim._torch.dynamo import run_while_tracing, specialised, tracing_backend
from compiled_optim._torch.optimizer import mark_stepped
from compiled_optim.frontends import peers
from compiled_optim.frontends.dynamo.caller import Backend, executor_for
from compiled_optim.ir import layout
from compiled_optim.ir.cann_ops import COPY_AFTER
from compiled_optim.rules.rule import RULE_TYPES
from compiled_optim.state import shards
from compiled_optim.state.groups import params_of
from compiled_optim.state.init import adopt, same_entries
from compiled_optim.state.spec import StateSpec, is_capturable, spec_of
from compiled_optim.state.spread import norm_over, spread_over_meshes
from compiled_optim.state.validate import is_new
from compiled_optim.step.begin import begin
from compiled_optim.step.emit import as_tensor, check_all, emit
from compiled_optim.step.execute import Executor
from compiled_optim.step.formula import kernel_key, needs_whole_tensors
from compiled_optim.step.report import BucketReport, Report, merged
from compiled_optim.step.scaling import GradScaling, emit_norm, unscaled
from compiled_optim.step.selection import GroupSlice
from compiled_optim.step.stepper import STEPPER, Stepper, stepper_of
from compiled_optim.storage.storage import scale_key
from compiled_optim.targets.caller import CallerTarget


@dataclass
class _Trace:
    stepper: Stepper
    backend: Backend
    # For each slice that the op takes: its spec, the names of its hyperparameters, and its indices.
    slices: list[tuple[StateSpec, tuple[str, ...], tuple[int, ...]]] = field(default_factory=list)
    # What was left to the caller's backend instead.
    emitted: list[BucketReport] = field(default_factory=list)

    @property
    def executor(self) -> Executor:
        return executor_for(self.stepper, self.backend, can_resume=False)


_traces: weakref.WeakValueDictionary[int, _Trace] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@run_while_tracing
def calls_our_kernels(optimizer: Any) -> bool:
    """Whether the step can be our op. Not if the backend, a target or a tensor subclass needs torch's ops."""
    target_for = executor_for(stepper_of(optimizer), tracing_backend()).target_for

    def fits(param: Tensor) -> bool:
        state = [v for v in optimizer.state.get(param, {}).values() if shards.is_sharded(v)]
        return (
            type(shards.local(param)) in layout.PLAIN
            and all(shards.placed_like(param, tensor) for tensor in state)
            and not target_for(param.device).joins_graphs
        )

    return all(map(fits, params_of(optimizer)))


def can_trace(optimizer: Any, scaled: bool) -> bool:
    """Whether Dynamo can trace the step. Not if it needs torch's step, a read back or a count in Python."""
    spec, groups = spec_of(optimizer), optimizer.param_groups
    return not (
        any(group.get("differentiable") for group in groups)
        or getattr(optimizer, "found_inf", None) is not None
        or ((scaled or spec.counts_in_groups or _skips_nonfinite(optimizer)) and not is_capturable(optimizer))
        or any(grad.is_sparse for grad in spec.grads(groups))
        or _has_collectives(optimizer)
        or peers.needs_python(optimizer, scaled)
    )


def _skips_nonfinite(optimizer: Any) -> bool:
    _make_buffers(optimizer)
    return getattr(optimizer, STEPPER).skip_nonfinite


@run_while_tracing
def _make_buffers(optimizer: Any) -> None:
    """Make `grad_norm` and `skipped_steps` at trace time, before the trace reads them."""
    stepper_of(optimizer).make_buffers(optimizer)


@run_while_tracing
def _has_collectives(optimizer: Any) -> bool:
    """Whether stages exchange values between ranks. The op sees only this rank's tensors."""
    spec = spec_of(optimizer)
    return any(
        (shards.is_sharded(param) or spec.fixed.get("process_group"))
        and needs_whole_tensors(spec.state_spec(group, param))
        for group in optimizer.param_groups
        for param in group["params"]
    )


def step(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
    with torch.enable_grad():
        loss = None if closure is None else closure()
    update(optimizer, None, None)
    return loss


@torch.no_grad()
def update(optimizer: Any, inverse_scale: Tensor | None, overflowed: Tensor | None) -> Tensor | None:
    """Trace one step, and return the skip flag."""
    number, as_op = new_trace(optimizer), calls_our_kernels(optimizer)
    begun = begin(optimizer)
    slices = begun.select()
    params = params_of(optimizer)
    begun.spread = spread_over_meshes(params, begun.spec.grad)

    def norm(grads: list[Tensor], order: float, inverse_scale: Any) -> Tensor:
        if as_op:
            return unscaled(_NORM(number, grads, order), inverse_scale)
        return emit_norm(grads, order, inverse_scale)

    scaling = begun.request(inverse_scale, overflowed).resolve(begun.spec.grads(optimizer.param_groups), norm)
    overflow = scaling.skip
    only_makes_state = begun.bookkeeping.only_makes_state_flag(
        lambda grads: norm_over(begun.spread, grads, lambda parts: norm(parts, 2, None), 2)
    )
    # A skipped step makes state and nothing else. The scaler still gets only the real overflow.
    if only_makes_state is not None:
        skip = only_makes_state if overflow is None else only_makes_state | (overflow != 0)
        scaling = GradScaling(scaling.grad_factor, skip.float())
    closing = begun.closing(scaling)
    if as_op and slices:
        _emit_op(optimizer, number, slices, scaling)
    else:
        check_all(slices)
        for part in slices:
            _describe(optimizer, number, False, *_constants(part), tuple(part.indices))
            emit(part, scaling)
        begun.stepper.last = number  # Dynamo repeats this write on every call.
    closing.commit()
    return overflow


def executor_of(number: int) -> Executor:
    return _traces[number].executor


def report(number: int) -> Report:
    return Report(CallerTarget.name, merged(_traces[number].emitted))


def _emit_op(optimizer: Any, number: int, slices: list[GroupSlice], scaling: GradScaling) -> None:
    scalars, grads, written = [], [], []
    # The groups that receive `group_keys`, with the tensors in which the op leaves their next values.
    results: list[tuple[Any, dict[str, Tensor]]] = []
    for part in slices:
        by_age: dict[bool, list[int]] = {}
        rows, usable = [], []
        for place, (param, grad) in enumerate(zip(part.params, part.grads, strict=True)):
            # Tracing is slow, so only the first state of each form is checked here. The op checks them all.
            state = part.state.get(param, {})
            form = [(key, value.dtype if isinstance(value, Tensor) else None) for key, value in state.items()]
            is_first = form not in usable and is_new(part.spec, state)
            if form not in usable:
                part.check(param, grad)
                if same_entries(new := part.usable_state(param, part.indices[place]), state):
                    usable.append(form)
                for key in map(scale_key, part.spec.storage.scaled):
                    # Inductor works out a bit cast twice, and lets the op write to the copy that it drops.
                    new[key] = new[key] if new[key] is state.get(key) else COPY_AFTER(new[key], [])
                state = adopt(part.state, param, new)
            by_age.setdefault(is_first and bool(part.spec.keys), []).append(place)
            row = shards.local_row((param, grad, *[state[key] for key in part.spec.storage.tensor_keys]))
            rows.append((*row, *[state[key] for key in part.spec.number_keys]))
        for is_first, places in by_age.items():
            _describe(optimizer, number, True, *_constants(part), tuple([part.indices[i] for i in places]))
            scalars += [as_tensor(value) for value in (part.count_for(is_first), *part.scalars.values())]
            grads += [rows[i][1] for i in places]
            written += [tensor for i in places for tensor in (rows[i][0], *rows[i][2:])]
            shared = {
                key: as_tensor(part.scalars[key]).to(rows[0][0].device, copy=True)
                for key in part.spec.rule.group_keys
            }
            written += list(shared.values())
            if any([part.params[i].numel() for i in places]):  # noqa: C419
                results.append((part.holders, shared))
    _UPDATE(number, scalars, scaling.grad_factor, scaling.skip, grads, written)
    for groups, shared in results:
        for group in groups if shared else ():
            group.update(shared)


def _constants(part: GroupSlice) -> tuple[Any, ...]:
    """A slice's spec and scalar names, as constants that Dynamo can pass to `_describe`."""
    rule = part.spec.rule
    values = [getattr(rule, name) for name in rule._choices]
    choices = tuple([specialised(v) if isinstance(v, (bool, int, float)) else v for v in values])
    return (
        (rule._number, *choices),
        part.params[0].dtype,
        spec_of(part.optimizer).storage_options(part.options),
        tuple(part.scalars),
    )


@run_while_tracing
def new_trace(optimizer: Any) -> int:
    """Register a trace at trace time, and return its number."""
    mark_stepped(optimizer)
    _make_buffers(optimizer)
    number, trace = next(_numbers), _Trace(stepper_of(optimizer), tracing_backend())
    _traces[number] = trace
    trace.stepper.traces.append(trace)
    return number


@run_while_tracing
def _describe(
    optimizer: Any, number: int, as_op: bool,
    choices: tuple[Any, ...], dtype: torch.dtype, storage_options: tuple[Any, ...], names: tuple[str, ...],
    indices: tuple[int, ...],
) -> None:  # fmt: skip
    """Record one slice of a trace, at trace time."""
    spec, trace = spec_of(optimizer), _traces[number]
    rule_type = RULE_TYPES[choices[0]]
    rule = rule_type(**dict(zip(rule_type._choices, choices[1:], strict=True)))
    state_spec = spec.build_state_spec(rule, dtype, storage_options)
    if as_op:
        trace.slices.append((state_spec, names, indices))
        return
    params = params_of(optimizer)
    key = kernel_key(
        state_spec, names, (dtype, dtype, *[fmt.dtype_for(dtype) for fmt in state_spec.storage.formats])
    )
    trace.emitted += [
        BucketReport(key, tensor.device, CallerTarget.name, 1, tensor.numel(), False, None)
        for tensor in (shards.local(params[index]) for index in indices)
    ]


@torch.no_grad()
def _update(
    number: int, scalars: Any, factor: Tensor | None, skip: Tensor | None, grads: Any, written: Any
) -> None:
    trace, slices, outputs = _traces[number], [], []
    scalars, grads, written = iter(scalars), iter(grads), iter(written)
    for spec, names, indices in trace.slices:
        taken, *values = _take(scalars, 1 + len(names))
        rows = [_take(written, 1 + len(spec.keys)) for _ in indices]
        state = {row[0]: dict(zip(spec.keys, row[1:], strict=True)) for row in rows}
        tensors = [row[0] for row in rows], _take(grads, len(rows))
        options = dict(zip(names, values, strict=True))
        slices.append(GroupSlice(spec, options, taken, *tensors, indices, state, {}, {}, holders=[{}]))
        outputs.append(_take(written, len(spec.rule.group_keys)))
    trace.stepper.update(slices, GradScaling(factor, skip), trace.executor)
    for part, targets in zip(slices, outputs, strict=True):
        for target, value in zip(targets, part.holders[0].values(), strict=False):
            target.fill_(value)


def _take(values: Iterator[Tensor], count: int) -> list[Tensor]:
    return list(itertools.islice(values, count))


def _norm(number: int, grads: list[Tensor], order: float) -> Tensor:
    return _traces[number].executor.norm(grads, order).to(_empty_norm(number, grads, order))


def _empty_norm(number: int, grads: list[Tensor], order: float) -> Tensor:
    is_exact = grads[0].is_cpu or layout.real_dtype(grads[0]) == torch.float64
    return grads[0].new_empty((), dtype=torch.float64 if is_exact else torch.float32)


_UPDATE = define_host_op(
    "update(int trace, Tensor[] scalars, Tensor? factor, Tensor? skip, "
    "Tensor[] grads, Tensor(a!)[] written) -> ()",
    _update,
    lambda *_: None,
)
_NORM = define_host_op("norm(int trace, Tensor[] grads, float order) -> Tensor", _norm, _empty_norm)
