"""Forward, backward and the update as one static GE graph."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from compiled_optim._torch.tensors import guard
from compiled_optim._torch.tracing import fakes_of, isolated, no_autocast, trace_with_autograd
from compiled_optim.frontends.training.buckets import Exchange, emit_averages
from compiled_optim.frontends.training.call import Call, NotOneGraph, store_gradients
from compiled_optim.frontends.training.joint import Joint, trace_joint
from compiled_optim.frontends.training.rehearsal import can_rehearse, rehearsal
from compiled_optim.ir.kernel import Kernel
from compiled_optim.ir.spans import Span, byte_span, overlapping
from compiled_optim.state.groups import params_of
from compiled_optim.state.signals import uninterrupted
from compiled_optim.step.execute import Executor
from compiled_optim.step.in_graph import Inputs, PlacedBucket, describe, emit_update
from compiled_optim.step.plan import Plan
from compiled_optim.step.report import BucketReport, GraphReport
from compiled_optim.step.scaling import GradScaling, ScalingRequest, emit_norm
from compiled_optim.targets.ascend import bridge
from compiled_optim.targets.ascend.graph_passes import torchair_backend
from compiled_optim.targets.ascend.kernel import ascend_kernel
from compiled_optim.targets.ascend.traced_ops import convertible_ops
from compiled_optim.targets.base import Bucket, summary

# The limit for one forward graph. Accumulation takes three, and each change of the optimizer's formula one
# more.
_MOST_GRAPHS = 16


class _Update(NamedTuple):
    buckets: tuple[PlacedBucket, ...]
    max_norm: float | None
    # Places among the inputs.
    norm_buffer: int | None
    skipped_steps: int | None
    # The scaler's rule, and the places of its tensors, the scale first.
    adjustment: Any
    scaler_state: tuple[int, ...]
    # Before the update: the mean over ranks, and the place of a factor for the gradients.
    exchange: Exchange | None
    factor: int | None


class _Variant(NamedTuple):
    """All that decides the graph, beside the layouts of its inputs."""

    # For each weight that already has a gradient: the places of both among the inputs.
    sums: tuple[tuple[int, int], ...]
    update: _Update | None
    stream: Any


class _Graph(NamedTuple):
    variant: _Variant
    fits: Callable[..., bool]
    run: Callable[..., Any]
    report: GraphReport


class JoinedStep:
    """Stands in for one forward graph from Dynamo. It traces and compiles when it is first run."""

    def __init__(self, forward: GraphModule, executor: Executor) -> None:
        self._forward, self._executor = forward, executor
        # By the sizes that Dynamo left open, which it does only where the user has marked them.
        self._joints: dict[tuple[Any, ...], tuple[Joint, list[_Graph]]] = {}

    def run(self, arguments: list[Any], call: Call) -> Any:
        joint, graphs = self._joint_for(arguments)
        call.require_optimized(arguments, joint.trained, joint.written)
        outputs: list[Any] = []
        with torch.no_grad(), no_autocast():
            graph, inputs, plan, mark = self._graph_for(arguments, call, joint, graphs)
            if plan is not None and not call.agree(mark):
                self._report_differing_ranks()
                graph, inputs, plan, _ = self._graph_for(arguments, call, joint, graphs)

            def write() -> None:
                results = graph.run(*inputs)
                outputs.extend(results[: joint.outputs])
                if plan is None:
                    fresh = [arguments[place] for place in joint.trained if arguments[place].grad is None]
                    store_gradients(fresh, results[joint.outputs :], [*inputs, *outputs])
                else:
                    self._commit(call, plan, *results[joint.outputs :])

            uninterrupted(write)
        self._executor.graphs = [graph.report]
        return outputs

    def _report_differing_ranks(self) -> None:
        reason = "another rank has no such graph for its batch, or has gradients for other parameters"
        if self._executor.strict:
            raise NotOneGraph(reason)
        self._executor.note(f"running the all-reduce and the update after the model's graph: {reason}")

    def _graph_for(
        self, arguments: list[Any], call: Call, joint: Joint, graphs: list[_Graph]
    ) -> tuple[_Graph, list[Any], Plan | None, int]:
        """The graph, its inputs, the plan that it carries out, and the mark of its all-reduces."""
        trained, inputs = [arguments[place] for place in joint.trained], Inputs(arguments)
        # A weight that has been frozen since its last gradient is still stepped, as in eager mode.
        summed = [param for param in (_listed(call) if call.step else trained) if param.grad is not None]
        sums = tuple((inputs.place(param), inputs.place(param.grad)) for param in summed)  # type: ignore[arg-type]
        plan, update, mark = None, None, 0
        if call.step:
            _require_no_aliasing(call, arguments, joint.written)
            exchange, mark = call.parallel.exchange({p: inputs.place(p) for p in (*trained, *summed)}.get)
            plan, update = self._plan(
                call, dict(zip(trained, joint.grad_dtypes, strict=True)), inputs, exchange
            )
        variant = _Variant(sums, update, bridge.current_stream(call.params[0].device))
        tensors = [value for value in inputs.values if isinstance(value, Tensor)]
        graph = next((old for old in graphs if old.variant == variant and old.fits(*tensors)), None)
        if graph is None:
            if len(graphs) == _MOST_GRAPHS:
                raise NotOneGraph(f"the optimizer has changed so often that it took {_MOST_GRAPHS} graphs")
            with _as_not_one_graph():
                compiled = self._compile(joint, len(arguments), variant, inputs.values)
            graphs.append(graph := _Graph(variant, guard(tensors), *compiled))
        return graph, inputs.values, plan, mark

    def _joint_for(self, arguments: list[Any]) -> tuple[Joint, list[_Graph]]:
        sizes = tuple(value for value in arguments if not isinstance(value, Tensor))
        if sizes not in self._joints:
            with _as_not_one_graph(), convertible_ops(arguments):
                self._joints[sizes] = trace_joint(self._forward, fakes_of(arguments, is_static=True)), []
        return self._joints[sizes]

    def _plan(
        self, call: Call, grad_dtypes: dict[Tensor, torch.dtype], inputs: Inputs, exchange: Exchange | None
    ) -> tuple[Plan, _Update]:
        """The step's plan, with stand-ins for the gradients and for what the graph finds from them."""

        def grad_of(param: Tensor) -> Tensor | None:
            if param.grad is not None or param not in grad_dtypes:
                return param.grad
            dtype = grad_dtypes[param]
            return param if dtype == param.dtype else param.new_zeros((), dtype=dtype).expand(param.shape)

        assert call.step is not None
        asked, scaler = call.step.request(), call.scaler
        scaling = GradScaling(
            torch.ones((), device="cpu") if scaler or asked.clip_at is not None else None,
            torch.zeros((), device="cpu") if scaler or asked.checks else None,
        )
        plan = call.step.plan(scaling, self._executor, grad_of)
        for part, reason in plan.leftovers:
            raise NotOneGraph(f"{part.describe(part.params[0])}: {reason}")
        with _as_not_one_graph():
            buckets = describe(plan, inputs, self._kernel_for)
        norm, counter, factor = (
            None if tensor is None else inputs.place(tensor)
            for tensor in (asked.norm_buffer, asked.skipped_steps, call.factor)
        )
        adjust, state = scaler._adjustment() if scaler else (None, ())
        places = tuple(map(inputs.place, state))
        return plan, _Update(buckets, asked.max_norm, norm, counter, adjust, places, exchange, factor)

    def _compile(
        self, joint: Joint, arguments: int, variant: _Variant, inputs: list[Any]
    ) -> tuple[Callable[..., Any], GraphReport]:
        def lowered(update: _Update | None) -> tuple[GraphModule, Callable[..., Any]]:
            fakes = fakes_of(inputs, is_static=True)
            graph = trace_with_autograd(
                lambda *values: _step(joint, arguments, variant.sums, update, values), fakes
            )
            return graph, torchair_backend(self._executor.compiler_config, finds_updates=False)(graph, fakes)

        update = variant.update
        with isolated():
            _, compiled = graph, trial = lowered(update)
            if update and update.exchange and can_rehearse(joint.graph, inputs):
                # No other rank would join in, so the rehearsal gets a twin that sends nothing.
                graph, trial = lowered(update._replace(exchange=update.exchange._replace(group_name="")))
            if can_rehearse(graph, inputs):
                columns = [
                    column for bucket in (update.buckets if update else ()) for column in bucket.columns
                ]
                with rehearsal(inputs, {*chain(*columns, *variant.sums)}) as stand_ins:
                    trial(*stand_ins)
        self._executor.compilations += 1
        return compiled, GraphReport((), len(joint.graph.graph.nodes), "torchair")

    def _kernel_for(self, bucket: Bucket) -> Kernel:
        is_plain = not bridge.allows_private_formats(bucket.device)
        return ascend_kernel(bucket.key, bucket.device, self._executor.compiler_config, is_plain)

    def _commit(self, call: Call, plan: Plan, skip: Tensor | None = None) -> None:
        plan.scaling = GradScaling(skip=skip)
        plan.commit()
        for param in _listed(call):
            param.grad = None
        call.has_stepped = True
        call.skips[call.optimizers[0]] = [] if skip is None else [skip]
        self._executor.last = [BucketReport.of(bucket, "ascend") for bucket in plan.buckets]


