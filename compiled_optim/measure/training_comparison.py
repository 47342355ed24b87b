"""A whole training step: in eager torch, with a compiled model, and in graph mode.

The function holds the user's model, so all rows train that one. Each has a copy of the optimizer's state.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from compiled_optim._torch.ddp import replica_groups
from compiled_optim._torch.dynamo import private_copy
from compiled_optim.frontends.compile_step import executor_of, explain
from compiled_optim.frontends.train_step import compile_train_step
from compiled_optim.frontends.training.outputs import loss_in
from compiled_optim.measure.agreement import CHECKED_STEPS, checked_difference, distances, on_host
from compiled_optim.measure.comparison import Comparison, Entry, Progress
from compiled_optim.measure.copies import compiled_copy, copy_of, eager_copy, norm_options_of
from compiled_optim.measure.ranks import Ranks
from compiled_optim.measure.snapshot import Snapshot
from compiled_optim.measure.timing import seconds_taken
from compiled_optim.measure.torch_step import TorchStep
from compiled_optim.state.shards import local

EAGER, COMPILED_MODEL, GRAPH_MODE = "eager torch", "compiled model, torch's step", "graph mode"
# Devices multiply fp32 in TF32 or HF32, at least in convolutions.
_DEVICE_ROUNDING = 2.0**-10
_MOST_ROUNDING = torch.finfo(torch.bfloat16).eps

_Step = Callable[[], object]


def _loss(fn: Callable[..., Any], batch: tuple[Any, ...]) -> Tensor:
    return loss_in(fn(*batch))


class Training:
    def __init__(
        self, optimizer: Any, fn: Callable[..., Any], batch: tuple[Any, ...], snapshot: Snapshot, ranks: Ranks
    ) -> None:
        self._optimizer, self._fn, self._batch = optimizer, fn, batch
        self._snapshot, self._ranks, self._device = snapshot, ranks, snapshot.params[0].device
        self._sparse_grads: dict[Tensor, Tensor] = {}
        # The weights after the eager steps, and how far another eager run ends from them.
        self._expected: list[Tensor] = []
        self._noise = 0.0

    def comparison(self, progress: Progress) -> Comparison:
        progress.advance(f"checking {EAGER}")
        self._watch_one_call()
        stock = self._made(self._torch_step)
        entries = [self._reference(stock, self._torch_step)._replace(note=stock.description)]

        progress.advance(f"checking {COMPILED_MODEL}")
        compiled = self._made(lambda: compiled_copy(self._optimizer, shares_params=True))
        backend = executor_of(compiled).target_for(self._device).graph_backend()  # type: ignore[union-attr]
        loss = torch.compile(private_copy(_loss), backend=backend)
        entries.append(self._checked(COMPILED_MODEL, self._loop(loss, self._made(self._torch_step))))

        progress.advance(f"checking {GRAPH_MODE}")
        if stock.lacks:  # torch has no equal step, so the reference for graph mode is our uncompiled one.
            uncompiled = functools.partial(eager_copy, self._optimizer, shares_params=True)
            self._reference(self._made(uncompiled), uncompiled)
        train = functools.partial(compile_train_step(self._fn, compiled), *self._batch)
        entries.append(self._checked(GRAPH_MODE, train)._replace(note="; ".join(explain(compiled).fallbacks)))
        # Hundreds of steps on one batch could end in gradients that underflow, which a CPU takes longer for.
        return Comparison(entries, compiled, self._ranks, self._snapshot.restore_weights)

    def _watch_one_call(self) -> None:
        snapshot = self._snapshot
        with torch.compiler.set_stance("force_eager"):
            with snapshot.watching():
                loss = _loss(self._fn, self._batch)
            loss.backward()
        grads = ((param, param.grad) for param in snapshot.params)
        self._sparse_grads = {param: grad for param, grad in grads if grad is not None and grad.is_sparse}
        # The call may have run a wrapper around a model that another optimizer trains.
        used = [param for module in snapshot.modules.values() for param in module.parameters(recurse=False)]
        axes = [*self._ranks.axes, *replica_groups(used)]
        self._ranks = Ranks(axes or ([dist.group.WORLD] if snapshot.communicates else []))

    def _torch_step(self) -> TorchStep:
        for param, grad in self._sparse_grads.items():  # They decide which step torch can take.
            param.grad = grad
        return TorchStep(copy_of(self._optimizer, shares_params=True), norm_options_of(self._optimizer))

    def _made(self, make: Callable[[], Any]) -> Any:
        """Rewind to the user's weights, and call `make` to build an optimizer on them."""
        self._snapshot.rewind()
        with self._ranks.failing_together():
            return make()

    def _loop(self, loss: Callable[..., Tensor], optimizer: Any) -> _Step:
        def step() -> None:
            loss(self._fn, self._batch).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    def _eager_loop(self, optimizer: Any) -> _Step:
        """A training step that runs eagerly, even if the user has compiled the model."""
        return torch.compiler.set_stance("force_eager")(self._loop(_loss, optimizer))

    def _reference(self, optimizer: Any, make: Callable[[], Any]) -> Entry:
        """Take the eager steps that the next rows must agree with."""
        snapshot, other = self._snapshot, self._made(make)
        snapshot.rewind()
        first = self._take_steps(step := self._eager_loop(optimizer))
        self._expected = on_host(snapshot.params)
        checked_difference(EAGER, distances(self._expected, self._expected, snapshot.weights, self._ranks))
        self._noise = self._distance_of_a_similar_run(self._eager_loop(other))
        return Entry(EAGER, step, first, 0.0)

    def _distance_of_a_similar_run(self, step: _Step) -> float:
        """How far from the reference another eager run ends, with other random numbers and roundings.

        A compiled model differs in the same ways, and Adam can magnify both.
        """
        snapshot, generator = self._snapshot, torch.Generator().manual_seed(0)
        snapshot.rewind(generators=False)
        rounding = min(
            max(snapshot.rounding, 0 if self._device.type == "cpu" else _DEVICE_ROUNDING), _MOST_ROUNDING
        )
        for weight in (local(param).detach() for param in snapshot.params):
            noise = torch.rand(weight.shape, generator=generator).sub_(0.5).mul_(2 * rounding)
            weight.addcmul_(weight, noise.to(weight))
        nudged = on_host(snapshot.params)
        self._take_steps(step)
        for param, moved, start in zip(snapshot.params, nudged, snapshot.weights, strict=True):
            moved.neg_().add_(start).add_(local(param).detach().cpu())
        return distances(nudged, self._expected, snapshot.weights, self._ranks).apart

    def _checked(self, name: str, step: _Step) -> Entry:
        snapshot = self._snapshot
        snapshot.rewind()
        first = self._take_steps(step)
        found = distances(snapshot.params, self._expected, snapshot.weights, self._ranks)
        return Entry(name, step, first, checked_difference(name, found, self._noise))

    def _take_steps(self, step: _Step) -> float:
        """Take the checked steps, and return the time of the first."""
        first, *_ = [seconds_taken(step, self._device.type) for _ in range(CHECKED_STEPS)]
        return first
