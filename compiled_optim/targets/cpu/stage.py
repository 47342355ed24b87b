"""The `cpu` target's kernel for a stage: it walks rows, broadcasts to them, and reduces along or across."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from compiled_optim.ir.kernel import Kernel, KernelKey
from compiled_optim.ir.stages import Extent, Grid, Reduction
from compiled_optim.targets.cpu.source import Printer, code_block, type_of

# A lane sums at most a few hundred terms in a tile, and tiles are added up in fp64.
_TILE_COLUMNS = 4096
_TILE_ROWS = 128


class Tiling(NamedTuple):
    """As in stage.h."""

    matrices: int
    rows: int
    columns: int
    tile_matrices: int
    tile_rows: int
    tile_columns: int
    row_tiles: int
    column_tiles: int

    @classmethod
    def of(cls, grid: Grid) -> "Tiling":
        rows, columns = min(grid.rows, _TILE_ROWS), min(grid.columns, _TILE_COLUMNS)
        matrices = min(grid.matrices, max(1, _TILE_COLUMNS // (rows * columns))) if rows == grid.rows else 1
        return cls(*grid, matrices, rows, columns, -(-grid.rows // rows), -(-grid.columns // columns))

    def partial(self, reduction: Reduction, tensors: int, dtype: torch.dtype) -> Tensor:
        """Room for what the tiles find, laid out as a stack of grids."""
        if reduction.extent is Extent.COLUMN:
            shape = tensors, self.matrices, self.row_tiles, self.columns
            return torch.full(shape, reduction.identity, dtype=dtype, device="cpu")
        return torch.empty(tensors, self.matrices, self.rows, self.column_tiles, dtype=dtype, device="cpu")


class StagePrinter(Printer):
    """The table has the kernel's operands, and then each reduction's partial results."""

    header = "stage.h"
    signature = "void update(const double* sets, int set, Row tensors, const Tiling& grid, const Tile& tile)"

    def __init__(self, key: KernelKey, kernel: Kernel) -> None:
        super().__init__(kernel)
        extents = dict(enumerate(key.broadcast, len(key.dtypes) - len(key.broadcast)))
        self._extents = [extents.get(index, Extent.ELEMENT) for index in kernel.operands]
        self._walked = {
            k: n for k, n in self._walked.items() if self._extents[k] in (Extent.ELEMENT, Extent.COLUMN)
        }
        pairs = zip(key.reductions, kernel.result_nodes, strict=True)
        self._reductions = dict(enumerate(pairs, len(self._operands)))
        self._paired = False

    def _lines(self) -> list[str]:
        lines = [
            "const int64_t length = tile.last_column - tile.first_column, matrix = line / grid.rows;",
            "const int64_t begin = line * grid.columns + tile.first_column, end = begin + length;",
        ]
        for k, node in enumerate(self._operands):
            own, extent = type_of(node), self._extents[k]
            if extent in (Extent.TENSOR, Extent.ROW):
                value = f"(({own.memory}*)tensors[{k}])[{'line' if extent is Extent.ROW else 0}]"
                lines.append(f"const {own.register} b{k} = splat<{own.register}>({value});")
            elif k in self._walked:
                lines.append(_operand(k, node, "matrix" if extent is Extent.COLUMN else "line"))
        before, after, last = [], [], []
        for k, (reduction, node) in self._reductions.items():
            own = type_of(node)
            if reduction.extent is Extent.COLUMN:
                lines.append(_operand(k, node, "(matrix * grid.row_tiles + tile.row_tile)"))
                before.append(f"{own.memory}* __restrict t{k} = is_tail ? o{k}.padded() : o{k}.data;")
                after.append(f"if (is_tail) o{k}.write_back();")
            else:
                identity = f"{own.memory}({'0' if reduction.op == 'sum' else '-__builtin_inf()'})"
                lines.append(f"{own.register} a{k} = splat<{own.register}>({identity});")
                place = f"(({own.memory}*)tensors[{k}])[line * grid.column_tiles + tile.column_tile]"
                last.append(f"{place} = {reduction.op}_of(a{k});")
        lines += [*self._piece(before, after), *last]
        return code_block("for (int64_t line = tile.first_line; line < tile.last_line; ++line)", lines)

    def _load(self, k: int, node: Node, part: str) -> str:
        return f"b{k}" if self._extents[k] in (Extent.TENSOR, Extent.ROW) else super()._load(k, node, part)

    def _results(self, part: str, names: dict[Node, str]) -> list[str]:
        lines = []
        for k, (reduction, node) in self._reductions.items():
            joined = "{0} + {1}" if reduction.op == "sum" else "maximum({0}, {1})"
            if reduction.extent is Extent.COLUMN:
                place = f"t{k} + i + {part} * LANES"
                lines.append(
                    f"store({place}, {joined.format(type_of(node).load.format(place), names[node])});"
                )
            elif reduction.op == "sum":  # Spare lanes repeat an element, which only a sum must leave out.
                is_live = f"lane_numbers() + {part} * LANES < live"
                lines.append(f"a{k} += select({is_live}, {names[node]}, {type_of(node).register}{{}});")
            else:
                lines.append(f"a{k} = maximum(a{k}, {names[node]});")
        return lines


def _operand(k: int, node: Node, line: str) -> str:
    start = f"{line} * grid.columns + tile.first_column"
    return f"Operand<{type_of(node).memory}> o{k}(tensors[{k}], {start}, {start} + length);"
