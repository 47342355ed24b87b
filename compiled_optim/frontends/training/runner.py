"""Runs one call of a training step down the ladder: one graph, separate graphs, the eager model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.dynamo import FailOnRecompileLimitHit, TorchDynamoException, TorchRuntimeError
from compiled_optim._torch.optimizer import has_hooks, mark_stepped
from compiled_optim._torch.tensors import has_gradient_hooks
from compiled_optim.frontends import method, peers, wrappers
from compiled_optim.frontends.compile_step import executor_of
from compiled_optim.frontends.training.call import Call, NotOneGraph
from compiled_optim.frontends.training.data_parallel import DataParallel
from compiled_optim.frontends.training.ladder import (
    BLOCK_GRAPHS,
    EAGER_MODEL,
    ONE_GRAPH,
    SEPARATE_GRAPHS,
    Ladder,
    Rung,
    rung_after,
)
from compiled_optim.frontends.training.outputs import detached
from compiled_optim.frontends.training.separate_graphs import SeparateGraphs, loss_and_outputs
from compiled_optim.frontends.training.whole_graph import WholeGraph
from compiled_optim.ir import layout
from compiled_optim.state.groups import params_in
from compiled_optim.state.shards import local
from compiled_optim.state.spec import spec_of
from compiled_optim.step.begin import begin
from compiled_optim.step.execute import Executor
from compiled_optim.targets.base import Target, is_disabled


class Runner:
    """The first optimizer's target and strictness hold for the model's graph."""

    def __init__(self, fn: Callable[..., Any], optimizers: list[Any], scaler: Any, divisor: int) -> None:
        """Optimizers may be in a framework's wrappers. Each loss is divided by `divisor` for backward."""
        self._fn, self._given, self._divisor = fn, optimizers, divisor
        self.scaler = _scaler_for(optimizers[0], scaler)
        self.optimizers = list(map(wrappers.innermost, optimizers))
        self._accumulators_are_free = False
        self._settings: tuple[Executor, Target] | None = None
        self._parallel: DataParallel | None = None

    def params(self) -> list[Tensor]:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return params_in(groups)

    @property
    def parallel(self) -> DataParallel:
        if self._parallel is None:
            self._parallel = DataParallel(self.params())
        return self._parallel

    def begin(self, updates: bool) -> Call:
        """Start a call, or refuse it. This writes nothing."""
        ruled = list(filter(_has_rule, self.optimizers))
        for optimizer in () if updates else ruled:  # In eval mode, gradients would be of the wrong weights.
            spec_of(optimizer).check_step(optimizer)
        steps = [begin(optimizer) for optimizer in ruled if updates]
        params = self.params()
        if not self.parallel.is_for(params):
            self._parallel, self._accumulators_are_free = None, False
        if not (trained := [param for param in params if param.requires_grad]):
            raise RuntimeError("None of the optimizer's parameters requires a gradient")
        step = steps[0] if steps and len(self.optimizers) == 1 else None
        return Call(self.optimizers, trained, self.scaler, self.parallel, updates, step)

    def run(self, batch: Any, call: Call) -> Any:
        """Forward, backward and, if the call updates, the step. Returns the outputs, detached."""
        with torch.enable_grad(), call.parallel.calling(call.defers), wrappers.taking_backward():
            outputs = self._backward(batch, call)
            if not call.has_stepped:
                call.parallel.average()
        if call.updates:
            self.update(call)
        for optimizer in (*self.optimizers, *self._given):
            mark_stepped(optimizer)
        return outputs

    def update(self, call: Call) -> None:
        """Step on the gradients in `.grad` and clear them, unless a graph has. Then tell the frameworks."""
        if not call.has_stepped:
            if call.factor is not None:
                self.multiply_gradients(call.factor)
            for optimizer, given in zip(self.optimizers, self._given, strict=True):
                self._step(optimizer, given, call)
            if self.scaler:
                self.scaler.update()
        elif self.scaler:  # A graph's write does not bump the version, which other accumulations watch.
            torch.autograd.graph.increment_version(self.scaler._scale)
        for optimizer, given in zip(self.optimizers, self._given, strict=True):
            wrappers.report_step(given, lambda optimizer=optimizer: call.has_skipped(optimizer))  # type: ignore[misc]

    @torch.no_grad()
    def multiply_gradients(self, factor: Tensor) -> None:
        for grad in (local(param.grad) for param in self.params() if param.grad is not None):
            grad.mul_(factor if factor.is_cpu else factor.to(grad.device))

    def _step(self, optimizer: Any, given: Any, call: Call) -> None:
        if (watch := wrappers.gradient_watcher(given)) is not None:
            if self.scaler:
                self.scaler.unscale_(optimizer)
            watch()
        counter = getattr(optimizer, "skipped_steps", None)
        before = counter.clone() if isinstance(counter, Tensor) else None
        self.scaler.step(optimizer) if self.scaler else optimizer.step()
        flags = call.skips[optimizer] = self.scaler._overflows_of(optimizer) if self.scaler else []
        if before is not None:
            flags.append(optimizer.skipped_steps != before.to(optimizer.skipped_steps.device))
        optimizer.zero_grad(set_to_none=True)

    def _backward(self, batch: Any, call: Call) -> Any:
        """Run forward and backward on the highest rung that takes this batch, and return the outputs."""
        executor: Any = executor_of(self.optimizers[0])
        if is_disabled() or executor.target == "eager":
            return self._through_autograd(*loss_and_outputs(self._fn, batch), call)
        target = executor.target_for(call.params[0].device)
        self._prepare(executor, target)
        if not target.joins_graphs or len(call.parallel.groups) > 1:
            call.step = None
        shape, cause = self._ladder.shape_of(batch), None
        rung = lasting = self._ladder.rung_of(shape)
        if rung.name == ONE_GRAPH:
            rung = self._highest_rung(call)  # Not remembered, since a hook can be removed.
        if rung.name == ONE_GRAPH:
            try:
                outputs = detached(self._whole.run(batch, call))
                self._ladder.remember(shape, rung)
                return outputs
            except (NotOneGraph, TorchDynamoException, FailOnRecompileLimitHit) as error:  # Nothing has run.
                if executor.strict and isinstance(error, TorchRuntimeError):
                    call.agree(None)
                    raise  # The user's error, such as a batch of the wrong shape.
                rung = lasting = rung_after(cause := error)
        call.agree(None)  # Before the model's collectives, as on the other ranks.
        self._require_allowed(executor, rung, cause)
        with self._separate.compiling(call.parallel.blocks if rung.name == BLOCK_GRAPHS else []):
            if rung.name == EAGER_MODEL:
                loss, outputs = loss_and_outputs(self._fn, batch)
            else:
                loss, outputs, refusal = self._separate.run(batch)
                if refusal is not None:
                    rung = lasting = Rung(EAGER_MODEL, refusal)
            # Only now, since a batch on which the function itself raises says nothing about the next.
            if rung.name != BLOCK_GRAPHS:
                self._require_allowed(executor, rung, cause)
                executor.note(f"running {rung.name}: {rung.reason}")
            self._ladder.remember(shape, lasting)
            return self._through_autograd(loss, outputs, call)

    @staticmethod
    def _require_allowed(executor: Executor, rung: Rung, cause: Exception | None) -> None:
        if executor.strict and rung.name != BLOCK_GRAPHS:
            raise RuntimeError(
                f"strict=True, and the training step cannot be one graph: {rung.reason}"
            ) from cause

    def _prepare(self, executor: Executor, target: Target) -> None:
        """Start afresh if the step has been compiled again, or the model has moved to another device."""
        if self._settings != (executor, target):
            target.graph_backend()  # torchair then installs its fake kernels, which Dynamo must already see.
            self._whole = WholeGraph(self._fn, self._divisor, executor, target)
            self._separate = SeparateGraphs(self._fn, target)
            self._settings, self._ladder = (executor, target), Ladder(is_static=target.joins_graphs)

    def _through_autograd(self, loss: Tensor, outputs: Any, call: Call) -> Any:
        call.require_sums_intact()
        scale = call.loss_scale()
        wrappers.announce_backward(self._given[0], loss)
        ((loss if scale is None else loss * scale.to(loss.device)) / self._divisor).backward()
        return outputs

    def _highest_rung(self, call: Call) -> Rung:
        if call.parallel.shard_groups:
            return Rung(BLOCK_GRAPHS)
        obstacle = call.parallel.why_reducer or self._why_separate(call)
        return Rung(SEPARATE_GRAPHS, obstacle) if obstacle else Rung()

    def _why_separate(self, call: Call) -> str | None:
        """Why the step cannot be one graph, or None.

        In one graph, nothing that waits for `.grad` would run.
        """
        for optimizer, given in zip(self.optimizers, self._given, strict=True):
            is_differentiable = any(group.get("differentiable") for group in optimizer.param_groups)
            if not method.has_our_step(optimizer) or is_differentiable:
                return f"{type(optimizer).__name__} has a step of its own"
            if has_hooks(optimizer):
                return "the optimizer has step hooks"
            if wrappers.gradient_watcher(given) is not None:
                return "Lightning's on_before_optimizer_step needs the gradients"
            if reason := peers.why_no_graph(optimizer, self.scaler is not None):
                return reason
        if any(map(has_gradient_hooks, call.params)):
            return "a parameter has a gradient hook"
        if not self._accumulators_are_free:
            if reason := next(filter(None, (layout.why_unreachable((p,)) for p in call.params)), None):
                return reason
            if any(_accumulator_is_held(p) for p in call.params if p not in call.parallel.replicated):
                return (
                    "a hook, a data-parallel wrapper or a live autograd graph holds a gradient node, "
                    "as the graph of an earlier loss does, or that of a weight from torch's prune"
                )
            self._accumulators_are_free = True
        return None


def _scaler_for(optimizer: Any, scaler: Any) -> Any:
    """The given scaler, or else the one that a framework has put in the optimizer's wrapper."""
    if scaler is None and (theirs := wrappers.scaler_of(optimizer)) is not None and theirs.is_enabled():
        if not hasattr(theirs, "_begin_step"):
            raise TypeError(
                f"This optimizer's framework scales the loss with {torch.typename(theirs)}. "
                "Give the framework a compiled_optim.GradScaler, as docs/frameworks.md shows"
            )
        return theirs
    return method.require_scaler(scaler)


def _has_rule(optimizer: Any) -> bool:
    return hasattr(optimizer, "_optimizer_spec") or method.has_our_step(optimizer)


def _accumulator_is_held(param: Tensor) -> bool:
    """Whether anything keeps the parameter's AccumulateGrad node alive, and so may have a hook on it."""
    if not param.is_leaf:
        return True

    def metadata() -> Any:
        return torch.autograd.graph.get_gradient_edge(param).node.metadata

    # A mark survives only if someone else keeps the node alive in between.
    metadata()["compiled_optim"] = True
    return metadata().pop("compiled_optim", False)
