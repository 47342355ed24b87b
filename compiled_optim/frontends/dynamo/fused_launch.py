"""Runs a graph's multi-tensor nodes on the targets."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.tensors import guard
from compiled_optim.ir import layout
from compiled_optim.ir.fused import MultiTensorUpdate
from compiled_optim.ir.kernel import Row
from compiled_optim.passes.fusion.chain_update import update_of
from compiled_optim.state.scalars import as_scalar
from compiled_optim.step.execute import Executor
from compiled_optim.step.plan import Plan
from compiled_optim.step.recordable import require_on_device
from compiled_optim.step.report import BucketReport
from compiled_optim.targets.base import Bucket
from compiled_optim.targets.device_graphs import is_recording


class FusedLaunch(torch.nn.Module):
    """Runs a `MultiTensorUpdate` on a target.

    It checks layouts itself: Dynamo's guards miss a new `.data`.
    """

    def __init__(self, fused: MultiTensorUpdate, executor: Executor) -> None:
        super().__init__()
        self._fused, self._key, self._executor = fused, update_of(fused), executor
        self._known: dict[int, tuple[Callable[..., bool], torch.device, bool]] = {}
        self.last: list[BucketReport] = []

    @torch.no_grad()
    def forward(self, scalars: Sequence[Sequence[Any]], rows: Sequence[Row]) -> None:
        if is_recording():
            require_on_device(value for values in scalars for value in values)
        alike: dict[tuple[torch.device, bool], list[tuple[Any, ...]]] = {}
        for index, (values, row) in enumerate(zip(scalars, rows, strict=True)):
            if index not in self._known or not self._known[index][0](*row):
                if reason := self._why_unfit(row):
                    self._executor.fall_back(reason)
                    self.last.clear()
                    return self._fused(scalars, rows)
                self._known[index] = guard(row), row[0].device, not layout.is_uniform(row)
            if row[0].numel():
                given = tuple([as_scalar("a chain's scalar", value) for value in values])
                alike.setdefault(self._known[index][1:], []).append((given, *row))
        plan = Plan(buckets=[Bucket.empty(self._key, *kind) for kind in alike])
        for bucket, entries in zip(plan.buckets, alike.values(), strict=True):
            sets, *columns = zip(*entries, strict=True)
            bucket.add(columns, map(Tensor.numel, columns[0]), (tuple(t.shape) for t in columns[0]), sets)
        self._executor.run(plan)
        self.last[:] = self._executor.last

    def _why_unfit(self, row: Row) -> str | None:
        if reason := layout.why_unreachable(row):
            return reason
        if any(t.dtype != dtype for t, dtype in zip(row, self._key.dtypes, strict=True)) or any(
            (t.shape, t.device) != (row[0].shape, row[0].device) for t in row
        ):
            return "a tensor's dtype, shape or device has changed since it was traced"
        if any(layout.repeats_elements(row[index]) for index in self._key.writes):
            return "an expanded tensor is written"
        return None