def _listed(call: Call) -> list[Tensor]:
    return params_of(call.optimizers[0])


def _require_no_aliasing(call: Call, arguments: list[Any], written: Sequence[int]) -> None:
    """Raise if the function writes a hyperparameter, or a weight shares memory with another input.

    The plan reads hyperparameters before the graph runs, and a graph cannot order views of one memory.
    """
    options = {id(value) for group in call.optimizers[0].param_groups for value in group.values()}
    if any(id(arguments[place]) in options for place in written):
        raise NotOneGraph("the function changes the optimizer")
    weights = set(map(id, call.params))
    tensors = {id(value): value for value in (*arguments, *call.params) if isinstance(value, Tensor)}
    # Most inputs share no storage, which is quicker to check than byte ranges.
    storages = Counter(addresses := [t.untyped_storage().data_ptr() for t in tensors.values()])
    sharing = [
        t for t, address in zip(tensors.values(), addresses, strict=True) if address and storages[address] > 1
    ]
    spans = (Span(t.data_ptr(), t.data_ptr() + byte_span(t), id(t) in weights, t) for t in sharing)
    for tensor in overlapping(spans):
        raise NotOneGraph(f"a weight shares its memory with another input, of shape {tuple(tensor.shape)}")


def _step(
    joint: Joint,
    arguments: int,
    sums: Sequence[tuple[int, int]],
    update: _Update | None,
    inputs: Sequence[Any],
) -> list[Any]:
    """The function that is traced.

    Returns the outputs, then new gradients or, with an update, any skip flag.
    """
    outputs, new = joint.split(joint.graph(*inputs[:arguments]))
    grads = dict(zip(joint.trained, new, strict=True))
    if update is None:
        for weight, total in sums:
            inputs[total].add_(grads.pop(weight))
        return [*outputs, *grads.values()]
    for weight, total in sums:
        grads[weight] = inputs[total] + grads[weight] if weight in grads else inputs[total]
    skip = _emit(update, inputs, grads)
    return outputs if skip is None else [*outputs, skip]


