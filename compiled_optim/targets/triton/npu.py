"""The `triton` target on an Ascend NPU, through triton-ascend: one launch for each kernel or stage.

That compiler has no fp64 and wants a program per vector core. So the coefficients arrive in fp32, and each
program loops over all tensors and takes every `cores`-th block.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir import whole_ops
from compiled_optim.ir.kernel import Kernel, KernelKey
from compiled_optim.ir.stages import Extent, Result
from compiled_optim.passes.analysis.nodes import dtype_of
from compiled_optim.passes.build import build_kernel
from compiled_optim.passes.kernel.stage_formula import Stage, Stages, stages_of
from compiled_optim.targets.ascend import bridge
from compiled_optim.targets.ascend.device import on_device
from compiled_optim.targets.base import Bucket, Launch, Target, TargetError
from compiled_optim.targets.coefficients import coefficient_table, table_width, upload
from compiled_optim.targets.trial import NPU_OUTLIERS, SIZE, Trial
from compiled_optim.targets.triton import tables
from compiled_optim.targets.triton.expressions import (
    Printer,
    block,
    function,
    joined,
    module,
    reduced,
    type_of,
)
from compiled_optim.targets.triton.runtime import module_from

# Larger blocks overflow a core's buffer, and the compiler then stops overlapping copies with arithmetic.
BLOCK = 2048
_ROWS = BLOCK // whole_ops.BLOCK
_TILE = [_ROWS, whole_ops.BLOCK]


class NpuTritonTarget(Target):
    name = "triton"
    successor = "ascend"
    can_be_recorded = False  # Each step uploads its tables.

    def prepare(self, bucket: Bucket) -> Launch:
        if any(bridge.private_format(tensor) is not None for column in bucket.columns for tensor in column):
            raise TargetError("a tensor has a private format, which a Triton kernel cannot read")
        key, stages = bucket.key, stages_of(bucket.key)
        if stages and not _reduces_whole_tensors(stages):
            raise TargetError("on an NPU it has kernels only for reductions over whole tensors")
        trial = Trial((_bind, key), bucket.device, f"the triton kernel for {key}", NPU_OUTLIERS)
        is_new = trial.is_new
        trial.check(key, _bind, [slice(0, BLOCK + SIZE)])
        kernel = build_kernel(stages.stages[0].key if stages else key)
        return Launch(_bind(bucket), kernel, int(is_new), "triton-ascend")


def _reduces_whole_tensors(stages: Stages) -> bool:
    return stages.is_flat and all(op != "store" for stage in stages.stages for op, _ in stage.results)


class _TilePrinter(Printer):
    """Computes on a tile with one block of int8 state in each row, and keeps a block's values in a column.

    Huawei's compiler cannot flatten a broadcast, and turns an index with a division into a scalar loop.
    """

    def _load(self, pointer: str, live: str | None, is_blocked: bool) -> str:
        if is_blocked:
            return f"tl.load({pointer}, live_rows)[:, None]"
        return f"tl.reshape(tl.load({pointer}, {live}), {_TILE})"

    def _block_max(self, value: str, live: str | None, lanes: int) -> str:
        return f"tl.max(tl.where(live_tile, {value}, 0.0), 1)[:, None]"

    def _store(self, pointer: str, value: str, live: str | None) -> None:
        super()._store(pointer, f"tl.reshape(tl.broadcast_to({value}, {_TILE}), [{BLOCK}])", live)

    def _store_blocks(self, pointer: str, value: str, at: str, live: str | None, lanes: int) -> None:
        super()._store(pointer, f"tl.reshape({value}, [{_ROWS}])", "live_rows")


def _entry(column: int) -> str:
    """Of the tensor `index`, in a table as tables.py lays it out."""
    return f"tl.load(table + {column} * rows + index)"


def print_update(kernel: Kernel, results: tuple[Result, ...]) -> str:
    """Each core leaves its part of each tensor's `results` in `partials`."""
    if any(dtype_of(node) == torch.float64 for node in kernel.body.graph.nodes):
        raise TargetError("an NPU's vector cores have no fp64")
    is_tiled = bool(kernel.blocked_nodes)
    printer = (_TilePrinter if is_tiled else Printer)(for_npu=True)
    shape, lane, live = (_TILE, "tile", "live_tile") if is_tiled else ([BLOCK], "lane", "live")
    printer.lines += [f"slots = coefficients + {_entry(tables.TAG)} * {table_width(kernel)}"]
    masks = [" != 0" * (dtype_of(node) == torch.bool) for node in kernel.coefficient_nodes]
    printer.define_scalars(kernel, [f"tl.load(slots + {slot}){mask}" for slot, mask in enumerate(masks)])
    firsts = [
        printer.let(type_of(node).pointer(_entry(tables.ADDRESSES + column)))
        for column, node in zip(kernel.operands, kernel.operand_nodes, strict=True)
    ]
    printer.lines += [f"size = {_entry(tables.SIZE)}", f"blocks = tl.cdiv(size, {BLOCK}).to(tl.int32)"]
    # Each tensor starts on the core after the last one's end, so that small tensors spread over all cores.
    printer.lines += [f"lead = (core + cores - {_entry(tables.FIRST_BLOCK)}.to(tl.int32) % cores) % cores"]
    totals = [printer.let(f"tl.full({shape}, float('{r.identity}'), tl.float32)") for r in results]
    tensor = printer.take()

    printer.lines += [f"start = tl.cast(done, tl.int64) * {BLOCK}", f"lane = tl.arange(0, {BLOCK})"]
    printer.lines += [f"count = tl.minimum(size - start, {BLOCK}).to(tl.int32)", "live = lane < count"]
    if is_tiled:
        printer.lines += [f"tile = tl.reshape(lane, {_TILE})", "live_tile = tile < count"]
        printer.lines += [f"tile_row = tl.arange(0, {_ROWS})"]
        printer.lines += [f"live_rows = tile_row < tl.cdiv(count, {whole_ops.BLOCK})"]
    places = [
        f"{first} + start // {whole_ops.BLOCK} + tile_row"
        if node in kernel.blocked_nodes
        else f"{first} + start + lane"
        for node, first in zip(kernel.operand_nodes, firsts, strict=True)
    ]
    printer.update_lanes(kernel, places, f"start.to(tl.int32) + {lane}", "live", BLOCK)
    for result, total, node in zip(results, totals, kernel.result_nodes, strict=True):
        terms = f"tl.where({live}, {printer.names[node]}, float('{result.identity}'))"
        printer.lines.append(f"{total} = {joined(result, total, terms)}")

    tensor += block("for done in range(lead, blocks, cores)", printer.take())
    for k, (result, total) in enumerate(zip(results, totals, strict=True)):
        found = reduced(result, f"tl.reshape({total}, [{BLOCK}])", 0)
        tensor.append(f"tl.store(partials + ({k} * rows + index) * cores + core, {found})")
    lines = ["core, cores = tl.program_id(0), tl.num_programs(0)", *block("for index in range(rows)", tensor)]
    return module(function("update", ("table", "rows", "coefficients", "partials"), lines))


