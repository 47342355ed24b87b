"""How a sequence of stages divides tensors among programs, and where it keeps its values meanwhile."""

from array import array
from collections.abc import Hashable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from compiled_optim.ir.stages import Extent, Grid
from compiled_optim.passes.kernel.stage_formula import Stage, Stages
from compiled_optim.targets.base import TargetError
from compiled_optim.targets.reductions import require_whole_blocks
from compiled_optim.targets.triton.source import BLOCK, THREADS

# A tile of a stage that reduces to rows or columns. It is tall, to leave few partial sums of columns.
HEIGHT, WIDTH = 32, BLOCK // 32
# Matrices of at most this many elements take a lane each, and no tiles.
SMALL_MATRIX = 64
_LONGEST_SIDE = 2**31 - 16 * BLOCK


def is_tiled(stages: Stages, stage: Stage) -> bool:
    return any(
        op != "store" and stages.values[value].extent is not Extent.TENSOR for op, value in stage.results
    )


def span_of(stages: Stages, stage: Stage) -> int:
    """The elements per program of a stage without tiles. Pure reductions take more, for fewer partials."""
    return 8 * BLOCK if stages.only_reduces(stage) else BLOCK


def fields_of(stages: Stages) -> list[Hashable]:
    """The columns of a layout's table. Places in the workspace are counted in 8 bytes."""
    fields: list[Hashable] = [
        *Grid._fields,
        *(("value", v) for v in range(stages.operand_count, len(stages.values))),
    ]
    for index, stage in enumerate(stages.stages):
        fields += [("first", index), ("programs", index), ("first finisher", index)]
        fields += [("partials", value) for op, value in stage.results if op != "store"]
    return fields


class Layout(NamedTuple):
    table: bytes
    # Each program's row, for all launches. For each stage, where its body's and its finishers' start and end.
    row_of_program: bytes
    bodies: list[range]
    finishers: list[range]
    workspace: int


def _up(size: int, unit: int) -> int:
    return -(-size // unit)


def _division(stages: Stages, stage: Stage, tensor: Grid) -> tuple[int, dict[Extent, int]]:
    """A stage's programs for one tensor, and the partial results that they leave for each extent."""
    matrices, rows, columns = tensor.shape_of(stage.domain)
    if not is_tiled(stages, stage):
        return (programs := _up(matrices * rows * columns, span_of(stages, stage))), {Extent.TENSOR: programs}
    if rows * columns <= SMALL_MATRIX and not stage.key.blocked:
        return (programs := _up(matrices, THREADS)), {Extent.TENSOR: programs}
    if stage.domain is Extent.ROW:
        rows, columns = 1, rows
    strips, column_tiles = matrices * _up(rows, HEIGHT), _up(columns, WIDTH)
    partials = dict.fromkeys((Extent.TENSOR, Extent.MATRIX), strips * column_tiles)
    return strips * column_tiles, {
        **partials,
        Extent.ROW: matrices * rows * column_tiles,
        Extent.COLUMN: strips * columns,
    }


def lay_out(stages: Stages, grids: Sequence[Grid], coefficients: int) -> Layout:
    """The workspace starts with each row's coefficients. All stages use the same room for partial results."""
    require_whole_blocks(stages, grids)
    if any(map(stages.walks_rows, stages.stages)) and max(max(grid[1:]) for grid in grids) > _LONGEST_SIDE:
        raise TargetError("a matrix has 2**31 rows or columns")
    columns: dict[Hashable, Sequence[int]] = dict(zip(Grid._fields, zip(*grids, strict=True), strict=True))

    def place(field: Hashable, value: int, counts: list[int], start: int) -> int:
        words = [2 * _up(count * stages.values[value].dtype.itemsize, 16) for count in counts]
        *columns[field], end = accumulate(words, initial=start)
        return end

    values_end = workspace = 2 * _up(len(grids) * coefficients, 2)
    for value in range(stages.operand_count, len(stages.values)):
        counts = [grid.count_of(stages.values[value].extent) for grid in grids]
        values_end = workspace = place(("value", value), value, counts, values_end)
    rows, bodies, finishers = array("i"), list[range](), list[range]()
    for index, stage in enumerate(stages.stages):
        known = {grid: _division(stages, stage, grid) for grid in set(grids)}
        programs, finishing, end = [known[grid][0] for grid in grids], [0] * len(grids), values_end
        for value in (value for op, value in stage.results if op != "store"):
            extent = stages.values[value].extent
            counts = [known[grid][1].get(extent, 0) for grid in grids]
            if stages.is_joined:  # All rows' partial results are in one place.
                counts = [*[0] * (len(grids) - 1), sum(counts)]
            end = place(("partials", value), value, counts, end)
            for row, grid in enumerate(grids if extent is not Extent.TENSOR else ()):
                finishing[row] = max(finishing[row], _up(grid.count_of(extent), WIDTH) if counts[row] else 0)
        workspace, columns["programs", index] = (
            max(workspace, end),
            [sum(programs)] * len(grids) if stages.is_joined else programs,
        )
        for field, counts, spans in (("first", programs, bodies), ("first finisher", finishing, finishers)):
            *columns[field, index], total = accumulate(counts, initial=0)
            spans.append(range(len(rows), len(rows) + total))
            for row, count in enumerate(counts):
                rows += array("i", [row]) * count
    table = array("q", chain(*map(columns.__getitem__, fields_of(stages))))
    return Layout(table.tobytes(), rows.tobytes(), bodies, finishers, workspace)
