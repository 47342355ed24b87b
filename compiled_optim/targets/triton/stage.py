"""The `triton` target's kernel for a stage: a program for each tile of each tensor.

Each tile stores partial results of its own, which torch then adds up. No atomic add is used, so a sum is the
same on every run.
"""

from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from compiled_optim.ir import whole_ops
from compiled_optim.ir.kernel import Kernel, KernelKey
from compiled_optim.ir.stages import Extent
from compiled_optim.passes.analysis.nodes import value_of
from compiled_optim.passes.build import build_kernel
from compiled_optim.targets.base import Bucket, stack_addresses
from compiled_optim.targets.reductions import finished, require_whole_blocks
from compiled_optim.targets.triton.expressions import Printer, function, module, type_of
from compiled_optim.targets.triton.runtime import Function, Queue, load_source
from compiled_optim.targets.triton.source import BLOCK, LANES, THREADS, load_coefficients, print_prologue
from compiled_optim.targets.triton.tables import ADDRESSES, SIZE, Tables

_I64 = torch.int64

# The table's `SIZE` is the length of a row. A line is a row, counted through all matrices.
_FIND_TILE = """\
index = tl.program_id(0) // tiles
tile = (tl.program_id(0) % tiles).to(tl.int64)
row = table + index
columns = tl.load(row + {size} * rows)
column_tiles = (columns + {width} - 1) // {width}
strip = tile // column_tiles
row_tiles = (height + {height} - 1) // {height}
matrix, top, left = strip // row_tiles, strip % row_tiles * {height}, tile % column_tiles * {width}
lane = tl.arange(0, {height} * {width})
down, column = top + lane // {width}, left + lane % {width}
live = (down < height) & (column < columns)
line = matrix * height + down
at = line * columns + column"""
_PLACES = {
    Extent.ELEMENT: "at",
    Extent.ROW: "line",
    Extent.COLUMN: "matrix * columns + column",
    Extent.TENSOR: "lane * 0",
}


def _tile(key: KernelKey) -> tuple[int, int]:
    """Its height and width. Columns are summed over few rows at a time, so their tiles must be tall."""
    extents = {*key.broadcast, *(reduction.extent for reduction in key.reductions)}
    return (1, BLOCK) if extents == {Extent.TENSOR} else (32, BLOCK // 32)


def print_stage(key: KernelKey, kernel: Kernel) -> str:
    printer, (height, width) = Printer(), _tile(key)
    printer.lines += _FIND_TILE.format(size=SIZE, height=height, width=width).splitlines()
    load_coefficients(printer, kernel)
    extents, places = dict(enumerate(key.broadcast, len(key.dtypes) - len(key.broadcast))), []
    for column, node in zip(kernel.operands, kernel.operand_nodes, strict=True):
        place = (
            f"at // {whole_ops.BLOCK}"
            if column in key.blocked
            else _PLACES[extents.get(column, Extent.ELEMENT)]
        )
        places.append(f"{type_of(node).pointer(f'tl.load(row + {ADDRESSES + column} * rows)')} + {place}")
    printer.update_lanes(kernel, places, "at.to(tl.int32)", "live", BLOCK)
    results = zip(key.reductions, kernel.result_nodes, strict=True)
    for column, (reduction, node) in enumerate(results, len(key.dtypes)):
        first = type_of(node).pointer(f"tl.load(row + {ADDRESSES + column} * rows)")
        masked = f"tl.where(live, {printer.names[node]}, float('{reduction.identity}'))"
        values = printer.let(
            masked if reduction.extent is Extent.TENSOR else f"tl.reshape({masked}, [{height}, {width}])"
        )
        axis = int(reduction.extent is Extent.ROW)
        result = f"tl.sum({values}, {axis})" if reduction.op == "sum" else f"largest({values}, {axis})"
        if reduction.extent is Extent.TENSOR:
            printer.lines.append(f"tl.store({first} + tile, {result})")
        elif reduction.extent is Extent.ROW:
            own = printer.let(f"top + tl.arange(0, {height})")
            place = f"(matrix * height + {own}) * column_tiles + tile % column_tiles"
            printer.lines.append(f"tl.store({first} + {place}, {result}, {own} < height)")
        else:
            own = printer.let(f"left + tl.arange(0, {width})")
            printer.lines.append(f"tl.store({first} + strip * columns + {own}, {result}, {own} < columns)")
    body = function("body", ("table", "rows", "work", "height", "tiles"), printer.lines)
    return module(print_prologue("prologue", key, None, key), body)


class StageProgram:
    """Two launches, and a torch op for each reduction."""

    def __init__(self, key: KernelKey, advance: None) -> None:
        self.kernel = build_kernel(key)
        code = load_source(print_stage(key, self.kernel))
        self._prologue = Function(code.prologue, LANES, _I64, 2, _I64, _I64, _I64)
        self._body = Function(code.body, THREADS, _I64, 2, _I64, 2, 2)

    def bind(self, queue: Queue, tables: Tables, bucket: Bucket) -> Callable[[], list[Tensor]]:
        require_whole_blocks(bucket)
        assert bucket.grid is not None
        key, rows, (matrices, height, columns) = bucket.key, len(bucket.sizes), bucket.grid
        if _tile(key)[0] == 1:
            matrices, height, columns = 1, 1, matrices * height * columns
        row_tiles, column_tiles = (
            -(-size // own) for size, own in zip((height, columns), _tile(key), strict=True)
        )
        shapes = {
            Extent.TENSOR: (matrices, row_tiles, column_tiles),
            Extent.ROW: (matrices, height, column_tiles),
            Extent.COLUMN: (matrices, row_tiles, columns),
        }
        partials = [
            torch.empty(rows, *shapes[reduction.extent], dtype=value_of(node).dtype, device=queue.device)
            for reduction, node in zip(key.reductions, self.kernel.result_nodes, strict=True)
        ]
        addresses, held = (bucket.addresses, stack_addresses([*bucket.broadcast, *partials])), list[object]()
        table, _, _ = tables.rows(queue, columns, array("q", [columns]) * rows, bucket.set_of_row, *addresses)
        scalars = tables.scalars(queue, bucket.scalar_sets, held)
        work, tiles = (
            queue.empty(rows * len(self.kernel.coefficient_nodes), _I64),
            matrices * row_tiles * column_tiles,
        )
        prologue = self._prologue.bind(queue, -(-rows // LANES), table, rows, scalars, work, work)
        body = self._body.bind(queue, rows * tiles, table, rows, work, height, tiles)

        def run() -> list[Tensor]:
            with queue:
                prologue()
                body()
            held.clear()  # Only now may the allocator have them back.
            return finished(key, partials)

        return run