@functools.cache
def _function(kernel: Kernel, results: tuple[Result, ...]) -> Any:
    return module_from(print_update(kernel, results)).update


@functools.cache
def _cores(device: torch.device) -> int:
    try:
        driver = importlib.import_module("triton.runtime").driver.active
        return driver.utils.get_device_properties(device.index)["num_vectorcore"]
    except Exception as error:  # It is missing, or is a Triton for GPUs.
        raise TargetError(f"on an NPU the triton target needs triton-ascend: {error!r}") from error


def _bind(bucket: Bucket) -> Callable[[], Any]:
    if (stages := stages_of(bucket.key)) is None:
        return _bind_kernel(bucket)
    rows, internal = len(bucket.sizes), stages.values[stages.operand_count :]
    columns = [
        *bucket.columns,
        *(list(torch.empty(rows, dtype=v.dtype, device=bucket.device)) for v in internal),
    ]

    def run() -> None:
        # A stage's coefficients depend on the reductions before it, so each is bound in its turn.
        for stage in stages.stages:
            numbers = [[number.reshape(()) for number in columns[value]] for value in stage.numbers]
            sets = [
                (*bucket.scalar_sets[index], *row_numbers)
                for index, *row_numbers in zip(bucket.set_of_row, *numbers, strict=True)
            ]
            sizes = [grid.count_of(stage.domain) for grid in bucket.grids]
            operands = [columns[value] for value in stage.operands]
            part = Bucket(stage_key(stages, stage), bucket.device, operands, sizes, sets, list(range(rows)))
            for (op, value), partials in zip(stage.results, _bind_kernel(part, stage.results)(), strict=True):
                found = partials.sum(1) if op == "sum" else partials.amax(1)
                torch._foreach_copy_([number.reshape(()) for number in columns[value]], found.unbind())

    return run


def stage_key(stages: Stages, stage: Stage) -> KernelKey:
    """The key to build for a stage. One on per-tensor numbers gets a key that avoids fp64."""
    return stages.broadcasting_key(stage) if stage.domain is Extent.TENSOR else stage.key


def _bind_kernel(bucket: Bucket, results: tuple[Result, ...] = ()) -> Callable[[], Tensor]:
    kernel, device, cores = build_kernel(bucket.key), bucket.device, _cores(bucket.device)
    update, rows = _function(kernel, results), len(bucket.sizes)
    table = upload(tables.table_of(BLOCK, bucket.sizes, bucket.set_of_row, bucket.addresses), device)
    coefficients = coefficient_table(kernel, bucket.scalar_sets, device, avoids_fp64=True)
    partials = coefficients.new_empty(len(results), rows, cores)

    def run() -> Tensor:
        with on_device(device):  # Triton launches there, and on that device's stream.
            update[(cores,)](table, rows, coefficients, partials if results else coefficients)
        return partials

    return run
