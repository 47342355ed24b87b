"""Checks how the tensors of a row lie in memory, and copies those that a kernel cannot walk."""

from collections.abc import Container, Iterable

import torch

from compiled_optim._torch.tensors import has_memory, is_dense
from compiled_optim.ir.kernel import Row
from compiled_optim.ir.ops import FLOATS

PLAIN = (torch.Tensor, torch.nn.Parameter)
_STORED = (*FLOATS, torch.float8_e4m3fn, torch.int16, torch.int8)
# The `data_ptr` of a tensor whose storage was freed is just its offset. Real addresses are mostly far larger.
LARGEST_OFFSET = 1 << 40


def why_unreachable(row: Row) -> str | None:
    """Why a kernel cannot address a row (weight, gradient, state) as plain arrays, or None if it can."""
    for index, tensor in enumerate(row):
        intercepts = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if intercepts or (type(tensor) not in PLAIN and torch.overrides.has_torch_function((tensor,))):
            return f"{type(tensor).__name__} is a tensor subclass"
        if tensor.layout != torch.strided:
            return "a gradient or a state tensor is sparse"
        if real_dtype(tensor) not in (FLOATS if index < 2 else _STORED):
            return f"{tensor.dtype} is not supported"
        if not has_memory(tensor):
            return "a tensor has no memory of its own"
    return None


def real_dtype(tensor: torch.Tensor) -> torch.dtype:
    return tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype


def real_values(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers that a tensor stores, whether it is sparse or complex."""
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def refuse_freed(tensors: Iterable[torch.Tensor], addresses: Iterable[int]) -> None:
    for tensor, address in zip(tensors, addresses, strict=True):
        if (
            address < LARGEST_OFFSET
            and address == tensor.storage_offset() * tensor.itemsize
            and tensor.numel()
        ):
            shape = tuple(tensor.shape)
            raise RuntimeError(f"The storage of a parameter, gradient or state of shape {shape} was freed")


def repeats_elements(tensor: torch.Tensor) -> bool:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(stride == 0 and size > 1 for size, stride in pairs)


def is_uniform(row: Row, unlike: Container[int] = (), row_major: bool = False) -> bool:
    """Whether a target can walk all these tensors as flat arrays, side by side.

    Those in `unlike` have another shape. With `row_major`, the order of the elements matters.
    """
    if row[0].is_complex() or (row_major and not row[0].is_contiguous()):
        return False
    return all(t.is_contiguous() if i in unlike else _has_layout_of(t, row[0]) for i, t in enumerate(row))


def _has_layout_of(tensor: torch.Tensor, model: torch.Tensor) -> bool:
    strides = zip(tensor.shape, tensor.stride(), model.stride(), strict=True)
    return (
        not (tensor.is_conj() or tensor.is_neg())
        and is_dense(tensor)
        and all(size == 1 or stride == wanted for size, stride, wanted in strides)
    )


def make_uniform(
    row: Row, writes: tuple[int, ...], unlike: Container[int] = (), row_major: bool = False
) -> tuple[Row, list[tuple[torch.Tensor, torch.Tensor]]]:
    """Returns the row as real tensors of one layout, and the (original, copy) pairs to write back."""
    order = torch.contiguous_format if row_major else torch.preserve_format
    first = next(index for index in (*writes, 0) if index not in unlike)
    shared = torch.empty_like(row[first], device="meta", memory_format=order)
    uniform, write_back = [], []
    for index, tensor in enumerate(row):
        model = torch.empty(tensor.shape, device="meta") if index in unlike else shared
        if not _has_layout_of(tensor, model):
            copy = torch.empty_like(model, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
            if index in writes:
                write_back.append((tensor, copy))
            tensor = copy
        uniform.append(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
    return tuple(uniform), write_back
