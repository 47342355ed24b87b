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
from compiled_optim.frontends.training.call import Call, NotOneGraph, store_gradients
from compiled_optim.frontends.training.joint import Joint, trace_joint
from compiled_optim.frontends.training.rehearsal import can_rehearse, rehearsal
from compiled_optim.ir.kernel import Kernel
from compiled_optim.ir.spans import Span, extent, overlapping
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

# For one forward graph. Accumulation takes three, and each change to the optimizer's formula another.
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


class _Variant(NamedTuple):
    """All that decides the graph, beside the layouts of its inputs."""

    # By the place of a weight, that of the gradient which it already has.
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
        call.require_optimized(arguments, joint.trained)
        trained, inputs, plan, update = [arguments[p] for p in joint.trained], Inputs(arguments), None, None
        with torch.no_grad(), no_autocast():
            # A weight that has been frozen since its last gradient is still stepped, as in eager mode.
            summed = [param for param in (_listed(call) if call.step else trained) if param.grad is not None]
            sums = tuple((inputs.place(param), inputs.place(param.grad)) for param in summed)  # type: ignore[arg-type]
            if call.step:
                _require_apart_from_update(call, arguments, joint.written)
                plan, update = self._plan(call, dict(zip(trained, joint.grad_dtypes, strict=True)), inputs)
            variant = _Variant(sums, update, bridge.current_stream(call.params[0].device))
            tensors = [value for value in inputs.values if isinstance(value, Tensor)]
            graph = next((old for old in graphs if old.variant == variant and old.fits(*tensors)), None)
            if graph is None:
                if len(graphs) == _MOST_GRAPHS:
                    raise NotOneGraph(
                        f"the optimizer has changed so often that it took {_MOST_GRAPHS} graphs"
                    )
                with _refusing():
                    compiled = self._compile(joint, len(arguments), variant, inputs.values)
                graphs.append(graph := _Graph(variant, guard(tensors), *compiled))
            outputs: list[Any] = []

            def write() -> None:
                results = graph.run(*inputs.values)
                outputs.extend(results[: joint.outputs])
                if plan is None:
                    fresh = [param for param in trained if param.grad is None]
                    store_gradients(fresh, results[joint.outputs :], [*inputs.values, *outputs])
                else:
                    self._commit(call, plan, *results[joint.outputs :])

            uninterrupted(write)
        self._executor.graphs = [graph.report]
        return outputs

    def _joint_for(self, arguments: list[Any]) -> tuple[Joint, list[_Graph]]:
        sizes = tuple(value for value in arguments if not isinstance(value, Tensor))
        if sizes not in self._joints:
            with _refusing(), convertible_ops(arguments):
                self._joints[sizes] = trace_joint(self._forward, fakes_of(arguments, is_static=True)), []
        return self._joints[sizes]

    def _plan(
        self, call: Call, grad_dtypes: dict[Tensor, torch.dtype], inputs: Inputs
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
        with _refusing():
            buckets = describe(plan, inputs, self._kernel_for)
        places = [None if t is None else inputs.place(t) for t in (asked.norm_buffer, asked.skipped_steps)]
        adjust, state = scaler._adjustment() if scaler else (None, ())
        return plan, _Update(buckets, asked.max_norm, *places, adjust, tuple(map(inputs.place, state)))  # type: ignore[call-arg, arg-type]

    def _compile(
        self, joint: Joint, arguments: int, variant: _Variant, inputs: list[Any]
    ) -> tuple[Callable[..., Any], GraphReport]:
        def step(*inputs: Any) -> list[Any]:
            outputs, new = joint.split(joint.graph(*inputs[:arguments]))
            grads, sums = dict(zip(joint.trained, new, strict=True)), {w: inputs[s] for w, s in variant.sums}
            if variant.update is None:
                for weight, total in sums.items():
                    total.add_(grads.pop(weight))
                return [*outputs, *grads.values()]
            for weight, total in sums.items():
                grads[weight] = total + grads[weight] if weight in grads else total
            skip = _emit(variant.update, inputs, grads)
            return outputs if skip is None else [*outputs, skip]

        with isolated():
            fakes = fakes_of(inputs, is_static=True)
            graph = trace_with_autograd(step, fakes)
            compiled = torchair_backend(self._executor.compiler_config, finds_updates=False)(graph, fakes)
            if can_rehearse(graph, inputs):
                buckets = variant.update.buckets if variant.update else ()
                columns = [column for bucket in buckets for column in bucket.columns]
                with rehearsal(inputs, {*chain(*columns, *variant.sums)}) as stand_ins:
                    compiled(*stand_ins)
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
        self._executor.last = [BucketReport.of(bucket, "ascend") for bucket in plan.buckets]


def _listed(call: Call) -> list[Tensor]:
    return [param for group in call.optimizers[0].param_groups for param in group["params"]]


def _require_apart_from_update(call: Call, arguments: list[Any], written: Sequence[int]) -> None:
    """The plan reads hyperparameters before the graph runs, and a graph cannot order views of one memory."""
    options = {id(value) for group in call.optimizers[0].param_groups for value in group.values()}
    if any(id(arguments[place]) in options for place in written):
        raise NotOneGraph("the function changes the optimizer")
    weights = set(map(id, call.params))
    tensors = {id(value): value for value in (*arguments, *call.params) if isinstance(value, Tensor)}
    # Most inputs have a storage of their own, which is quicker to see than their extent.
    storages = Counter(addresses := [t.untyped_storage().data_ptr() for t in tensors.values()])
    sharing = [
        t for t, address in zip(tensors.values(), addresses, strict=True) if address and storages[address] > 1
    ]
    spans = (Span(t.data_ptr(), t.data_ptr() + extent(t), id(t) in weights, t) for t in sharing)
    for tensor in overlapping(spans):
        raise NotOneGraph(f"a weight shares its memory with another input, of shape {tuple(tensor.shape)}")


def _emit(update: _Update, inputs: Sequence[Any], grads: dict[int, Tensor]) -> Tensor | None:
    """Unscale, clip and update, and adjust the scale. Returns the skip flag."""
    norm, counter = (None if p is None else inputs[p] for p in (update.norm_buffer, update.skipped_steps))
    scaler_state = [inputs[place] for place in update.scaler_state]
    inverse_scale = scaler_state[0].reciprocal() if scaler_state else None
    request = ScalingRequest(update.max_norm, norm, inverse_scale, None, counter)
    scaling = request.resolve(list(grads.values()), emit_norm)
    for bucket in update.buckets:
        emit_update(bucket, inputs, grads, scaling)
    if scaler_state:
        update.adjustment.apply(scaling.skip, *scaler_state)
    return scaling.skip


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Warning:
        raise
    except Exception as error:  # Tracers and compilers fail in many ways, and none has written anything.
        raise NotOneGraph(summary(error)) from error
