"""Moving nodes between graphs while keeping their example values."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from compiled_optim._torch.tracing import FakeTensorMode, detect_fake_mode, make_fx, tree_leaves
from compiled_optim.passes.analysis.nodes import is_scalar, value_of


def trace(function: Callable[..., Any], inputs: Sequence[Any], functionalise: bool = True) -> GraphModule:
    """Trace to ATen ops that are pure, but for copies into the inputs at the end."""
    functional = torch.func.functionalize(function) if functionalise else function

    def call(*args: Any) -> Any:
        with torch.no_grad():
            return functional(*args)

    with detect_fake_mode(inputs) or FakeTensorMode() as mode:
        fakes = [mode.from_tensor(x) if type(x) in (torch.Tensor, torch.nn.Parameter) else x for x in inputs]
        gm = make_fx(call)(*fakes)
    for node in gm.graph.find_nodes(op="get_attr"):
        if isinstance(constant := getattr(gm, node.target, None), torch.Tensor):
            node.meta.setdefault("val", constant)  # torch 2.7 does not set it.
    return gm


def extract(
    inputs: Sequence[Node],
    nodes: Iterable[Node],
    outputs: Any = None,
    resolve: Callable[[Node], Node] = lambda node: node,
    root: torch.nn.Module | None = None,
) -> GraphModule:
    """A module that runs copies of `nodes`. `resolve` says which node an argument stands for."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for index, node in enumerate(inputs):
        copies[node] = graph.placeholder(f"{'scalar' if is_scalar(node) else 'tensor'}{index}")
        copies[node].meta["val"] = copies[node].meta["example_value"] = value_of(node)
    for node in nodes:
        copies[node] = graph.node_copy(node, lambda argument: copies[resolve(argument)])
    graph.output(map_arg(outputs, lambda node: copies[resolve(node)]))
    return GraphModule(torch.nn.Module() if root is None else root, graph)


def outline(
    gm: GraphModule,
    name: str,
    nodes: Sequence[Node],
    before: Node,
    extra_inputs: Sequence[Node] = (),
    keep_attributes: bool = False,
) -> Node:
    """Move `nodes` into a submodule that is called just ahead of `before`, and return that call."""
    inside = set(nodes)
    read = dict.fromkeys(
        [*extra_inputs, *(a for node in nodes for a in node.all_input_nodes if a not in inside)]
    )
    attributes = dict.fromkeys(node for node in read if keep_attributes and node.op == "get_attr")
    inputs = [node for node in read if node not in attributes]
    outside = (node for node in gm.graph.nodes if node not in inside)
    results = list(dict.fromkeys(a for node in outside for a in node.all_input_nodes if a in inside))
    gm.add_submodule(name, extract(inputs, [*attributes, *nodes], tuple(results), root=gm))
    return replace_with_call(name, inputs, results, nodes, before)


def replace_with_call(
    name: str, inputs: Sequence[Node], results: Sequence[Node], nodes: Sequence[Node], before: Node
) -> Node:
    """Erase `nodes`, and take `results` from a call to the submodule `name` instead."""
    graph, inside = before.graph, set(nodes)
    with graph.inserting_before(before):
        module_call = graph.call_module(name, tuple(inputs))
        items = {r: graph.call_function(operator.getitem, (module_call, i)) for i, r in enumerate(results)}
    for result, item in items.items():
        item.meta["val"] = value_of(result)
    substitute(
        items, (user for r in results for user in r.users if user not in inside and user is not module_call)
    )
    for node in reversed(nodes):
        graph.erase_node(node)
    return module_call


def substitute(new: dict[Node, Node], users: Iterable[Node]) -> None:
    """Replace nodes among the arguments of `users` in one pass. FX would take a pass for each replacement."""
    for user in dict.fromkeys(users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda node: new.get(node, node))


def call(graph: Graph, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Add a call at the graph's insertion point, with its example value."""
    node = graph.call_function(target, args, kwargs)
    values: Any = map_arg((args, kwargs), value_of)
    others = (detect_fake_mode([value_of(n)]) for n in graph.nodes)
    mode = detect_fake_mode(tree_leaves(values)) or next(filter(None, others))
    with mode, torch.no_grad():
        node.meta["val"] = target(*values[0], **values[1])
    return node


def inline(graph: Graph, module: GraphModule, inputs: Sequence[Any]) -> Any:
    """Add a module's calls at the graph's insertion point, and return what stands for its result."""
    copies: dict[Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in module.graph.nodes:
        if node.op == "call_function":
            args: Any = map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = call(graph, node.target, *args[0], **args[1])
    return map_arg(module.graph.output_node().args[0], copies.__getitem__)


def trace_call(node: Node, function: Callable[..., Any], functionalise: bool = True) -> GraphModule:
    """The trace of `function` on a call's arguments. It takes the call's `all_input_nodes`."""
    inputs = node.all_input_nodes

    def on_values(*values: Any) -> Any:
        args: Any = map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
        result = function(*args[0], **args[1])
        return tuple(result) if isinstance(result, tuple) else result  # A named one would be a call.

    return trace(on_values, [value_of(n) for n in inputs], functionalise)


def replace_results(node: Node, results: Node | Sequence[Any]) -> None:
    """Erase a call, and give its readers `results`: one node, or one for each of its outputs."""
    if isinstance(results, Node):
        node.replace_all_uses_with(results)
    for item in list(node.users):
        replace_results(item, results[item.args[1]] if item.users else ())  # type: ignore[index]
    node.graph.erase_node(node)


def expand(node: Node, function: Callable[..., Any]) -> None:
    """Replace a pure call by the trace of `function`, which takes the same arguments."""
    with node.graph.inserting_before(node):
        replace_results(node, inline(node.graph, trace_call(node, function), node.all_input_nodes))


def expand_all(gm: GraphModule, op: Any, function: Callable[..., Any]) -> int:
    """`expand` each call of an op, and return their number."""
    nodes = gm.graph.find_nodes(op="call_function", target=op)
    for node in nodes:
        expand(node, function)
    return len(nodes)


def ancestors(nodes: Iterable[Node], stop: Iterable[Node] = ()) -> set[Node]:
    """`nodes` and all that they are computed from, short of `stop`."""
    seen, pending = set(stop), list(nodes)
    found = set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            found.add(node)
            pending += node.all_input_nodes
    return found


def depth_first(
    roots: Iterable[Node], among: set[Node], resolve: Callable[[Node], Node] = lambda node: node
) -> list[Node]:
    """Order the nodes of `among` depth first from `roots`, so that equal structures get equal orders."""
    ordered: dict[Node, None] = {}
    pending = list(roots)[::-1]
    while pending:
        needed = (resolve(argument) for argument in pending[-1].all_input_nodes)
        missing = [node for node in needed if node in among and node not in ordered]
        pending += missing[::-1]
        if not missing and (node := pending.pop()) in among:
            ordered[node] = None
    return list(ordered)


def move_readers_after(node: Node) -> None:
    """Restore the graph's order when `node` has been given readers that stand before it."""
    late, last = {node}, node
    for other in list(node.graph.nodes):
        if other is node:
            return
        if any(argument in late for argument in other.all_input_nodes):
            late.add(other)
            last.append(other)
            last = other
