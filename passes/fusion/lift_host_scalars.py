"""Move work on the host's scalars into a `host` submodule that runs first, and feed results in as tensors.

    step += 1; p.add_(g, alpha=lr.item())    ->    a = host(step, lr)[0]; p.copy_(p + a * g)

A compiler that sees the Python float specialises on its value, or freezes it by mistake. A float stays
where an op that is not element-wise needs it, and so does a scalar that earlier tensor work touches.
"""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from compiled_optim._torch.tracing import tree_leaves
from compiled_optim.ir.ops import COMPARISONS
from compiled_optim.passes.analysis.chains import ChainFinder
from compiled_optim.passes.analysis.memory import RegionSet, reads
from compiled_optim.passes.analysis.nodes import Elementwise, is_input, is_scalar, op_name, value_of
from compiled_optim.passes.explicit import evaluate
from compiled_optim.passes.splice import ancestors, call, outline, substitute


def lift_host_scalars(gm: GraphModule) -> int:
    """Return the number of ops moved."""
    finder = ChainFinder(gm.graph)
    integers = _pure_integers(finder.nodes)
    staying: set[Node] = set()
    while True:
        lifted = _liftable(finder, integers, staying)
        pinned = [
            n for n in lifted if _is_number(n) and not all(_takes_any(u, lifted, finder) for u in n.users)
        ]
        if not pinned:
            break
        staying |= ancestors(pinned)
    if not lifted or hasattr(gm, "host"):
        return 0

    matches = len(lifted)
    as_tensor: dict[Node, Node] = {}
    for number in [node for node in lifted if _is_number(node)]:
        if any(user in finder.ops and user not in lifted for user in number.users):
            with gm.graph.inserting_after(number):
                tensor = call(gm.graph, torch.scalar_tensor, 0.0, dtype=torch.float64, device="cpu")
            tensor.update_arg(0, number)
            as_tensor[number] = tensor
    for node, op in finder.ops.items():
        if node not in lifted and any(argument in as_tensor for argument in node.all_input_nodes):
            _take_tensors(node, op, as_tensor)

    lifted |= {*as_tensor.values(), *_copy_integers(lifted, integers, gm.graph)}
    work = [node for node in gm.graph.nodes if node in lifted]
    first = next(node for node in gm.graph.nodes if node.op != "placeholder")
    for attribute in {a for node in work for a in node.all_input_nodes if a.op == "get_attr"} - {first}:
        first.prepend(attribute)
    outline(gm, "host", work, before=next(node for node in gm.graph.nodes if not is_input(node)))
    return matches


def _pure_integers(nodes: list[Node]) -> set[Node]:
    """Arithmetic on integer inputs, such as a step count kept in Python."""
    found: set[Node] = set()
    for node in nodes:
        if isinstance(value_of(node), torch.SymInt) and all(a in found for a in node.all_input_nodes):
            found.update([node] if node.op == "placeholder" or op_name(node) else [])
    return found


def _copy_integers(lifted: set[Node], integers: set[Node], graph: Graph) -> set[Node]:
    """Copy the integer nodes that the lifted work reads. The originals stay, since they may also be sizes."""
    read = ancestors(a for node in lifted for a in node.all_input_nodes if a in integers)
    copies: dict[Node, Node] = {}
    for node in [node for node in graph.nodes if node in read and node.op != "placeholder"]:
        with graph.inserting_after(node):
            copies[node] = graph.node_copy(node, lambda argument: copies.get(argument, argument))
    substitute(copies, lifted)
    return set(copies.values())


def _liftable(finder: ChainFinder, integers: set[Node], staying: set[Node]) -> set[Node]:
    lifted: set[Node] = set()
    read, written = RegionSet(), RegionSet()
    for node in finder.nodes:
        inputs, writes = reads(node), finder.writes(node)
        if (
            node not in staying
            and (node in finder.plain or _is_number(node))
            and _is_arithmetic(node, finder)
            and _on_host(node)
            and all(a in lifted or a in integers or (is_input(a) and _on_host(a)) for a in inputs)
            and not any(written.touches(a, -1) for a in inputs)
            and not any(read.touches(a, -1) for a in writes)
        ):
            lifted.add(node)
            continue
        for argument in inputs:
            read.add(argument, 0)
        for argument in writes:
            written.add(argument, 0)
    return lifted


def _is_arithmetic(node: Node, finder: ChainFinder) -> bool:
    """Whether a node may be lifted. Random ops, user functions and arithmetic on sizes may not."""
    name = op_name(node)
    counts = name in ("iadd", "add_", "_foreach_add_") and not isinstance(value_of(node), torch.SymInt)
    return node in finder.ops or counts or (name is not None and isinstance(value_of(node), torch.SymFloat))


def _on_host(node: Node) -> bool:
    tensors = [leaf for leaf in tree_leaves(value_of(node)) if isinstance(leaf, torch.Tensor)]
    return all(
        tensor.dim() == 0 and tensor.device.type == "cpu" and not tensor.requires_grad for tensor in tensors
    )


def _is_number(node: Node) -> bool:
    return isinstance(value_of(node), float | torch.SymFloat)


def _takes_any(user: Node, lifted: set[Node], finder: ChainFinder) -> bool:
    """Whether `user` accepts a 0-d tensor in place of a Python float."""
    is_fused = user.op == "call_module" and str(user.target).startswith("fused_")
    return user in lifted or is_fused or user.op == "output" or (user in finder.ops and not _is_number(user))


def _take_tensors(node: Node, op: Elementwise, as_tensor: dict[Node, Node]) -> None:
    if op.name in COMPARISONS and not is_scalar(node):  # A 0-d tensor does as well as a number there.
        return substitute(as_tensor, [node])
    is_method, target = node.op == "call_method", node.target

    def elementwise_with_tensor_scalars(written: Any, original: Any, **arguments: Any) -> torch.Tensor:
        result = evaluate(node, op, arguments)
        if written is not None:
            return written.copy_(result)
        if original is None:
            return result.clone()  # The formula may return a scalar as it is.
        # Only the op itself knows its result's strides. A compiler drops the call.
        args, kwargs = original
        function: Any = getattr(torch.Tensor, str(target)) if is_method else target
        return torch.empty_like(function(*args, **kwargs)).copy_(result)

    original = map_arg((node.args, node.kwargs), lambda a: 1.0 if a in as_tensor else a)
    node.args = op.written, None if op.written or is_scalar(node) else original
    node.op, node.target = "call_function", elementwise_with_tensor_scalars
    node.kwargs = {
        name: as_tensor.get(v, v) if isinstance(v, Node) else v for name, v in op.arguments.items()
    }
