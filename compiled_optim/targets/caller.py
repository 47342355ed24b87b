"""The caller's `torch.compile` backend as a target. It gets the whole step as one graph of torch ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compiled_optim._torch.dynamo import private_copy, set_callback
from compiled_optim._torch.tracing import isolated
from compiled_optim.ir.kernel import KernelKey, Row, positions
from compiled_optim.ir.stages import Shape
from compiled_optim.ir.whole_ops import kept_whole, spelled_out
from compiled_optim.passes.build import build_kernel
from compiled_optim.passes.kernel.split_stages import trace_update
from compiled_optim.passes.kernel.stage_formula import stages_of
from compiled_optim.targets import eager
from compiled_optim.targets.base import Bucket, Launch, Target


def _apply(work: list[tuple[Any, Any, bool, list[torch.Tensor], list[Row]]]) -> None:
    for prologue, body, positioned, scalars, rows in work:
        coefficients = prologue(*scalars)
        for row in rows:
            body(*coefficients, *row, *([positions(row[0])] if positioned else []))


def _identity_prologue(*scalars: torch.Tensor) -> Row:
    return scalars


@functools.cache
def _traced(key: KernelKey, shape: Shape) -> Callable[..., Any]:
    with isolated(), kept_whole():
        return spelled_out(trace_update(key, shape))


def _whole_updates(bucket: Bucket) -> list[Any]:
    key, work = bucket.key, []
    for scalars, rows in bucket.by_scalars():
        by_shape: dict[Shape, list[Row]] = {}
        for row in rows:
            row = row if row[0].dim() or key.keeps_0d else _with_a_dimension(key, row)
            by_shape.setdefault(tuple(row[0].shape), []).append(row)
        work += [
            (_identity_prologue, _traced(key, shape), key.positioned, scalars, alike)
            for shape, alike in by_shape.items()
        ]
    return work


def _with_a_dimension(key: KernelKey, row: Row) -> Row:
    small = dict(key.small)
    return tuple([t.view(small[index]((1,)) if index in small else -1) for index, t in enumerate(row)])


def _nothing(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


class CallerTarget(Target):
    """Runs kernels through the caller's backend, by resuming the paused Dynamo with `callback`."""

    name = "torch.compile"
    joins_graphs = takes_whole_updates = True

    def __init__(self) -> None:
        super().__init__()
        self.callback: Any = None
        self._apply, self._nothing = private_copy(_apply), private_copy(_nothing)
        self._token = torch.empty(0, device="cpu")

    def prepare(self, bucket: Bucket) -> Launch:
        """The launch only returns its work, for `run`.

        Scalars are tensors, so a schedule does not recompile.
        """
        if stages_of(bucket.key):  # Its result is needed before the graph can be called.
            return eager.prepare(bucket)
        if bucket.key.reduces:
            whole = _whole_updates(bucket)
            return Launch(lambda: whole)
        kernel = build_kernel(bucket.key)
        work = [
            (
                *(kernel.prologue, spelled_out(kernel.body), kernel.positioned),
                [scalars[index] for index in kernel.scalars],
                [tuple(row[index] for index in kernel.operands) for row in rows],
            )
            for scalars, rows in bucket.by_scalars()
        ]
        return Launch(lambda: work, kernel)

    def run(self, launches: Sequence[Launch]) -> None:
        self._compiled(self._apply, [item for launch in launches for item in launch.run()])

    def finish(self) -> None:
        """Give Dynamo an empty frame if this step gave it none, since `fullgraph=True` would raise."""
        if self.callback is not None:
            self._compiled(self._nothing, self._token)

    def _compiled(self, function: Callable[[Any], Any], argument: Any) -> None:
        callback, self.callback = self.callback, None
        set_callback(callback)
        try:
            function(argument)
        finally:
            set_callback(None)
