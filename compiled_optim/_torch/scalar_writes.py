"""Keeps Dynamo from dropping writes to 0-d fp64 CPU tensors, for our backends and our optimizers only.

Dynamo wraps a float in such a tensor, and AOTAutograd takes every such input for a float. It has Dynamo trace
again, and remove each node that stands for that input and is used by nothing but `item`. An in-place op
returns its input, so `count.add_(1)` is such a node.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch._dynamo.output_graph import OutputGraph


@functools.cache
def keep_scalar_writes(is_our_trace: Callable[[Any], bool]) -> None:
    """Install the patch. A backend cannot: the nodes are gone before it gets the graph."""
    remove_floats: Any = getattr(OutputGraph, "remove_tensorify_specialized_graphargs", None)
    if remove_floats is None:
        return

    def remove_only_inputs(output: Any) -> None:
        ops = (
            [node for node in output.graph.nodes if node.op != "placeholder"] if is_our_trace(output) else []
        )
        hidden = {node: node.meta.pop("example_value") for node in ops if "example_value" in node.meta}
        try:
            remove_floats(output)
        finally:
            for node, example in hidden.items():
                node.meta["example_value"] = example

    OutputGraph.remove_tensorify_specialized_graphargs = remove_only_inputs  # type: ignore[assignment]
