"""Runs a kernel's prologue for all rows at once, for targets that compile only the body."""

import copy
import functools
from array import array
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch.fx import GraphModule

from compiled_optim.ir.kernel import Kernel, Scalar
from compiled_optim.passes.analysis.nodes import value_of
from compiled_optim.passes.ascend.narrow_prologue import NarrowPrologue, narrow_prologue
from compiled_optim.targets import pinned
from compiled_optim.targets.device_graphs import is_recording
from compiled_optim.targets.float_prologue import on_floats
from compiled_optim.targets.reductions import Chained

_CPU = torch.device("cpu")
_FEW_ROWS = 16


@functools.cache
def table_dtype(kernel: Kernel | Chained) -> torch.dtype:
    exact = any(value_of(node).dtype == torch.float64 for node in kernel.coefficient_nodes)
    return torch.float64 if exact else torch.float32


@functools.cache
def table_width(kernel: Kernel | Chained) -> int:
    """The number of coefficients, padded so that each row of the table is aligned for devices."""
    return (_count_coefficients(kernel) // 8 + 1) * 8


@functools.cache
def _count_coefficients(kernel: Kernel | Chained) -> int:
    return len(kernel.coefficient_nodes)


def coefficient_table(
    kernel: Kernel | Chained,
    scalars: Sequence[Sequence[Scalar]],
    device: torch.device,
    avoids_fp64: bool = False,
) -> torch.Tensor:
    """One row of coefficients per row of scalars, on `device`, with one upload and no read back."""
    dtype, width = table_dtype(kernel), table_width(kernel)
    if not _count_coefficients(kernel):
        return torch.empty(len(scalars), width, dtype=dtype, device=device)
    rows = [[row[index] for index in kernel.scalars] for row in scalars]
    if dtype == torch.float32 and len(rows) <= _FEW_ROWS and (results := on_floats(kernel.prologue, rows)):
        zeros = [0.0] * (width - len(results[0]))
        values = array("f", [value for row in results for value in (*row, *zeros)])
        # `torch.tensor` takes several times as long.
        return upload(torch.frombuffer(values, dtype=dtype).view(-1, width), device)
    coefficients, where = _evaluate(kernel.prologue, rows, device, avoids_fp64 and dtype == torch.float32)
    padding = [torch.zeros(len(rows), dtype=dtype, device=where)] * (width - len(coefficients))
    return upload(_side_by_side([*coefficients, *padding], len(rows), dtype), device)


def coefficient_vectors(
    prologue: GraphModule, scalars: Sequence[Sequence[Scalar]], dtype: torch.dtype, device: torch.device
) -> Sequence[torch.Tensor]:
    """Run a prologue that takes all the scalars. Each result has one element per row of `scalars`."""
    coefficients, _ = _evaluate(prologue, scalars, device, device.type == "npu" and dtype == torch.float32)
    return upload(_side_by_side(coefficients, len(scalars), dtype), device).unbind(1)


def _evaluate(
    prologue: GraphModule, rows: Sequence[Sequence[Scalar]], device: torch.device, avoids_fp64: bool
) -> tuple[Sequence[torch.Tensor], torch.device]:
    """Run the prologue on all rows. Returns its results, and the device that they are on."""
    is_read = [bool(node.users) for node in prologue.graph.find_nodes(op="placeholder")]
    columns: list[list[Any]] = [
        list(column) if read else [0.0] * len(rows)
        for column, read in zip(zip(*rows, strict=True), is_read, strict=True)
    ]
    places = [{isinstance(value, torch.Tensor) for value in column} for column in columns]
    on_device = tuple([True in kinds for kinds in places])
    where = device if any(on_device) else _CPU
    may_narrow = avoids_fp64 and any(on_device) and {True, False} not in places
    if may_narrow and (narrow := narrow_prologue(prologue, on_device)):
        return _in_fp32(narrow, columns, on_device, device), where
    vectors: list[Any] = [None] * len(columns)
    if any(
        False in kinds for kinds in compress(places, is_read)
    ):  # Inside a captured graph nothing may be uploaded.
        vectors = list(upload(_on_host(columns), where))
    vectors = [_with_device_values(*pair, where) for pair in zip(columns, vectors, strict=True)]
    return _prologue_on(prologue, where)(*vectors), where


def _in_fp32(
    prologue: NarrowPrologue, columns: list[list[Any]], on_device: tuple[bool, ...], device: torch.device
) -> Any:
    known = prologue.host(
        *_on_host([column for column, away in zip(columns, on_device, strict=True) if not away])
    )
    uploaded = upload(_side_by_side(known, len(columns[0]), torch.float32), device).unbind(1) if known else ()
    return prologue.device(
        *(new.bool() if old.dtype == torch.bool else new for old, new in zip(known, uploaded, strict=True)),
        *(
            _with_device_values(column, None, device, torch.float32)
            for column in compress(columns, on_device)
        ),
    )


def _on_host(columns: list[list[Scalar]]) -> torch.Tensor:
    values = [[0.0 if isinstance(value, torch.Tensor) else value for value in column] for column in columns]
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _side_by_side(vectors: Sequence[torch.Tensor], rows: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.stack(
        [(vector if vector.dim() else vector.expand(rows)).to(dtype=dtype) for vector in vectors], 1
    )


def _with_device_values(
    column: list[Any], uploaded: Any, device: torch.device, dtype: torch.dtype = torch.float64
) -> torch.Tensor:
    if not any(isinstance(value, torch.Tensor) for value in column):
        return uploaded
    if all(value is column[0] for value in column):
        return column[0].to(device, dtype).expand(len(column))
    tensors = [v.to(device) if isinstance(v, torch.Tensor) else uploaded[i] for i, v in enumerate(column)]
    return torch.stack(tensors).to(device, dtype)  # Unless the device is named, an NPU gives fp32.


@functools.cache
def _prologue_on(original: GraphModule, device: torch.device) -> GraphModule:
    """The prologue with its constants made on `device`."""
    prologue = GraphModule(original, copy.deepcopy(original.graph))
    for node in prologue.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
    prologue.recompile()
    return prologue


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.is_cpu and device.type not in ("cpu", "meta"):
        tensor = pinned.MEMORY.copy_of(tensor, is_recording())
    return tensor.to(device, non_blocking=True)
