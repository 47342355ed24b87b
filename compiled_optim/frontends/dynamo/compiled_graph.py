"""Compiles a graph from Dynamo: update chains go to our targets, and the rest downstream."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compiled_optim._torch.dynamo import hiding_floats
from compiled_optim._torch.inductor import LIKE_EAGER, inductor_backend, no_autograd_cache
from compiled_optim._torch.optimizer_variable import patch_optimizer_tracing
from compiled_optim._torch.tracing import set_grad_enabled, tracing_context
from compiled_optim.frontends.dynamo.fused_launch import FusedLaunch
from compiled_optim.frontends.dynamo.graph_inputs import GraphInputs
from compiled_optim.frontends.dynamo.graph_outputs import unalias_outputs
from compiled_optim.ir.fused import MultiTensorUpdate
from compiled_optim.passes.analysis.chains import ALLOCATIONS, ChainFinder
from compiled_optim.passes.analysis.nodes import is_input, op_name, value_of
from compiled_optim.passes.fusion.round_compared_scalars import round_compared_scalars
from compiled_optim.passes.fusion.widen_products import widen_products
from compiled_optim.passes.pipeline import GRAPH_PASSES, run_passes
from compiled_optim.passes.splice import call, outline, substitute
from compiled_optim.state.shards import is_sharded
from compiled_optim.step.execute import Executor
from compiled_optim.step.report import BucketReport, GraphReport

# These read no tensor's data, so they can run at any point, and no compiler would gain from them.
_VIEWS = ("detach", "_get_data_attr", "view", "view_as_real", "unsqueeze")


@dataclass
class CompiledGraph:
    run: Callable[..., Any]
    inputs: GraphInputs
    report: GraphReport
    launches: Sequence[FusedLaunch] = ()

    @property
    def last(self) -> list[BucketReport]:
        return [bucket for launch in self.launches for bucket in launch.last]


def compile_graph(
    gm: GraphModule, example_inputs: Sequence[Any], executor: Executor, inductor: Any
) -> CompiledGraph:
    # The example values belong to Dynamo's fake mode, not to the one set up for backends.
    with tracing_context(None):
        # On the original, which is what runs if nothing is fused.
        if widen_products(gm):
            gm.recompile()
        work = GraphModule(gm, copy.deepcopy(gm.graph))
        inputs = GraphInputs(gm, ChainFinder(gm.graph).written_by_any)
        reports = run_passes(work, GRAPH_PASSES)
    fused = {name: module for name, module in work.named_children() if isinstance(module, MultiTensorUpdate)}
    host: Any = getattr(work, "host", None)
    lifts_floats = host is not None and any(map(_is_float, host.graph.nodes))
    # Any unknown op may write its arguments, but that matters only if we move ops past it.
    checked = inputs if fused or lifts_floats else GraphInputs(gm)

    def eagerly(*args: Any) -> Any:
        executor.fall_back("a graph's inputs share memory that it writes")
        return gm.forward(*args)

    def unless_shared(compiled: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: eagerly(*args) if checked.overlap(args) else compiled(*args)

    if checked.overlap(example_inputs):
        return CompiledGraph(eagerly, inputs, GraphReport((), len(_calls(gm)), "eager"))
    if not fused and not lifts_floats:
        name, compiled = _downstream(gm, example_inputs, executor, inductor)
        return CompiledGraph(unless_shared(compiled), inputs, GraphReport((), len(_calls(gm)), name))

    launches = {name: FusedLaunch(module, executor) for name, module in fused.items()}
    for name, launch in launches.items():
        setattr(work, name, launch)
    ours = {n for n in work.graph.find_nodes(op="call_module") if n.target == "host" or n.target in fused}
    host_results = {user for node in ours for user in node.users}
    rest = [node for node in _calls(work) if node not in ours and node not in host_results]
    name = _compile_rest(work, rest, example_inputs, executor, inductor)
    run = unless_shared(_bind_attributes(gm, work))
    return CompiledGraph(run, inputs, GraphReport(reports, len(rest), name), list(launches.values()))


class RecordingBackend:
    """The backend for this library's calls to torch.compile. It records what ran, for `explain`."""

    def __init__(self, executor: Executor, inductor_options: dict[str, Any] = LIKE_EAGER) -> None:
        patch_optimizer_tracing()
        self.__name__ = "compiled_optim.recording"
        self._executor, self._inductor_options = executor, inductor_options
        self._ran: list[CompiledGraph] = []
        self._written: set[int] = set()

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        graph = compile_graph(gm, example_inputs, self._executor, inductor_backend(self._inductor_options))
        self._executor.compilations += 1

        def run(*args: Any) -> Any:
            self._ran.append(graph)
            self._written |= graph.inputs.written_addresses(args)
            return graph.run(*args)

        return run

    def publish(self) -> set[int]:
        """Report the graphs run since the last call, and return the addresses that they wrote."""
        ran, written, self._ran, self._written = self._ran, self._written, [], set()
        self._executor.last = [bucket for graph in ran for bucket in graph.last]
        self._executor.graphs = list(dict.fromkeys(graph.report for graph in ran if graph.report))
        return written


def _calls(gm: GraphModule) -> list[Node]:
    return [node for node in gm.graph.nodes if not is_input(node) and node.op != "output"]


