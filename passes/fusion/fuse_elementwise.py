"""Replace each group of equal element-wise update chains with one multi-tensor node.

    a.mul_(s); a.add_(x)
    b.mul_(s); b.add_(y)    ->    fused([[s], [s]], [[a, x], [b, y]])

The node goes to the end of the graph. An op stays where it is if something else reads its result,
if a later op that stays touches the same memory, or if it writes a tensor that overlaps another.
"""

import itertools
from collections import defaultdict

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from compiled_optim.ir.fused import MultiTensorUpdate
from compiled_optim.passes.analysis.chains import Chain, ChainFinder
from compiled_optim.passes.analysis.memory import RegionSet, reads
from compiled_optim.passes.analysis.nodes import dtype_of, is_scalar, op_name, value_of
from compiled_optim.passes.explicit import stands_for_floats
from compiled_optim.passes.splice import extract, substitute


def fuse_elementwise(gm: GraphModule) -> int:
    """Return the number of chains fused."""
    finder = ChainFinder(gm.graph)
    chains = finder.find()
    add_fused_nodes(gm, chains, finder)
    _erase({node for chain in chains for node in chain.nodes}, finder)
    return len(chains)


def add_fused_nodes(gm: GraphModule, found: list[Chain], finder: ChainFinder, reduces: bool = False) -> None:
    """Add a node for each group of equal chains, at the end of the graph. It erases nothing."""
    groups: dict[tuple[str, torch.device], list[Chain]] = defaultdict(list)
    for chain in found:
        groups[_signature(chain, finder), value_of(chain.operands[0]).device].append(chain)

    output = gm.graph.output_node()
    names = (name for i in itertools.count() if not hasattr(gm, name := f"fused_{i}"))
    for ((signature, _), chains), name in zip(groups.items(), names, strict=False):
        first = chains[0]
        writes = tuple(index for index, node in enumerate(first.operands) if node in first.written)
        chain_module = extract(
            [*first.scalars, *first.operands], first.nodes, resolve=finder.tensor.__getitem__
        )
        gm.add_submodule(name, MultiTensorUpdate(chain_module, signature, writes, reduces))
        with gm.graph.inserting_before(output):
            gm.graph.call_module(name, ([c.scalars for c in chains], [c.operands for c in chains]))


def _signature(chain: Chain, finder: ChainFinder) -> str:
    """Text that is equal for chains which differ only in their shapes and in the values of inputs."""
    inputs = [*chain.scalars, *chain.operands]
    names = {node: f"%{index}" for index, node in enumerate([*inputs, *chain.nodes])}
    lines = [
        f"{names[n]}: {dtype_of(n)} {type(value_of(n)).__name__ if is_scalar(n) else '[]'}" for n in inputs
    ]
    for node in chain.nodes:
        arguments = map_arg((node.args, dict(node.kwargs)), lambda n: names[finder.tensor[n]])
        lines.append(f"{names[node]}: {dtype_of(node)} = {node.target}{arguments}")
    return "\n".join([*lines, f"fp64 scalars: {stands_for_floats(chain.nodes)}"])


def _may_raise(node: Node) -> bool:
    """Whether Python could raise here, as for `1 / 0.0`. Such a node stays, or a kernel would write NaN."""
    is_partial = op_name(node) in ("truediv", "sqrt", "sym_sqrt", "_sym_sqrt", "log")
    return is_partial and isinstance(value_of(node), torch.SymFloat) and isinstance(node.args[-1], Node)


def _erase(moved: set[Node], finder: ChainFinder) -> None:
    """Erase the moved nodes. Scalar nodes were only copied, so they stay if anything else reads them."""
    still_read: set[Node] = set()
    seen_through_views = RegionSet()
    gone: dict[Node, Node] = {}
    for node in reversed(finder.nodes[-1].graph.nodes):
        tensor = finder.tensor.get(node, node)
        renames = tensor is not node and finder.ops[node].written is None
        if node in moved and is_scalar(node):
            goes = not (tensor in still_read or seen_through_views.touches(node, -1) or _may_raise(node))
        else:
            goes = node in moved or (renames and all(user in gone for user in node.users))
        if goes:
            gone[node] = tensor
            continue
        still_read.update(finder.tensor[argument] for argument in node.all_input_nodes)
        for argument in reads(node):
            seen_through_views.add(argument, 0)
    substitute(gone, (user for node in gone for user in node.users if user not in gone))
    for node in gone:
        node.graph.erase_node(node)
