"""The `inductor` target: one graph per kind, with a fixed number of slots for tensors of any length.

Unused slots get scratch tensors, so neither shapes nor missing gradients lead to another graph.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from compiled_optim._torch.inductor import compile_aten_graph
from compiled_optim._torch.tracing import FakeTensorMode, ShapeEnv, isolated, make_fx, symbolic_size
from compiled_optim.ir.kernel import Kernel, KernelKey, Row, positions, positions_if
from compiled_optim.ir.ops import keep_rounding
from compiled_optim.ir.stages import Extent, Grid
from compiled_optim.passes.analysis.nodes import op_name, value_of
from compiled_optim.passes.build import build_kernel
from compiled_optim.passes.kernel.stage_formula import Stages, stages_of
from compiled_optim.targets.base import Bucket, Launch, Target, flat
from compiled_optim.targets.coefficients import coefficient_table, table_dtype, table_width
from compiled_optim.targets.reductions import Chained, bodies_of, chained, on_grid, update_of
from compiled_optim.targets.trial import NPU_OUTLIERS, Trial

# Few enough for the arguments of one CUDA kernel, and for a compile of seconds.
SLOTS = 16
# Inductor indexes with 32 bits when the example sizes allow it, so longer tensors are cut.
_LONGEST = 1 << 30
_EXAMPLE_LENGTH = 1 << 20
# Inductor turns a run of these over a list into a single launch.
_FOREACH = (
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "abs",
    "sign",
    "sqrt",
    "reciprocal",
    "maximum",
    "minimum",
    "copy_",
)
# Inductor writes an expression of some 30 ops to a temporary, with a separate launch for each tensor.
_NO_TEMPORARIES = {f"realize_{limit}_threshold": 1000 for limit in ("opcount", "reads", "acc_reads")}
# The types of device on which a kernel has no first-use check.
_UNCHECKED = ("cpu",)

_programs: dict[tuple[KernelKey, torch.device, Any], Callable[..., Any]] = {}


class InductorTarget(Target):
    name = "inductor"

    def prepare(self, bucket: Bucket) -> Launch:
        if bucket.device.type in _UNCHECKED:
            return self._launch(bucket)
        # On a device Inductor generates Triton, so it may share the fault that made the triton target fail.
        key, known = bucket.key, len(_programs)
        trial = Trial((InductorTarget, key), bucket.device, f"the inductor kernel for {key}", NPU_OUTLIERS)
        trial.check(key, lambda scratch: self._launch(scratch).run)
        launch = self._launch(bucket)
        launch.compilations = len(_programs) - known
        return launch

    def _launch(self, bucket: Bucket) -> Launch:
        if stages := stages_of(bucket.key):
            kernels = tuple([build_kernel(stages.broadcasting_key(stage)) for stage in stages.stages])
            return _by_shape(chained(stages, kernels), bucket)
        kernel = build_kernel(bucket.key)
        if bucket.key.blocked:
            return _by_shape(kernel, bucket)
        key = (bucket.key, bucket.device, SLOTS)
        is_new = key not in _programs
        if is_new:
            _programs[key] = _compile(kernel, bucket.device)
        program = _programs[key]

        rows: list[Any] = []
        scalars = []
        for row, chosen, size in zip(bucket.rows, bucket.set_of_row, bucket.sizes, strict=True):
            views = [flat(row[index]) for index in kernel.operands]
            pieces = (
                [views] if size <= _LONGEST else list(zip(*(v.split(_LONGEST) for v in views), strict=True))
            )
            rows += pieces
            scalars += [bucket.scalar_sets[chosen]] * len(pieces)
        spare = -len(rows) % SLOTS
        # Eight elements apiece keep each scratch tensor aligned.
        scratch = [torch.zeros(spare, 8, dtype=view.dtype, device=bucket.device) for view in rows[0]]
        rows += zip(*scratch, strict=True)
        table = coefficient_table(kernel, scalars + scalars[-1:] * spare, bucket.device)

        def run() -> None:
            for start in range(0, len(rows), SLOTS):
                program(
                    table[start : start + SLOTS], *(t for row in rows[start : start + SLOTS] for t in row)
                )

        return Launch(run, kernel, int(is_new))


def _by_shape(kernel: Kernel | Chained, bucket: Bucket) -> Launch:
    """A launch for stages or int8 blocks: one graph call per tensor. With blocks, each shape has a graph."""
    key, known, calls = bucket.key, len(_programs), []
    table = coefficient_table(kernel, bucket.scalar_sets, bucket.device).unbind()
    dtypes = [value_of(node).dtype for node in kernel.coefficient_nodes]

    def update(coefficients: torch.Tensor, *row: torch.Tensor) -> Row:
        values = [coefficients[index].to(dtype) for index, dtype in enumerate(dtypes)]
        update_of(kernel)(
            *values, *(row[k] for k in kernel.operands), *positions_if(kernel.positioned, row[:1])
        )
        return ()

    columns = on_grid(bucket) if bucket.grids else [list(map(flat, column)) for column in bucket.columns]
    for number, (index, *row) in enumerate(zip(bucket.set_of_row, *columns, strict=True)):
        inputs = table[index], *row
        grid = None if key.blocked or math.prod(bucket.grids[number]) > _LONGEST else bucket.grids[number]
        example = grid and _example_grid(key.formula, grid)  # type: ignore[arg-type]
        if (signature := (key, bucket.device, example or tuple([t.shape for t in row]))) not in _programs:
            with isolated():
                with FakeTensorMode(shape_env=(shape_env := ShapeEnv(duck_shape=False))):
                    shapes: list[Any] = [tensor.shape for tensor in inputs]
                    if example:
                        shapes[1:] = _symbolic_shapes(key.formula, example, shape_env)  # type: ignore[arg-type]
                    pairs = zip(shapes, inputs, strict=True)
                    fakes = [torch.empty(shape, dtype=t.dtype, device=t.device) for shape, t in pairs]
                    gm = make_fx(update, tracing_mode="symbolic" if example else "real")(*fakes)
                _programs[signature] = compile_aten_graph(gm, fakes, _options(kernel))
        calls.append((_programs[signature], inputs))

    def run() -> None:
        for program, inputs in calls:
            program(*inputs)

    return Launch(run, bodies_of(kernel)[-1], len(_programs) - known)


def _example_grid(stages: Stages, grid: Grid) -> Grid:
    """The example sizes from which to compile a graph for this grid. Only sizes of 1 are specialised."""
    if stages.is_flat and grid[:2] == (1, 1):
        return Grid(1, 1, _EXAMPLE_LENGTH)
    is_stack = grid.matrices > 1 or any(value.extent is Extent.MATRIX for value in stages.values)
    return Grid(4096, 16, 24) if is_stack else Grid(1, 1024, 1536)


def _symbolic_shapes(stages: Stages, example: Grid, shape_env: ShapeEnv) -> list[Grid]:
    sizes = zip(Grid._fields, example, strict=True)
    grid = Grid(*[1 if size == 1 else symbolic_size(shape_env, name, size) for name, size in sizes])
    return [grid.shape_of(value.extent) for value in stages.values[: stages.operand_count]]


def multi_tensor_graph(kernel: Kernel, device: torch.device) -> tuple[GraphModule, list[torch.Tensor]]:
    """The body over all slots, `(table, *slot0, *slot1, ...)`, and fake inputs for it."""
    shapes = ShapeEnv(duck_shape=False)
    with FakeTensorMode(shape_env=shapes):
        inputs = [torch.empty(SLOTS, table_width(kernel), dtype=table_dtype(kernel), device=device)]
        for slot in range(SLOTS):
            length = symbolic_size(shapes, f"length{slot}", _EXAMPLE_LENGTH)
            inputs += [
                torch.empty(length, dtype=value_of(n).dtype, device=device) for n in kernel.operand_nodes
            ]
        trace = make_fx(lambda table, *tensors: _over_slots(kernel, table, tensors), tracing_mode="symbolic")
        return trace(*inputs), inputs


def _over_slots(kernel: Kernel, table: torch.Tensor, tensors: Row) -> Row:
    values: dict[Node, list[torch.Tensor]] = {}
    rows = table.unbind()
    for index, node in enumerate(kernel.coefficient_nodes):
        values[node] = [row[index].to(value_of(node).dtype) for row in rows]
    for index, node in enumerate(kernel.operand_nodes):
        values[node] = list(tensors[index :: len(kernel.operands)])
    if kernel.position_node is not None:
        values[kernel.position_node] = list(map(positions, values[kernel.operand_nodes[0]]))
    for node in kernel.body.graph.nodes:
        if node.op != "call_function":
            continue
        target: Any = node.target
        if op_name(node) in _FOREACH:
            values[node] = getattr(torch, f"_foreach_{op_name(node)}")(
                *map_arg(node.args, values.__getitem__)
            )
        else:
            options = {name: value for name, value in node.kwargs.items() if name == "dtype"}
            columns = [values[a] if isinstance(a, Node) else [a] * SLOTS for a in node.args]
            values[node] = [target(*args, **options) for args in zip(*columns, strict=True)]
            if _rounds_midway(node):
                values[node] = list(map(keep_rounding, values[node]))
    return ()


def _compile(kernel: Kernel, device: torch.device) -> Callable[..., Any]:
    with isolated():
        gm, inputs = multi_tensor_graph(kernel, device)
        return compile_aten_graph(gm, inputs, _options(kernel))


def _options(kernel: Kernel | Chained) -> dict[str, Any]:
    bodies = bodies_of(kernel)
    return {
        "emulate_precision_casts": any(_rounds_midway(n) for k in bodies for n in k.body.graph.nodes),
        "combo_kernel_foreach_dynamic_shapes": True,
        "cpp.dynamic_threads": True,
        "triton.cudagraphs": False,
        # torch 2.7's scheduler fails while it looks for a temporary to overwrite in a block-wise kernel.
        **({"inplace_buffers": False} if any(k.blocked for k in bodies) else {}),
        # Stochastic rounding's noise feeds so many ops that inlining it all would not end.
        **({} if any(k.positioned for k in bodies) else _NO_TEMPORARIES),
    }


def _rounds_midway(node: Node) -> bool:
    """Whether it is a cast to 16 bits that later ops read. Inductor drops those unless told not to."""
    return (
        op_name(node) == "_to_copy"
        and value_of(node).dtype in (torch.float16, torch.bfloat16)
        and any(op_name(user) != "copy_" for user in node.users)
    )
