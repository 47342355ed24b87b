"""Finds nodes that share their argument's memory once torchair has lowered them."""

from typing import Any

import torch
from torch.fx import Node

from compiled_optim._torch.tracing import OpOverload

aten = torch.ops.aten
_ALIASING = (
    aten.reshape.default,
    aten._unsafe_view.default,
    aten.clone.default,
    aten.lift_fresh_copy.default,
)


def aliased(node: Any) -> Node | None:
    """The argument whose memory `node` may share."""
    if node.target is aten.copy.default:
        return node.args[1] if isinstance(node.args[1], Node) else None
    is_view = isinstance(node.target, OpOverload) and node.target.is_view
    return node.args[0] if is_view or node.target in _ALIASING else None


def origin(node: Node) -> Node:
    while (source := aliased(node)) is not None:
        node = source
    return node


def readers(node: Node) -> list[Node]:
    """The nodes that read this value, directly or through aliases. Writing to it does not count."""
    found = []
    for user in node.users:
        if aliased(user) is node:
            found += readers(user)
        elif user.target not in (aten.copy_.default, aten.copy.default) or user.args[1] is node:
            found.append(user)
    return list(dict.fromkeys(found))
