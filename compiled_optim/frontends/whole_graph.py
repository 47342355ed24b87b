"""Forward and backward as one traced function. On a target that joins graphs, the update is in it too."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from compiled_optim._torch.dynamo import private_copy, tracing_backward
from compiled_optim._torch.inductor import KEEP_TEMPORARIES
from compiled_optim._torch.tracing import tree_leaves
from compiled_optim.frontends.dynamo.backend import RecordingBackend
from compiled_optim.ir.kernel import Scalar
from compiled_optim.state.init import State, adopt
from compiled_optim.state.scalars import as_scalar, as_scalars, cell_type
from compiled_optim.state.spec import StateSpec, is_capturable
from compiled_optim.step.begin import begin
from compiled_optim.step.emit import as_tensor, emit_row
from compiled_optim.step.execute import Executor
from compiled_optim.step.formula import Scalars, kernel_key
from compiled_optim.step.plan import Plan
from compiled_optim.step.report import BucketReport, GraphReport
from compiled_optim.step.scaling import ScalingRequest, emit_norm
from compiled_optim.step.stepper import stepper_of


class _Entry(NamedTuple):
    """What the graph needs to update one parameter."""

    spec: StateSpec
    # Where its scalars are among those that the graph is given.
    scalars: dict[str, int]
    state: list[Tensor]
    # Only the scalar state that the graph itself writes. A count on the host is one of `scalars` instead.
    numbers: Scalars


def loss_in(outputs: Any) -> Tensor:
    loss = outputs
    if isinstance(outputs, dict):
        loss = outputs["loss"] if "loss" in outputs else None  # noqa: SIM401  # Dynamo lacks ModelOutput.get.
    elif isinstance(outputs, (tuple, list)) and outputs:
        loss = outputs[0]
    if not isinstance(loss, Tensor):
        raise TypeError(
            'The function must return the loss, a tuple that starts with it, or a dict with "loss"'
        )
    return loss


def detached(outputs: Any) -> Any:
    """Dicts become plain ones, and lists and tuples keep their kind."""
    if isinstance(outputs, dict):
        return {key: detached(value) for key, value in outputs.items()}
    if isinstance(outputs, (tuple, list)):
        items = [detached(value) for value in outputs]
        return items if isinstance(outputs, list) else tuple(items)
    return outputs.detach() if isinstance(outputs, Tensor) else outputs


def _train(
    loss_fn: Callable[..., Tensor],
    batch: tuple[tuple[Any, ...], dict[str, Any]],
    params: list[Tensor],
    sums: list[Tensor | None],
    accumulate: int,
    scaler: Any,
    update: tuple[list[_Entry], Tensor, list[Tensor], ScalingRequest] | None,
) -> tuple[Any, list[Any], Tensor | None]:
    """Returns the outputs, the gradients without a sum yet (after an update, which had one), and the skip."""
    outputs = loss_fn(*batch[0], **batch[1])
    loss = loss_in(outputs)
    objective = loss if scaler is None else loss * scaler._scale
    objective = objective if accumulate == 1 else objective / accumulate
    new = torch.autograd.grad(objective, params, allow_unused=True)
    with torch.no_grad():
        pairs = list(zip(sums, new, strict=True))
        if update is None:
            for total, grad in pairs:
                if total is not None and grad is not None:
                    total.add_(grad)
            return detached(outputs), [grad if total is None else None for total, grad in pairs], None
        grads = [grad if total is None else total if grad is None else total + grad for total, grad in pairs]
        entries, on_host, on_device, asked = update
        given = [*on_host.unbind(), *on_device]
        inverse_scale = None if scaler is None else scaler._scale.reciprocal()
        request = ScalingRequest(asked.max_norm, asked.norm_buffer, inverse_scale, None, asked.skipped_steps)
        scaling = request.resolve([grad for grad in grads if grad is not None], emit_norm)
        for entry, param, grad in zip(entries, params, grads, strict=True):
            if grad is not None:
                scalars = {name: given[index] for name, index in entry.scalars.items()}
                emit_row(entry.spec, scalars, (param, grad, *entry.state), entry.numbers, scaling)
        if scaler is not None:
            scaler._adjust(scaling.skip)
    return detached(outputs), [grad is not None for grad in grads], scaling.skip


class WholeGraph:
    def __init__(
        self, optimizer: Any, executor: Executor, loss_fn: Any, accumulate: int, scaler: Any
    ) -> None:
        self._optimizer, self._executor, self._scaler = optimizer, executor, scaler
        self._loss_fn, self._accumulate = loss_fn, accumulate
        self._recorder = RecordingBackend(executor, KEEP_TEMPORARIES)
        self._compiled = torch.compile(private_copy(_train), backend=self._backend, fullgraph=True)
        self._params: list[Tensor] = []
        self._inputs: Sequence[Any] = ()

    def run(self, batch: Any, params: list[Tensor], updates: bool) -> tuple[Tensor, bool]:
        """Returns the loss, and whether the graph also took the step. If not, `.grad` has the gradients."""
        if not params:
            raise RuntimeError("None of the optimizer's parameters requires a gradient")
        self._params = params
        joins = self._executor.target_for(params[0].device).joins_graphs
        if updates and joins:
            return self._run_with_update(batch), True
        loss, grads, _ = self._call(batch, None)
        if not joins:
            self._recorder.publish()
        # Autograd and Inductor may return one tensor for two results, an expanded one, or an input.
        taken = {
            t.untyped_storage().data_ptr()
            for t in (*params, *self._inputs, *tree_leaves(loss))
            if _has_storage(t)
        }
        self._inputs = ()
        for param, grad in zip(params, grads, strict=True):
            if grad is not None:
                address = grad.untyped_storage().data_ptr() if _has_storage(grad) else None
                is_own = address is None or (address not in taken and grad.stride() == param.stride())
                param.grad = grad if is_own else torch.empty_like(param).copy_(grad)
                taken.add(address)
        return loss, False

    def _call(self, batch: Any, update: Any) -> Any:
        scaler, sums = self._scaler, [param.grad for param in self._params]
        if scaler is not None and scaler._scale is None:
            scaler._lazy_init_scale_growth_tracker(self._params[0].device)
        with tracing_backward(), torch.enable_grad():
            return self._compiled(self._loss_fn, batch, self._params, sums, self._accumulate, scaler, update)

    def _run_with_update(self, batch: Any) -> Tensor:
        optimizer, step = self._optimizer, begin(self._optimizer)
        on_host, on_device = list[float](), list[Tensor]()
        entries, states = self._entries(on_host, on_device)
        # One vector: Dynamo would take each 0-d fp64 tensor for a float, and trace everything again.
        scalars = torch.tensor(on_host, dtype=torch.float64, device="cpu"), on_device[::-1]
        request = step.request()
        loss, updated, skip = self._call(batch, (entries, *scalars, request))
        self._inputs, counts, reports = (), [], []
        # Only a capturable optimizer can keep the state that it made for a skipped step.
        is_taken = skip is None or is_capturable(optimizer) or not skip.item()
        for param, entry, state, was_updated in zip(self._params, entries, states, updated, strict=True):
            param.grad = None
            if was_updated and is_taken:
                if entry.spec.keys:
                    adopt(optimizer.state, param, state)
                counts += [state["step"]] if entry.spec.counted and "step" not in entry.numbers else []
                key = kernel_key(
                    entry.spec, tuple(entry.scalars), tuple(t.dtype for t in (param, param, *entry.state))
                )
                name = self._executor.target_for(param.device).name
                reports.append(BucketReport(key, param.device, name, 1, param.numel(), False, None))
        if counts:
            torch._foreach_add_(counts, 1)
        if is_taken:
            step.bookkeeping.count(skip)
        self._executor.last, stepper_of(optimizer).last = reports, self._executor
        return loss

    @torch.no_grad()
    def _entries(self, on_host: list[float], on_device: list[Tensor]) -> tuple[list[_Entry], list[State]]:
        """In the order of the parameters. Each stands in for its own gradient, which is yet to be made.

        The two lists receive the scalars. Those on a device are indexed from the end.
        """
        optimizer, found = self._optimizer, {}

        def place(value: Scalar) -> int:
            if isinstance(value, Tensor):
                on_device.append(as_tensor(value))
                return -len(on_device)
            on_host.append(value)
            return len(on_host) - 1

        for part in begin(optimizer).select(lambda param: param if param.requires_grad else None):
            plan, spec, by_count = Plan(), part.spec, {}
            rows = stepper_of(optimizer).planner.check(part, tuple(part.scalars), plan)
            for unfit, reason in plan.leftovers:
                raise RuntimeError(f"{unfit.describe(unfit.params[0])}: {reason}")
            new_state = {param: state for _, param, state in plan.new_state}
            for param, index, has_stepped in zip(part.params, part.indices, rows.has_stepped, strict=True):
                state = new_state.get(param) or optimizer.state.get(param, {})
                # A device's graph that writes to the host must wait for the device on every call.
                state.update({key: state[key].to(param.device) for key in spec.number_keys if key != "step"})
                numbers = {key: state[key] for key in spec.number_keys}
                taken = has_stepped if part.steps_taken is None else part.steps_taken
                if spec.counted and not part.options.get("capturable") and cell_type(state["step"]):
                    taken = numbers.pop("step")
                if (taken := as_scalar("step", taken)) not in by_count:
                    values = {**as_scalars(part.scalars), "steps_taken": taken}
                    by_count[taken] = {name: place(value) for name, value in values.items()}
                scalars = (
                    {**by_count[taken], "seed": place(float(index))}
                    if spec.storage.stochastic
                    else by_count[taken]
                )
                found[index] = (
                    _Entry(spec, scalars, [state[key] for key in spec.storage.tensor_keys], numbers),
                    state,
                )
        ordered = [found[index] for index in sorted(found)]
        return [entry for entry, _ in ordered], [state for _, state in ordered]

    def _backend(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        ours = set(map(id, self._params))
        for tensor in (*example_inputs, *gm.parameters()):
            if isinstance(tensor, Tensor) and tensor.requires_grad and id(tensor) not in ours:
                raise RuntimeError(
                    f"a tensor of shape {tuple(tensor.shape)} needs a gradient but is not optimized"
                )
        target = self._executor.target_for(self._params[0].device)
        if target.joins_graphs:
            compiled = target.graph_backend()(gm, example_inputs)
            self._executor.compilations += 1
        else:
            compiled = self._recorder(gm, example_inputs)
        graphs = [GraphReport((), len(gm.graph.nodes), "torchair")] if target.joins_graphs else []

        def run(*args: Any) -> Any:
            self._inputs, self._executor.graphs = args, graphs
            return compiled(*args)

        return run


def _has_storage(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
