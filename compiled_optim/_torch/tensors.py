"""Reads a tensor's private properties."""

import ctypes
from collections.abc import Callable, Sequence

import torch
from torch import _prims_common
from torch._C._dynamo.guards import TensorGuards

is_dense: Callable[[torch.Tensor], bool] = getattr(
    _prims_common, "is_non_overlapping_and_dense_or_false", None
) or getattr(_prims_common, "is_non_overlapping_and_dense")  # noqa: B009


def guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Dynamo's fast check that tensors match these in type, dtype, device, shape, strides and dispatch keys.

    It keeps no reference to `tensors`.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def has_storage(tensor: torch.Tensor) -> bool:
    """Whether it has a storage. Sparse tensors and torch.func's wrappers have none."""
    return tensor.layout == torch.strided and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def has_memory(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def has_tensor_hooks(tensor: torch.Tensor) -> bool:
    """Whether it has hooks from `register_hook`, which autograd calls even with a gradient of None."""
    return bool(tensor._backward_hooks)


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return has_tensor_hooks(tensor) or bool(tensor._post_accumulate_grad_hooks)


def version_of(tensor: torch.Tensor) -> int:
    """The count of in-place writes that autograd keeps."""
    return tensor._version


def impl_offset(sample: torch.Tensor) -> int | None:
    """Where a tensor's Python object holds its `TensorImpl*`, in bytes. None if the layout is unknown."""
    word = ctypes.sizeof(ctypes.c_void_p)
    header = object.__basicsize__ // word
    # The header ends with the type. torch 2.7 has a flag between it and the pointer.
    words = list((ctypes.c_void_p * (header + 2)).from_address(id(sample)))
    if words[header - 1] != id(type(sample)) or sample._cdata not in words[header:]:
        return None
    return words.index(sample._cdata, header) * word