def _emit(update: _Update, inputs: Sequence[Any], grads: dict[int, Tensor]) -> Tensor | None:
    """Average, unscale, clip and update, and adjust the scale. Returns the skip flag."""
    if update.exchange is not None:
        grads = emit_averages(update.exchange, grads)
    if update.factor is not None:
        grads = {place: grad * inputs[update.factor] for place, grad in grads.items()}
    norm, counter = (None if p is None else inputs[p] for p in (update.norm_buffer, update.skipped_steps))
    scaler_state = [inputs[place] for place in update.scaler_state]
    inverse_scale = scaler_state[0].reciprocal() if scaler_state else None
    request = ScalingRequest(update.max_norm, norm, inverse_scale, None, counter)
    # In the optimizer's order, since that of a graph's inputs may differ between ranks.
    order = dict.fromkeys(chain(*(bucket.columns[0] for bucket in update.buckets), grads))
    scaling = request.resolve([grads[place] for place in order], emit_norm)
    for bucket in update.buckets:
        emit_update(bucket, inputs, grads, scaling)
    if scaler_state:
        update.adjustment.apply(scaling.skip, *scaler_state)
    return scaling.skip


@contextlib.contextmanager
def _as_not_one_graph() -> Iterator[None]:
    try:
        yield
    except Warning:
        raise
    except Exception as error:  # Tracers and compilers fail in many ways, and none has written anything.
        raise NotOneGraph(summary(error)) from error
