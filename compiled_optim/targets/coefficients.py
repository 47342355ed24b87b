"""Runs a kernel's prologue for all rows at once, for targets that compile only the body."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compiled_optim.ir.kernel import Kernel, Scalar
from compiled_optim.passes.analysis.nodes import value_of


def table_dtype(kernel: Kernel) -> torch.dtype:
    exact = any(value_of(node).dtype == torch.float64 for node in kernel.coefficient_nodes)
    return torch.float64 if exact else torch.float32


def table_width(kernel: Kernel) -> int:
    """Padded, so that every row of the table starts at an address that devices accept as aligned."""
    return (len(kernel.coefficient_nodes) // 8 + 1) * 8


def coefficient_table(
    kernel: Kernel, scalars: Sequence[Sequence[Scalar]], device: torch.device
) -> torch.Tensor:
    """One row of coefficients per row of scalars, on `device`, with one upload and no read back."""
    columns = [[row[index] for row in scalars] for index in kernel.scalars]
    on_device = [isinstance(value, torch.Tensor) for column in columns for value in column]
    where = device if any(on_device) else torch.device("cpu")
    vectors: list[Any] = [None] * len(columns)
    if not all(on_device):  # Inside a captured graph they all are, and nothing may be uploaded.
        on_host = [[0.0 if isinstance(v, torch.Tensor) else v for v in column] for column in columns]
        vectors = list(upload(torch.tensor(on_host, dtype=torch.float64, device="cpu"), where))
    vectors = [
        _with_device_values(column, vector, where) for column, vector in zip(columns, vectors, strict=True)
    ]
    table = torch.zeros(len(scalars), table_width(kernel), dtype=table_dtype(kernel), device=where)
    for index, coefficient in enumerate(_prologue_on(kernel, where)(*vectors)):
        table[:, index] = coefficient
    return upload(table, device)


def _with_device_values(column: list[Scalar], uploaded: Any, device: torch.device) -> torch.Tensor:
    if not any(isinstance(value, torch.Tensor) for value in column):
        return uploaded
    if all(value is column[0] for value in column):
        return column[0].to(device, torch.float64).expand(len(column))  # type: ignore[union-attr]
    tensors = [v.to(device) if isinstance(v, torch.Tensor) else uploaded[i] for i, v in enumerate(column)]
    return torch.stack(tensors).to(device, torch.float64)  # Unless the device is named, an NPU gives fp32.


@functools.cache
def _prologue_on(kernel: Kernel, device: torch.device) -> GraphModule:
    """The prologue with its constants made on `device`."""
    prologue = GraphModule(kernel.prologue, copy.deepcopy(kernel.prologue.graph))
    for node in prologue.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
    prologue.recompile()
    return prologue


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.is_cpu and device.type not in ("cpu", "meta"):
        tensor = tensor.pin_memory()  # A copy from pageable memory would wait for the device.
    return tensor.to(device, non_blocking=True)
