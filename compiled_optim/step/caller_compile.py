"""`torch.compile(optimizer.step)`: the caller's backend compiles the tensor work, and nothing else.

Dynamo is paused for the host's part of the step (hooks, closure, checks, counts) and resumed for
one call that applies the kernels. Scalars enter that call as tensors, so schedules change nothing.
"""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import (
    _FrameAction,
    _FrameExecStrategy,
    set_code_exec_strategy,
    set_eval_frame,
)

from compiled_optim.ir.kernel import Kernel, Row, positions
from compiled_optim.passes.build import build_kernel
from compiled_optim.targets.base import Bucket, Launch

_Work = tuple[Any, Any, bool, list[torch.Tensor], list[Row]]
_copies = itertools.count()


def run_in_python(function: Callable[..., Any]) -> None:
    """Keep Dynamo from compiling this function's own frame. A traced caller still inlines it."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT))


def private_copy(function: Any) -> Callable[..., Any]:
    """Dynamo counts recompilations and guesses dynamic shapes per function, so each user gets its own."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_copies)}")
    return types.FunctionType(code, function.__globals__)


def _apply(work: list[_Work]) -> None:
    for prologue, body, positioned, scalars, rows in work:
        coefficients = prologue(*scalars)
        for row in rows:
            body(*coefficients, *row, *([positions(row[0])] if positioned else []))


def _nothing(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


class CallerCompile:
    def __init__(self) -> None:
        self.callback: Any = None
        self._used = False
        self._apply = private_copy(_apply)

    def launcher(self) -> Callable[[list[Bucket]], list[Launch]] | None:
        return self._prepare if self.callback else None

    def finish(self) -> None:
        """`fullgraph=True` raises if no frame reached Dynamo, as when no parameter has a gradient."""
        if self.callback and not self._used:
            self._compiled(_nothing, torch.empty(0, device="cpu"))
        self._used = False

    def _prepare(self, buckets: list[Bucket]) -> list[Launch]:
        kernels = [build_kernel(bucket.key) for bucket in buckets]
        work = [item for pair in zip(buckets, kernels, strict=True) for item in _work(*pair)]

        def run_all() -> None:
            self._compiled(self._apply, work)
            self._used = True

        return [
            Launch(lambda: None, kernel) if i else Launch(run_all, kernel) for i, kernel in enumerate(kernels)
        ]

    def _compiled(self, function: Callable[[Any], Any], argument: Any) -> None:
        set_eval_frame(self.callback)
        try:
            function(argument)
        finally:
            set_eval_frame(None)


def _work(bucket: Bucket, kernel: Kernel) -> list[_Work]:
    return [
        (
            kernel.prologue,
            kernel.body,
            kernel.positioned,
            [scalars[index] for index in kernel.scalars],
            [tuple(row[index] for index in kernel.operands) for row in rows],
        )
        for scalars, rows in bucket.by_scalars()
    ]
