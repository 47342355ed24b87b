"""Replace each group of equal update chains that reduce over their own tensor with one multi-tensor node.

    a.sub_(x * (a.norm() / x.norm()))
    b.sub_(y * (b.norm() / y.norm()))    ->    fused([[], []], [[a, x], [b, y]])

A chain moves whole or not at all. It stays if anything else reads one of its values, such as a global norm
does, or if a later op touches its memory. `fuse_elementwise` then takes what it can of it.
"""

from torch.fx import GraphModule, Node

from compiled_optim.ir.ops import FLOATS
from compiled_optim.passes.analysis.chains import ALLOCATIONS, Chain, ChainFinder
from compiled_optim.passes.analysis.memory import RegionSet, overlapping_tensors, reads
from compiled_optim.passes.analysis.nodes import dtype_of, is_input, is_scalar, op_name, value_of
from compiled_optim.passes.fusion.fuse_elementwise import add_fused_nodes

_REDUCTIONS = ("norm", "sum", "mean")


def fuse_reducing(gm: GraphModule) -> int:
    """Return the number of chains fused."""
    if not any(map(_is_reduction, gm.graph.nodes)):
        return 0
    finder = ChainFinder(gm.graph)
    # A tensor that one chain only reduces may be a view of one that another chain writes.
    reduced = {finder.tensor[a] for node in filter(_is_reduction, finder.nodes) for a in node.all_input_nodes}
    named = {finder.tensor[a] for node in finder.ops for a in node.all_input_nodes}
    if finder.reshapes_in_place or overlapping_tensors(reduced | named):
        return 0
    found = [
        (nodes, chain) for nodes in _movable(_connected(finder), finder) if (chain := _chain(nodes, finder))
    ]
    add_fused_nodes(gm, [chain for _, chain in found], finder, reduces=True)
    moved = {node for nodes, _ in found for node in nodes}
    for node in reversed(finder.nodes):
        if node in moved:
            gm.graph.erase_node(node)
    return len(found)


def _is_reduction(node: Node) -> bool:
    """Whether it reduces a whole tensor, with no argument other than a norm's order."""
    if op_name(node) not in _REDUCTIONS or len(node.all_input_nodes) != 1 or node.kwargs.keys() - {"p"}:
        return False
    (tensor,), order = node.all_input_nodes, [*node.args[1:], *node.kwargs.values()]
    is_plain = order in ([], [1], [2]) if op_name(node) == "norm" else not order
    return is_plain and is_scalar(node) and not is_scalar(tensor) and dtype_of(tensor) in FLOATS


def _connected(finder: ChainFinder) -> list[list[Node]]:
    """Group element-wise nodes, reductions and their derived scalars by the tensors that they share."""
    members: dict[Node, None] = {}
    for node in finder.nodes:
        if node in finder.ops:
            is_member = not is_scalar(node) or any(argument in members for argument in node.all_input_nodes)
        else:
            is_member = (
                node in finder.plain and _is_reduction(node) and all(u in finder.ops for u in node.users)
            )
        members.update({node: None} if is_member else {})
    return [nodes for nodes in finder.connected(list(members)) if any(map(_is_reduction, nodes))]


def _movable(parts: list[list[Node]], finder: ChainFinder) -> list[list[Node]]:
    """The parts that can move to the end: nothing else reads their values or touches their memory later."""
    owner = {node: index for index, nodes in enumerate(parts) for node in nodes}
    # A tensor that two parts both name is written by neither, or they would be one part.
    read_later, written_later, stays = RegionSet(), RegionSet(), set()
    for node in reversed(finder.nodes[:-1]):
        if (index := owner.get(node)) is None:
            for argument in reads(node):
                read_later.add(argument, 0)
            for argument in finder.writes(node):
                written_later.add(argument, 0)
        elif (
            any(written_later.touches(argument, -1) for argument in reads(node))
            or any(read_later.touches(argument, -1) for argument in finder.writes(node))
            or any(owner.get(user) != index for user in node.users)
        ):
            stays.add(index)
    return [nodes for index, nodes in enumerate(parts) if index not in stays]


def _chain(nodes: list[Node], finder: ChainFinder) -> Chain | None:
    inside, tensor = set(nodes), finder.tensor
    work = [node for node in nodes if tensor[node] is node or finder.ops[node].written]
    inputs = dict.fromkeys(
        tensor[a] for node in work for a in node.all_input_nodes if tensor[a] not in inside
    )
    operands = [node for node in inputs if not is_scalar(node)]
    written = {tensor[target] for node in work for target in finder.writes(node)} - inside
    layouts = {(str(value_of(node).shape), value_of(node).device) for node in operands}
    is_simple = all(dtype_of(node) in FLOATS for node in operands)
    # The first step's state is made in the graph.
    updates = any(map(is_input, written)) and all(
        n in operands and (is_input(n) or op_name(n) in ALLOCATIONS) for n in written
    )
    if len(layouts) != 1 or not is_simple or not updates:
        return None
    return Chain(work, [node for node in inputs if is_scalar(node)], operands, written)
