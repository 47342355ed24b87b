"""The graph calls of a steady step, for later steps whose tensors have the same shapes.

They hold no tensor. Each step gives them the tensors that the native scan has just checked.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim.ir.kernel import Kernel
from compiled_optim.targets.ascend import bridge
from compiled_optim.targets.ascend.device import on_graph_device
from compiled_optim.targets.base import Bucket, Launch
from compiled_optim.targets.coefficients import coefficient_table

Graph = Callable[..., Any]


class SteadyCalls(NamedTuple):
    # For each bucket.
    kernels: list[Kernel]
    # Each graph, with the rows that it updates: some of one bucket, then some of the next.
    graphs: list[tuple[Graph, list[tuple[int, range]]]]

    def launch(self, buckets: Sequence[Bucket]) -> Launch:
        tables = [
            coefficient_table(kernel, bucket.scalar_sets, bucket.device, avoids_fp64=True).view(-1)
            for kernel, bucket in zip(self.kernels, buckets, strict=True)
        ]
        calls = []
        for graph, parts in self.graphs:
            inputs: list[Any] = []
            for place, rows in parts:
                columns, operands = buckets[place].columns, self.kernels[place].operands
                inputs.append(tables[place])
                first, width = len(inputs), len(operands)
                inputs += [None] * (len(rows) * width)
                for offset, operand in enumerate(operands, first):
                    inputs[offset::width] = columns[operand][rows.start : rows.stop]
            calls.append((graph, inputs))
        return launch_of(calls, buckets[0].device)


def outline_of(buckets: Sequence[Bucket]) -> tuple[Any, ...] | None:
    """All that decides the buckets' graphs if their formats are plain. None unless the scan made them."""
    if not all(bucket.shape_table for bucket in buckets):
        return None
    parts = [(b.key, b.device, b.shape_table, bytes(b.set_of_row), len(b.scalar_sets)) for b in buckets]
    return bridge.current_stream(buckets[0].device), *parts


def launch_of(calls: list[tuple[Graph, list[Tensor]]], device: torch.device) -> Launch:
    def run() -> None:
        with on_graph_device(device):
            for graph, inputs in calls:
                graph(*inputs)

    return Launch(run, route=f"{len(calls)} GE graph call{'s' * (len(calls) > 1)}")
