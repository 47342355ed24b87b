"""What a target is, what it is given, and what it returns."""

import copy
import ctypes
import os
import re
import textwrap
import warnings
from array import array
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import accumulate, chain, product
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.inductor import inductor_backend
from compiled_optim.ir import layout
from compiled_optim.ir.kernel import Advance, Kernel, KernelKey, Row, Scalar
from compiled_optim.ir.stages import Grid, Shape

_getenv = (
    ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("getenv", ctypes.PyDLL(None)))
    if os.name == "posix"
    else None
)


class TargetError(RuntimeError):
    """A target cannot run an update here. Nothing has been written."""


class MismatchError(TargetError):
    """A kernel ran on scratch tensors, and its result was not eager torch's."""


class FallbackWarning(UserWarning):
    """A step runs more slowly than was asked for. Its result is still right."""


class MismatchWarning(FallbackWarning):
    """Another kernel runs in place of one that gave a wrong result on scratch tensors."""


@dataclass(eq=False)
class Bucket:
    """The tensors that one kernel updates on one device: a row per parameter, a column per operand.

    By the time a target sees it, a row's tensors are not empty, have the key's dtypes, fill their
    memory without gaps in the same order, and share no written memory with any other tensor.
    """

    key: KernelKey
    device: torch.device
    # Empty if the native scan made this bucket, for a target that takes addresses.
    columns: list[list[Tensor]]
    sizes: MutableSequence[int] = field(default_factory=list)
    # Rows of one group with equal step counts share a set of scalars.
    scalar_sets: list[tuple[Scalar, ...]] = field(default_factory=list)
    set_of_row: MutableSequence[int] = field(default_factory=list)
    # Whether the rows are complex or their strides differ, so that `make_uniform` has to be called.
    copied: bool = False
    # Only for a target that `advances_scalars`. Its kernel reads counts from device memory, and ignores
    # their slots in `scalar_sets`.
    advance: Advance | None = None
    cell_columns: Sequence[list[Tensor]] = ()
    # Only for a key that `reduces`: the `Placement` of tensors that other ranks have a part in.
    placement: Any = None
    # Likewise: each weight's shape, which for a DTensor is that of the whole.
    shapes: MutableSequence[Shape] = field(default_factory=list)
    # Only for a key whose formula is a sequence of stages: each row's grid, which gives its operands' sizes.
    grids: tuple[Grid, ...] = ()
    # Only if the native scan gave the columns: each weight's shape and whether it is contiguous, encoded.
    shape_table: bytes = b""

    @classmethod
    def empty(
        cls,
        key: KernelKey,
        device: torch.device,
        copied: bool,
        advance: Advance | None = None,
        placement: Any = None,
    ) -> "Bucket":
        cells: Any = [[] for _ in advance.cells] if advance else ()
        return cls(key, device, [[] for _ in key.dtypes], [], [], [], copied, advance, cells, placement)

    def add(
        self,
        columns: Sequence[Sequence[Tensor]],
        sizes: Iterable[int],
        shapes: Iterable[Shape],
        scalars: Sequence[tuple[Scalar, ...]],
        shared: tuple[Scalar, ...] = (),
    ) -> None:
        """Append rows.

        The last columns may be cells. A row's scalars are `shared`, then its entry in `scalars`.
        """
        for column, more in zip([*self.columns, *self.cell_columns], columns, strict=False):
            column += more
        self.sizes += sizes
        self.shapes += shapes if self.key.reduces else ()
        self.add_scalars(scalars, shared)

    def add_scalars(self, scalars: Sequence[tuple[Scalar, ...]], shared: tuple[Scalar, ...]) -> None:
        """Give the next rows their scalars. Rows with equal ones share a set."""
        sets = {values: index for index, values in enumerate(dict.fromkeys(scalars), len(self.scalar_sets))}
        self.scalar_sets += [shared + values for values in sets]
        self.set_of_row.extend(map(sets.__getitem__, scalars))

    @staticmethod
    def joined(parts: Sequence["Bucket"]) -> "Bucket":
        """One bucket with the rows of all these, which have one key, one device and one `advance`."""
        if len(parts) == 1:
            return parts[0]
        first, sizes, set_of_row = parts[0], array("q"), array("i")
        columns = [list(chain(*column)) for column in zip(*(part.columns for part in parts), strict=True)]
        bucket = Bucket(first.key, first.device, columns, sizes, [], set_of_row, first.copied, first.advance)
        for part in parts:
            sizes.extend(part.sizes)
            set_of_row.extend(map(len(bucket.scalar_sets).__add__, part.set_of_row))
            bucket.scalar_sets += part.scalar_sets
            bucket.shapes += part.shapes
            bucket.grids += part.grids
            bucket.shape_table += part.shape_table
        bucket.addresses, bucket.cells = array("Q"), array("Q")
        for name in ("addresses", "cells"):
            tables = [(getattr(part, name), len(part.sizes)) for part in parts]
            for column, (table, rows) in product(range(len(tables[0][0]) // tables[0][1]), tables):
                getattr(bucket, name).extend(table[column * rows : (column + 1) * rows])
        return bucket

    @property
    def rows(self) -> Iterator[Row]:
        return zip(*self.columns, strict=True)

    @cached_property
    def addresses(self) -> "array[int]":
        """Each tensor's address, column after column."""
        return _addresses(self.columns)

    @cached_property
    def cells(self) -> "array[int]":
        """The addresses of `cell_columns`, likewise."""
        return _addresses(self.cell_columns)

    @cached_property
    def ends(self) -> "array[int]":
        """The running total of `sizes`."""
        return array("q", list(accumulate(self.sizes)))

    def only(self, rows: Sequence[int]) -> "Bucket":
        """A bucket of some of these rows, with all the sets of scalars."""
        lists: tuple[Any, ...] = self.sizes, self.set_of_row, *self.columns
        sizes, set_of_row, *columns = ([column[row] for row in rows] for column in lists)
        part, count = replace(self, columns=columns, sizes=sizes, set_of_row=set_of_row), len(self.sizes)
        for name in ("cells",) if columns else ("cells", "addresses"):
            table = getattr(self, name)
            picked = [table[first + row] for first in range(0, len(table), count) for row in rows]
            setattr(part, name, array("Q", picked))
        return part

    def with_scalars(self, sets: list[tuple[Scalar, ...]], set_of_row: MutableSequence[int]) -> "Bucket":
        bucket = copy.copy(self)
        bucket.scalar_sets, bucket.set_of_row = sets, set_of_row
        return bucket

    def make_uniform(self, row_major: bool) -> list[tuple[Tensor, Tensor]]:
        """Replace tensors by real, dense copies where needed.

        Returns (original, copy) pairs to write back.
        """
        how = self.key.writes, self.key.unlike, row_major
        rows, pairs = zip(*(layout.make_uniform(row, *how) for row in self.rows), strict=True)
        self.columns = [list(column) for column in zip(*rows, strict=True)]
        self.sizes = [tensor.numel() for tensor in self.columns[0]]
        vars(self).pop("addresses", None)
        return [pair for row_pairs in pairs for pair in row_pairs]

    def by_scalars(self) -> list[tuple[list[Tensor], list[Row]]]:
        """Each set of scalars, as fp64 0-d tensors, with its rows."""
        rows: dict[int, list[Row]] = {}
        for index, row in zip(self.set_of_row, self.rows, strict=True):
            rows.setdefault(index, []).append(row)
        return [(self.scalar_tensors(index), rows[index]) for index in rows]

    def scalar_tensors(self, index: int) -> list[Tensor]:
        return [_as_tensor(value, self.device) for value in self.scalar_sets[index]]


@dataclass
class Launch:
    """A bucket's kernel, compiled and ready. Only `run` writes."""

    run: Callable[[], Any]
    kernel: Kernel | None = None
    compilations: int = 0
    # How it runs, where the target has more than one way.
    route: str = ""


class Target:
    """Runs kernels on one kind of device. An instance serves one optimizer, and may cache things for it."""

    name: str
    # Whether `prepare` can do without a bucket's columns.
    takes_addresses = False
    # Whether the update belongs in the model's graph, which `graph_backend` then compiles.
    joins_graphs = False
    # Whether its kernels carry out a bucket's `advance`. If not, the plan advances counts and scalar state.
    advances_scalars = False
    # Whether launches are queued on a device, which each launch and each check in Python then delays.
    queues_launches = False
    # Whether it takes an update with reductions as it is, and not one stage at a time.
    takes_whole_updates = False
    # Whether an element-wise launch reads its bucket's addresses and scalars on each run, and can be reused.
    rereads_buckets = False
    # Whether its launches may be part of a CUDA or NPU graph.
    can_be_recorded = True
    # The target that takes a device over if this one fails there. Without one, only that kernel falls back.
    successor: str | None = None
    # How many threads it takes on the host, if it can choose. None is torch's count.
    threads: int | None = None

    def __init__(self, compiler_config: Any = None) -> None:
        self.compiler_config = compiler_config

    @property
    def is_scanned(self) -> bool:
        """Whether the native scan can make its buckets. They have columns unless it `takes_addresses`."""
        return self.takes_addresses

    def prepare(self, bucket: Bucket) -> Launch:
        """Compile or look up the bucket's kernel. It writes nothing, and may raise."""
        raise NotImplementedError

    def prepare_together(self, buckets: list[Bucket]) -> dict[Bucket, Launch]:
        """Launches for the buckets of one step that can share a graph. The others go through `prepare`."""
        return {}

    def run(self, launches: Sequence[Launch]) -> None:
        """Run all of one step's launches."""
        for launch in launches:
            launch.run()

    def graph_backend(self) -> Any:
        """The `torch.compile` backend for a model on this target."""
        return inductor_backend({})


def is_disabled() -> bool:
    # Each step asks, and `os.environ` raises twice to find that a variable is not set.
    if _getenv is not None and not _getenv(b"COMPILED_OPTIM_DISABLE"):
        return False
    return os.environ.get("COMPILED_OPTIM_DISABLE", "").lower() not in ("", "0", "false", "no", "off")


def summary(error: Exception) -> str:
    """A compiler's error in one line, with the op that it was working on. torchair appends a traceback."""
    text = re.split(r"While executing %|Traceback \(most recent", str(error))[0]
    op = re.search(r"While executing %.*?target=(?:torch\.ops\.)?([\w.]+)", str(error))
    place = f" in {op[1]}" if op and op[1] not in text[:200] else ""
    return textwrap.shorten(f"{type(error).__name__}{place}: {text}", 300)


def warn_of_failed_check(error: TargetError, remedy: str) -> None:
    category = MismatchWarning if isinstance(error, MismatchError) else FallbackWarning
    warnings.warn(f"{remedy}: {error}", category, stacklevel=3)


def is_mismatch(problem: BaseException | None) -> bool:
    """Whether an error or a warning is about a wrong result, also where it has been wrapped in another."""
    if problem is None:
        return False
    is_typed = isinstance(problem, MismatchError | MismatchWarning)
    return is_typed or is_mismatch(problem.__cause__ or problem.__context__)


def flat(tensor: Tensor) -> Tensor:
    """A bucket's tensor as a 1-D view in memory order."""
    return tensor if tensor.stride() == (1,) else tensor.as_strided((tensor.numel(),), (1,))


def stack_addresses(stack: Tensor) -> "array[int]":
    """The address of each entry of a contiguous stack. The result is shared, and must not be changed."""
    return _evenly_spaced(stack.data_ptr(), stack.nbytes, stack.shape[0])


@lru_cache(64)  # The allocator gives a step's stacks the memory that they had in the step before.
def _evenly_spaced(first: int, length: int, count: int) -> "array[int]":
    return array("Q", range(first, first + length, length // count))


def _addresses(columns: Sequence[list[Tensor]]) -> "array[int]":
    addresses = array("Q")
    for column in columns:
        addresses.fromlist(list(map(Tensor.data_ptr, column)))
    return addresses


def _as_tensor(value: Scalar, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device, torch.float64)
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")
