"""From an update to its kernel: trace it once on a stand-in tensor and run the passes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from compiled_optim.kernel.fused import MultiTensorUpdate
from compiled_optim.kernel.update import Kernel, Update
from compiled_optim.passes.canonicalise import trace
from compiled_optim.passes.modes import isolated
from compiled_optim.passes.pipeline import KERNEL_PASSES, Pass, run_passes


@functools.cache
def build_kernel(update: Update, passes: Sequence[Pass] = KERNEL_PASSES) -> Kernel:
    with isolated():
        scalars = [torch.zeros((), dtype=torch.float64) for _ in range(update.scalar_count)]
        gm = trace(update.formula, [*scalars, *(torch.zeros(2, dtype=dtype) for dtype in update.dtypes)])
        reports = run_passes(gm, passes)

    position = {node: index for index, node in enumerate(gm.graph.find_nodes(op="placeholder"))}
    calls: dict[Any, Node] = {node.target: node for node in gm.graph.find_nodes(op="call_module")}
    prologue_call = calls.pop("prologue", None)
    leftovers = [
        node for node in gm.graph.nodes if node.op == "call_function" and node.args[:1] != (prologue_call,)
    ]
    fused_args: Any = calls["fused_0"].args if len(calls) == 1 else None
    if leftovers or fused_args is None or len(fused_args[1]) != 1:
        raise NotImplementedError(f"{update} is not a single element-wise chain; left over: {leftovers}")
    fused = gm.get_submodule("fused_0")
    assert isinstance(fused, MultiTensorUpdate)
    (coefficients,), (operands,) = fused_args
    prologue, inputs = _prologue_returning(coefficients, gm, prologue_call)
    return Kernel(
        prologue,
        fused.chain,
        tuple(position[node] for node in inputs),
        tuple(position[node] - update.scalar_count for node in operands),
        reports,
    )


def _prologue_returning(
    coefficients: list[Any], gm: GraphModule, call: Any
) -> tuple[GraphModule, list[Node]]:
    """The prologue with its results in the order that the body takes them, and its inputs."""
    if call is None:  # The body reads the update's scalars as they are.
        graph = Graph()
        inputs = [graph.node_copy(node) for node in coefficients]
        graph.output(tuple(inputs))
        return GraphModule(torch.nn.Module(), graph), coefficients
    prologue: Any = gm.prologue
    output = prologue.graph.output_node()
    output.args = (tuple(output.args[0][node.args[1]] for node in coefficients),)
    prologue.recompile()
    return prologue, list(call.args)
