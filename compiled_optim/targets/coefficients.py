"""Runs a kernel's prologue for all rows at once, for targets that compile only the body."""

from collections.abc import Sequence

import torch

from compiled_optim.kernel.update import Kernel, Scalar
from compiled_optim.passes.nodes import value_of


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
    on_host = [[0.0 if isinstance(v, torch.Tensor) else v for v in column] for column in columns]
    inputs = torch.tensor(on_host, dtype=torch.float64, device="cpu")
    if any(isinstance(value, torch.Tensor) for column in columns for value in column):
        inputs = _upload(inputs, device)
        vectors = [_with_device_values(*pair) for pair in zip(columns, inputs, strict=True)]
    else:
        vectors = list(inputs)
    table = inputs.new_zeros((len(scalars), table_width(kernel)), dtype=table_dtype(kernel))
    for index, coefficient in enumerate(kernel.prologue(*vectors)):
        table[:, index] = coefficient
    return _upload(table, device)


def _with_device_values(column: list[Scalar], uploaded: torch.Tensor) -> torch.Tensor:
    tensors = [value for value in column if isinstance(value, torch.Tensor)]
    if not tensors:
        return uploaded
    if len(tensors) < len(column):
        tensors = [v if isinstance(v, torch.Tensor) else u for v, u in zip(column, uploaded, strict=True)]
    return torch.stack([tensor.to(uploaded.device) for tensor in tensors]).to(torch.float64)


def _upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.is_cpu and device.type not in ("cpu", "meta"):
        tensor = tensor.pin_memory()  # A copy from pageable memory would wait for the device.
    return tensor.to(device, non_blocking=True)
