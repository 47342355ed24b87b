"""Turn each `_foreach_` op into one op per tensor.

    torch._foreach_add_([a, b], [x, y], alpha=s)    ->    a.add_(x, alpha=s); b.add_(y, alpha=s)

Ops that are not element-wise stay, such as `_foreach_norm`. So does a write to 0-d inputs, which is
how torch advances all its step counts in one launch.
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from compiled_optim._torch.tracing import OpOverload, overload_for
from compiled_optim.ir.ops import FORMULAS
from compiled_optim.passes.analysis.nodes import is_input, is_scalar, op_name, value_of
from compiled_optim.passes.splice import substitute

# For these, foreach takes the factor as its last positional argument.
_FACTOR_LAST = ("addcmul", "addcdiv")
# Unlike their namesakes, the foreach forms also accept numbers.
_RENAMED = {"maximum": "clamp_min", "minimum": "clamp_max"}


def unroll_foreach(gm: GraphModule) -> int:
    """Return the number of foreach ops unrolled."""
    return sum(
        _unroll(node) for node in list(gm.graph.nodes) if (op_name(node) or "").startswith("_foreach_")
    )


def _unroll(node: Any) -> bool:
    spelled = (op_name(node) or "").removeprefix("_foreach_")
    name, in_place = spelled.removesuffix("_"), spelled.endswith("_")
    args, kwargs = list(node.args), dict(node.kwargs)
    if name in _FACTOR_LAST and (len(args) == 4 or "scalars" in kwargs):
        kwargs["value"] = args.pop() if len(args) == 4 else kwargs.pop("scalars")
    lists = [value for value in args if isinstance(value, list | tuple)]
    if name not in FORMULAS or not lists or any(user.target is not operator.getitem for user in node.users):
        return False
    # A tensor of factors has one for each position, and a whole list may be a single node.
    if any(isinstance(v, Node) and not is_scalar(v) for v in (*args, *kwargs.values())):
        return False
    if in_place and all(is_scalar(tensor) and is_input(tensor) for tensor in lists[0]):
        return False

    name = _RENAMED.get(name, name) + "_" * in_place
    results = []
    with node.graph.inserting_before(node):
        for index in range(len(lists[0])):
            item_args = tuple(_at(value, index) for value in args)
            item_kwargs = {key: _at(value, index) for key, value in kwargs.items()}
            results.append(_single(node, name, item_args, item_kwargs))
            results[-1].stack_trace = node.stack_trace
            results[-1].meta["val"] = value_of(item_args[0]) if in_place else value_of(node)[index]
    items = {item: results[item.args[1]] for item in node.users}
    substitute(items, (user for item in items for user in item.users))
    for item in items:
        node.graph.erase_node(item)
    node.graph.erase_node(node)
    return True


def _at(value: Any, index: int) -> Any:
    return value[index] if isinstance(value, list | tuple) else value


def _single(node: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
    """Add the op for one tensor: an ATen overload in an ATen graph, and otherwise a Python call."""
    if isinstance(node.target, OpOverload):
        values: Any = torch.fx.node.map_arg((args, kwargs), value_of)
        return node.graph.call_function(overload_for(getattr(torch.ops.aten, name), *values), args, kwargs)
    if name.endswith("_"):
        return node.graph.call_method(name, args, kwargs)
    return node.graph.call_function(getattr(torch, name), args, kwargs)
