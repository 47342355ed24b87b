"""From an update to its kernel: trace it once on a stand-in tensor and run the passes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compiled_optim._torch.tracing import isolated
from compiled_optim.ir.fused import MultiTensorUpdate
from compiled_optim.ir.kernel import Kernel, KernelKey
from compiled_optim.ir.whole_ops import kept_whole
from compiled_optim.passes.analysis.nodes import is_scalar
from compiled_optim.passes.kernel.canonicalise import canonicalise
from compiled_optim.passes.pipeline import KERNEL_PASSES, Pass, run_passes
from compiled_optim.passes.splice import extract, inline, trace


@functools.cache
def build_kernel(update: KernelKey, passes: Sequence[Pass] = KERNEL_PASSES) -> Kernel:
    with isolated(), kept_whole():
        scalars = [torch.zeros((), dtype=torch.float64) for _ in range(update.scalar_count)]
        dtypes = (*update.dtypes, torch.int32) if update.positioned else update.dtypes
        tensors = [
            torch.zeros(1 if i in update.blocked else 2, dtype=dtype) for i, dtype in enumerate(dtypes)
        ]
        gm = trace(update.formula, [*scalars, *tensors])
        reports = run_passes(gm, passes)

    position = {node: index for index, node in enumerate(gm.graph.find_nodes(op="placeholder"))}
    prologue_call = next((node for node in gm.graph.nodes if node.target == "prologue"), None)
    hoisted = {prologue_call, *prologue_call.users} if prologue_call else set()
    work = [node for node in gm.graph.nodes if node.op.startswith("call") and node not in hoisted]
    body, coefficients, operands = _body(gm, work, list(position)[-1] if update.positioned else None)
    prologue, inputs = _prologue_returning(coefficients, gm, prologue_call)
    return Kernel(
        prologue,
        body,
        tuple(position[node] for node in inputs),
        tuple(position[node] - update.scalar_count for node in operands),
        reports,
        update.positioned,
        update.blocked,
    )


@functools.cache
def build_scalar_graph(formula: Callable[..., Any], dtypes: tuple[torch.dtype, ...]) -> GraphModule:
    """A pure function of 0-d tensors, in the ops that kernels are made of."""
    with isolated():
        gm = trace(formula, [torch.zeros((), dtype=dtype) for dtype in dtypes])
        run_passes(gm, (canonicalise,))
    return gm


def _body(
    gm: GraphModule, work: list[Any], positions: Node | None
) -> tuple[GraphModule, list[Node], list[Node]]:
    """The per-element work as a module, with the coefficients and the operands that it takes."""
    modules = [gm.get_submodule(node.target) for node in work if node.op == "call_module"]
    output = gm.graph.output_node()
    is_one_chain = len(work) == 1 and modules and not output.all_input_nodes
    if is_one_chain and isinstance(modules[0], MultiTensorUpdate) and len(work[0].args[1]) == 1:
        (coefficients,), (operands,) = work[0].args
        return modules[0].chain, coefficients, operands
    # Ascend's passes fuse into CANN ops instead; and one chain can fall into parts that share nothing.
    for node in work:
        if node.op == "call_module":
            with gm.graph.inserting_before(node):
                for scalars, row in zip(*node.args, strict=True):
                    inline(gm.graph, gm.get_submodule(node.target).chain, [*scalars, *row])  # type: ignore[arg-type]
            gm.graph.erase_node(node)
    calls = [
        n
        for n in gm.graph.nodes
        if n.op == "call_function" and getattr(n.args[0], "target", "") != "prologue"
    ]
    inputs = dict.fromkeys(a for node in (*calls, output) for a in node.all_input_nodes if a not in calls)
    coefficients = [node for node in inputs if is_scalar(node)]
    operands = [node for node in inputs if not is_scalar(node) and node is not positions]
    last = [positions] if positions else []
    return (
        extract([*coefficients, *operands, *last], calls, output.args[0]),
        coefficients,
        operands,
    )


def _prologue_returning(
    coefficients: list[Any], gm: GraphModule, call: Any
) -> tuple[GraphModule, list[Node]]:
    """The prologue with its results in the order that the body takes them, and its inputs."""
    if call is None:  # The body reads the update's scalars as they are.
        return extract(coefficients, [], tuple(coefficients)), coefficients
    prologue: Any = gm.prologue
    output = prologue.graph.output_node()
    output.args = (tuple(output.args[0][node.args[1]] for node in coefficients),)
    prologue.recompile()
    return prologue, list(call.args)
