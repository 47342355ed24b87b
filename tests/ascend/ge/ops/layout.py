"""Ops that create, move or rearrange elements."""

import torch

from tests.ascend.ge.graph import GraphError, torch_dtype
from tests.ascend.ge.ops.dtypes import shared_dtype
from tests.ascend.ge.ops.registry import op

DT_INT32, DT_INT64 = 3, 9


@op("Identity", aliases=True)
def identity(x):
    return x


@op("Reshape", index_operands=[1], aliases=True)
def reshape(x, shape, *, axis=0, num_axes=-1):
    if (axis, num_axes) != (0, -1):
        raise GraphError("reshaping only some axes is not modelled")
    return x.view(shape)


@op("Squeeze", aliases=True)
def squeeze(x, *, axis=()):
    if any(x.shape[dim] != 1 for dim in axis):
        raise GraphError(f"axes {axis} are not all of size 1")
    return x.squeeze(axis) if axis else x.squeeze()


@op("Unsqueeze", aliases=True)
def unsqueeze(x, *, axes):
    for dim in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(dim)
    return x


@op("ExpandDims", index_operands=[1], aliases=True)
def expand_dims(x, axis):
    return x.unsqueeze(*axis)


@op("TensorMove")
def tensor_move(x):
    return x.clone()


@op("Shape")
def shape_of(x, *, dtype=DT_INT32):
    return torch.tensor(x.shape, dtype=torch_dtype(dtype))


@op("Fill", index_operands=[0])
def fill(dims, value):
    return value.reshape(()).expand(dims)


@op("Empty", index_operands=[0])
def empty(shape, *, dtype=DT_INT32, init=False):
    # Poisoned, so that reading uninitialised memory shows.
    dtype = torch_dtype(dtype)
    fill_value = 0 if init else float("nan") if dtype.is_floating_point else -1
    return torch.full(shape, fill_value).to(dtype)


op("ZerosLike")(torch.zeros_like)
op("OnesLike")(torch.ones_like)
op("Triu")(torch.triu)
op("Transpose", index_operands=[1])(torch.permute)


@op("Range")
def range_(start, limit, delta):
    # torchair's own arange mixes dtypes here.
    dtype = torch.promote_types(torch.promote_types(start.dtype, limit.dtype), delta.dtype)
    return torch.arange(start.item(), limit.item(), delta.item(), dtype=dtype)


@op("BroadcastTo", index_operands=[1])
@op("Expand", index_operands=[1])
def broadcast_to(x, shape):
    return x.expand(shape)


@op("Pack")
def pack(*tensors, N, axis=0):
    shared_dtype(tensors)
    return torch.stack(tensors, axis)


@op("Unpack")
def unpack(x, *, num, axis=0):
    return x.unbind(axis)


@op("ConcatV2", index_operands=[-1])
def concat(*operands, N):
    *tensors, (axis,) = operands
    shared_dtype(tensors)
    return torch.cat(torch.atleast_1d(tensors), axis)  # torchair's dropout joins two scalars.


@op("SplitV", index_operands=[1, 2])
def split(x, sizes, axis, *, num_split):
    remainder = x.shape[axis[0]] - sum(size for size in sizes if size != -1)
    return x.split([remainder if size == -1 else size for size in sizes], *axis)


@op("StridedSliceV2", index_operands=[1, 2, 3, 4])
def strided_slice(x, begin, end, axes, strides, **masks):
    if any(masks.values()):
        raise GraphError("slice masks are not modelled")
    slices = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes or range(len(begin)), begin, end, strides or [1] * len(begin), strict=True):
        slices[axis] = slice(*bounds)
    return x[tuple(slices)]


@op("GatherV2", index_operands=[2])
@op("Gather")
def gather(x, indices, axis=(0,), *, batch_dims=0, negative_index_support=False, **hints):
    if batch_dims:
        raise GraphError("batch_dims is not modelled")
    dim = axis[0] % x.ndim
    if negative_index_support:
        indices = torch.where(indices < 0, indices + x.shape[dim], indices)
    picked = x.index_select(dim, indices.reshape(-1))
    return picked.reshape((*x.shape[:dim], *indices.shape, *x.shape[dim + 1 :]))


@op("IndexByTensor")
def index_by_tensor(x, *indices, indices_mask):
    remaining = iter(indices)
    return x[tuple(next(remaining) if indexed else slice(None) for indexed in indices_mask)]


@op("ScatterElements")
def scatter_elements(data, indices, updates, *, axis=0, reduction="none"):
    shared_dtype([data, updates])
    return {"none": data.scatter, "add": data.scatter_add}[reduction](axis, indices.long(), updates)


@op("SearchSorted")
def search_sorted(sequence, values, sorter=None, *, dtype=DT_INT64, right=False):
    shared_dtype([sequence, values])
    return torch.searchsorted(sequence, values, right=right, sorter=sorter).to(torch_dtype(dtype))


@op("PadV3", index_operands=[1])
def pad(x, paddings, value=None, *, mode="constant", paddings_contiguous=True):
    if mode != "constant" or not paddings_contiguous:
        raise GraphError("only constant padding, given in pairs, is modelled")
    before, after = paddings[::2], paddings[1::2]
    # GE lists the first axis first, and torch the last.
    amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
    if value is not None:
        shared_dtype([x, value])
    return torch.nn.functional.pad(x, amounts, value=0 if value is None or value.is_meta else value.item())


@op("FlattenV2", aliases=True)
def flatten(x, *, axis=1, end_axis=-1):
    return x.flatten(axis, end_axis)


@op("GatherElements")
def gather_elements(x, index, *, dim=0):
    return x.gather(dim, index.long())


@op("TopKV2", index_operands=[1])
def top_k(x, k, *, sorted=True, dim=-1, largest=True, **tuning):
    values, indices = x.topk(*k, dim, largest, sorted)
    return values, indices.int()
