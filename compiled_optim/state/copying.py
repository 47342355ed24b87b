"""Helps to copy into tensors whose addresses must not change, from sources that may alias them."""

from collections.abc import Sequence

from torch import Tensor

from compiled_optim.state.shards import local


def same_memory(tensor: Tensor, other: Tensor) -> bool:
    layouts = [(t.data_ptr(), t.shape, t.stride(), t.dtype, t.device) for t in map(local, (tensor, other))]
    return layouts[0] == layouts[1]


def clone_if_overwritten(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Tensor]:
    """`sources`, with a clone in place of each that shares a storage with one of `targets`."""
    written = set(map(_storage, targets))
    return [source.clone() if _storage(source) in written else source for source in sources]


def _storage(tensor: Tensor) -> int:
    try:
        return local(tensor).untyped_storage().data_ptr()
    except RuntimeError:  # It is sparse, or wraps another.
        return id(tensor)
