"""The compiled functions of an update or of a norm, and their launches for given tensors."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.kernel import Advance, KernelKey, Scalar
from compiled_optim.ir.layout import LARGEST_OFFSET, refuse_freed
from compiled_optim.ir.ops import FLOATS
from compiled_optim.passes.build import build_kernel, build_scalar_graph
from compiled_optim.targets.base import Bucket
from compiled_optim.targets.triton.runtime import Function, Queue, load_source
from compiled_optim.targets.triton.source import BLOCK, LANES, NORM_BLOCK, THREADS, print_norm, print_update
from compiled_optim.targets.triton.tables import Tables

_I32, _I64, _F64 = torch.int32, torch.int64, torch.float64


class UpdateProgram:
    """Two launches, or four with scaled state, whose first two find each tensor's amax."""

    def __init__(self, key: KernelKey, advance: Advance | None) -> None:
        self.kernel, self.source = build_kernel(key), print_update(key, advance)
        keys = {"measure_": advance.measure, "": key} if advance and advance.measure else {"": key}
        code = vars(load_source(self.source))
        self._passes = [
            (
                Function(code[f"{prefix}prologue"], LANES, _I64, 2, _I64, _I64, _I32),
                Function(code[f"{prefix}body"], THREADS, _I64, 2, _I32, _I64, _I32),
            )
            for prefix in keys
        ]
        self._slots = max(len(build_kernel(own).coefficient_nodes) for own in keys.values())
        self._amax = max(own.amax for own in keys.values())

    def bind(self, queue: Queue, tables: Tables, bucket: Bucket) -> Callable[[], Tensor | None]:
        rows, held = len(bucket.sizes), list[Any]()
        table, row_of_block, blocks = tables.rows(
            queue, BLOCK, bucket.sizes, bucket.set_of_row, bucket.addresses, bucket.cells
        )
        scalars = tables.scalars(queue, bucket.scalar_sets, held)
        work = queue.empty(rows * self._slots, _I64)
        amax = queue.empty(rows * self._amax, _I32) if self._amax else row_of_block
        launches = []
        for prologue, body in self._passes:
            launches.append(prologue.bind(queue, -(-rows // LANES), table, rows, scalars, work, amax))
            launches.append(body.bind(queue, blocks, table, rows, row_of_block, work, amax))

        def run() -> Tensor | None:
            with queue:
                for launch in launches:
                    launch()
            held.clear()  # Only now may the allocator have them back.
            return amax.view(torch.float32).view(rows, -1) if bucket.key.amax else None

        return run


class NormProgram:
    """Two launches: the L2 norm of tensors, then `finish(norm, *scalars)` stored in one-element tensors."""

    def __init__(self, finish: Callable[..., Any], scalars: int, outputs: tuple[torch.dtype, ...]) -> None:
        code = load_source(print_norm(build_scalar_graph(finish, (_F64,) * (1 + scalars))))
        self._squares = Function(code.squares, THREADS, _I64, 2, _I32, _F64)
        self._finish = Function(code.finish, THREADS, _F64, 2, _I64, *outputs)

    def run(
        self, queue: Queue, tables: Tables, rows: "NormRows", scalars: Sequence[Scalar], outputs: list[Tensor]
    ) -> None:
        held: list[Any] = []
        table, row_of_block, blocks = tables.rows(queue, NORM_BLOCK, rows.sizes, rows.kinds, rows.addresses)
        partial = queue.empty(blocks, _F64)
        squares = self._squares.bind(queue, blocks, table, len(rows.sizes), row_of_block, partial)
        finish = self._finish.bind(
            queue, 1, partial, blocks, tables.scalars(queue, [scalars], held), *outputs
        )
        squares()
        finish()


class NormRows:
    """The sizes and dtypes of dense tensors, and their latest addresses."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.sizes = array("q", map(Tensor.numel, tensors))
        self.kinds = array("q", [FLOATS.index(tensor.dtype) for tensor in tensors])
        self.addresses = array("Q")

    def locate(self, tensors: Sequence[Tensor]) -> "NormRows":
        self.addresses = array("Q", list(map(Tensor.data_ptr, tensors)))
        if min(self.addresses) < LARGEST_OFFSET:
            refuse_freed(tensors, self.addresses)
        return self