def _is_float(node: Node) -> bool:
    return isinstance(value_of(node), float | torch.SymFloat)


def _moves_no_data(node: Node) -> bool:
    is_integer = isinstance(value_of(node), torch.SymInt) and not any(
        isinstance(value_of(argument), torch.Tensor) for argument in node.all_input_nodes
    )
    return is_integer or op_name(node) in (*ALLOCATIONS, *_VIEWS)


def _is_bookkeeping(nodes: list[Node]) -> bool:
    """Whether these nodes only make state or switch modes, and so are not worth compiling."""
    return all(
        _moves_no_data(node) or op_name(node) == "clone" or node.target is set_grad_enabled for node in nodes
    )


def _only_for_kernels(rest: list[Node]) -> list[Node]:
    """Allocations and views that nothing else in `rest` reads. A returned view must keep its grad mode."""
    inside, found = set(rest), []
    for node in reversed(rest):
        returned_view = op_name(node) in _VIEWS and any(user.op == "output" for user in node.users)
        if _moves_no_data(node) and inside.isdisjoint(node.users) and not returned_view:
            inside.remove(node)
            found.append(node)
    return found[::-1]


def _downstream(
    gm: GraphModule, example_inputs: Sequence[Any], executor: Executor, inductor: Any
) -> tuple[str, Callable[..., Any]]:
    if executor.target == "eager" or _is_bookkeeping(_calls(gm)):
        return "eager", gm.forward
    devices = {value.device for node in gm.graph.nodes if isinstance(value := value_of(node), torch.Tensor)}
    for target in map(executor.target_for, devices):
        if target.joins_graphs:
            return "torchair", target.graph_backend()(gm, example_inputs)
    # AOTAutograd's cache goes by a DTensor's global shape, so it would hand one rank another's code.
    sharded = any(is_sharded(value_of(node)) for node in gm.graph.nodes)
    if round_compared_scalars(gm):
        gm.recompile()
    keep_apart = unalias_outputs(gm)
    with no_autograd_cache() if sharded else contextlib.nullcontext():
        try:
            return "inductor", keep_apart(inductor(gm, list(example_inputs)))
        except AssertionError as error:
            if "view input mutations" not in str(error):
                raise
    executor.fall_back("a graph's inputs share memory in a way that Inductor refuses")
    return "eager", gm.forward


def _compile_rest(
    work: GraphModule, rest: list[Node], example_inputs: Sequence[Any], executor: Executor, inductor: Any
) -> str:
    if _is_bookkeeping(rest):
        return "eager"
    examples = dict(zip(work.graph.find_nodes(op="placeholder"), example_inputs, strict=True))
    # A size may be used only through a tensor's shape, and the compiler must still be given it.
    sizes = [node for node in examples if isinstance(value_of(node), torch.SymInt)]
    after_rest = next(n for n in work.graph.nodes if n.op == "output" or str(n.target).startswith("fused_"))
    for_kernels = _only_for_kernels(rest)
    for node in for_kernels:
        after_rest.prepend(node)
    moved = set(for_kernels)
    rest, after_rest = [node for node in rest if node not in moved], [*for_kernels, after_rest][0]
    rest, after_rest = _returning_no_floats(rest, after_rest)
    taken = outline(work, "rest", rest, after_rest, extra_inputs=sizes, keep_attributes=True).all_input_nodes
    # Whatever is not one of the graph's arguments is a scalar from the host.
    inputs = [
        examples[node] if node in examples else torch.zeros((), dtype=value_of(node).dtype, device="cpu")
        for node in taken
    ]
    with hiding_floats(value_of(node) for node in examples.keys() - taken):
        name, compiled = _downstream(work.get_submodule("rest"), inputs, executor, inductor)  # type: ignore[arg-type]
    del work.rest
    work.rest = compiled  # type: ignore[assignment]
    return name


def _returning_no_floats(rest: list[Node], after_rest: Node) -> tuple[list[Node], Node]:
    """Pass each float that leaves `rest` in a tensor, as Inductor needs. Returns both arguments, updated."""
    graph, inside = after_rest.graph, set(rest)
    leaving = [node for node in rest if _is_float(node) and not inside.issuperset(node.users)]
    users = [user for node in leaving for user in node.users if user not in inside]
    with graph.inserting_before(after_rest), tracing_context(None):
        tensors = [call(graph, torch.scalar_tensor, 0.0, dtype=torch.float64, device="cpu") for _ in leaving]
        floats = [graph.call_method("item", (tensor,)) for tensor in tensors]
    for tensor, node in zip(tensors, leaving, strict=True):
        tensor.update_arg(0, node)
    substitute(dict(zip(leaving, floats, strict=True)), users)
    return [*rest, *tensors], [*floats, after_rest][0]


def _bind_attributes(gm: GraphModule, work: GraphModule) -> Callable[..., Any]:
    """`work.forward`, reading its weights and state from `gm`, so that it does not keep them alive."""
    for node in work.graph.find_nodes(op="get_attr"):
        if hasattr(work, node.target):
            delattr(work, node.target)
        node.op, node.args, node.target = "call_function", (node.target,), lambda name: getattr(gm, name)
    work.recompile()
    return work.forward
