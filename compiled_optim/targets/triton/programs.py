"""The compiled functions of an element-wise update, and their launches for given tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from compiled_optim.ir.kernel import Advance, KernelKey
from compiled_optim.passes.build import build_kernel
from compiled_optim.targets.base import Bucket
from compiled_optim.targets.triton.runtime import Function, Queue, load_source
from compiled_optim.targets.triton.source import BLOCK, LANES, print_update, threads_for
from compiled_optim.targets.triton.tables import Tables

_I32, _I64 = torch.int32, torch.int64


class UpdateProgram:
    """An element-wise update as two launches: its prologue, and its body."""

    def __init__(self, key: KernelKey, advance: Advance | None) -> None:
        self.kernel, self.source = build_kernel(key), print_update(key, advance)
        code = load_source(self.source)
        self._prologue = Function(code.prologue, LANES, _I64, 2, _I64, _I64)
        self._body = Function(code.body, threads_for(self.kernel), _I64, 2, _I32, _I64)
        self._slots = len(self.kernel.coefficient_nodes)

    def bind(self, queue: Queue, tables: Tables, bucket: Bucket) -> Callable[[], None]:
        rows, held = len(bucket.sizes), list[Any]()
        table, row_of_block, blocks = tables.rows(
            queue, BLOCK, bucket.sizes, bucket.set_of_row, bucket.addresses, bucket.cells
        )
        scalars = tables.scalars(queue, bucket.scalar_sets, held)
        work = queue.empty(rows * self._slots, _I64)
        launches = [
            self._prologue.bind(queue, -(-rows // LANES), table, rows, scalars, work),
            self._body.bind(queue, blocks, table, rows, row_of_block, work),
        ]
        return functools.partial(queue.launch, launches, held)
