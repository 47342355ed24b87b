"""The tables that give kernels their tensors and scalars, and cached copies of them on a device.

A table has int64 columns, one after another, with a row per tensor. A set of scalars is their fp64 values
and then their addresses, of which 0 means "by value".
"""

from array import array
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.kernel import Scalar
from compiled_optim.ir.layout import LARGEST_OFFSET, PLAIN, refuse_freed
from compiled_optim.targets.triton.runtime import Queue

# `TAG` is the row's set of scalars.
SIZE, FIRST_BLOCK, TAG, ADDRESSES = range(4)
# An address's lowest bits, as `read_scalar` takes them.
_KINDS = {torch.float32: 0, torch.float64: 1, torch.int32: 2, torch.int64: 3}
# A graph reads these at each replay, and nothing tells when the last of its replays is over.
_recorded: dict[int, Tensor] = {}


class Tables:
    """One kernel's tables on one device. Each is uploaded again only when its content changes.

    A copy is never overwritten, and is read only on the stream that made it. So queued launches keep seeing
    theirs, and the allocator cannot hand its memory out before they have run.
    """

    def __init__(self) -> None:
        self._copies: dict[Hashable, tuple[Any, int, Tensor]] = {}
        self._sizes: Any = None
        self._leading = self._row_of_block = b""

    def rows(
        self, queue: Queue, block: int, sizes: Sequence[int], tags: Sequence[int], *addresses: "array[int]"
    ) -> tuple[Tensor, Tensor, int]:
        """The table, each block's row, and the number of blocks."""
        if sizes != self._sizes:
            self._leading, blocks = _leading_columns(block, sizes)
            self._row_of_block = b"".join([array("i", [row]).tobytes() * n for row, n in enumerate(blocks)])
            self._sizes = sizes[:]
        leading, row_of_block = self._leading, self._row_of_block
        columns = b"".join(addresses)
        # Comparing the tags as they came is cheaper than widening them.
        content = leading, tags.tobytes() if isinstance(tags, array) else tuple(tags), columns
        table = self._copy(queue, "table", content, lambda: _joined(leading, tags, columns))
        mapping = self.copy_of(queue, "blocks", row_of_block, torch.int32)
        return table, mapping, len(row_of_block) // 4

    def scalars(self, queue: Queue, sets: Sequence[Sequence[Scalar]], held: list[Any]) -> Tensor:
        """`held` receives the tensors whose addresses are in the result."""
        parts = []
        for values in sets:
            numbers, addresses = array("d", bytes(8 * len(values))), array("Q", bytes(8 * len(values)))
            for index, value in enumerate(values):
                if type(value) is float or not isinstance(value, Tensor):
                    numbers[index] = value
                elif value.is_cpu and queue.device.type != "cpu":
                    numbers[index] = value.item()
                else:
                    held.append(value := _readable(value, queue.device))
                    addresses[index] = value.data_ptr() | _KINDS[value.dtype]
            parts += [numbers.tobytes(), addresses.tobytes()]
        return self.copy_of(queue, "scalars", b"".join(parts) or bytes(8))

    def copy_of(self, queue: Queue, name: str, data: bytes, dtype: Any = torch.int64) -> Tensor:
        return self._copy(queue, name, data, lambda: data, dtype)

    def _copy(
        self, queue: Queue, name: str, content: Any, data: Callable[[], bytes], dtype: Any = torch.int64
    ) -> Tensor:
        known = self._copies.get(name)
        if not queue.is_recording:
            if known is None or known[1] != queue.stream or known[0] != content:
                known = self._copies[name] = content, queue.stream, queue.upload(data(), dtype)
            return known[2]
        # A recording must already wait for the steps before it, whose weights it reads.
        if known is not None and known[0] == content:
            return _recorded.setdefault(id(known[2]), known[2])
        # This copy is made only by a replay, so no other step may rely on it.
        copy = queue.upload(data(), dtype)
        return _recorded.setdefault(id(copy), copy)


def table_of(block: int, sizes: Sequence[int], tags: Sequence[int], addresses: "array[int]") -> Tensor:
    """A table on the host, for a device that has no `Queue`."""
    data = _joined(_leading_columns(block, sizes)[0], tags, addresses.tobytes())
    return torch.frombuffer(bytearray(data), dtype=torch.int64)


def _leading_columns(block: int, sizes: Sequence[int]) -> tuple[bytes, list[int]]:
    """`SIZE` and `FIRST_BLOCK`, and each row's number of blocks."""
    blocks = [-(-size // block) for size in sizes]
    return array("q", [*sizes, 0, *accumulate(blocks[:-1])]).tobytes(), blocks


def _joined(leading: bytes, tags: Sequence[int], addresses: bytes) -> bytes:
    return leading + array("q", tags).tobytes() + addresses


def _readable(value: Tensor, device: torch.device) -> Tensor:
    if type(value) not in PLAIN or value.is_neg() or value.device != device or value.dtype not in _KINDS:
        value = value.to(device, torch.float64, copy=True)
    if (address := value.data_ptr()) < LARGEST_OFFSET:
        refuse_freed([value], [address])
    return value
