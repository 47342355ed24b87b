"""Copies a compiled graph's outputs where the compiler has aliased tensors that eager mode keeps apart."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from compiled_optim.frontends.dynamo.graph_inputs import GraphInputs, has_plain_memory
from compiled_optim.passes.analysis.memory import regions
from compiled_optim.passes.analysis.nodes import is_input, value_of


def unalias_outputs(gm: GraphModule) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator for what `gm` compiles to, which may return `x` for `x * 1`, or one tensor for two."""
    given = {region.storage for node in filter(is_input, gm.graph.nodes) for region in regions(node)}
    new: dict[Any, list[int]] = defaultdict(list)
    returned: Any = gm.graph.output_node().args[0]
    for index, node in enumerate(returned or ()):
        for region in regions(node) if has_plain_memory(value_of(node)) else ():
            if region.storage not in given:
                new[region.storage].append(index)
    inputs, groups = GraphInputs(gm), list(new.values())

    def run(compiled: Callable[..., Any], *args: Any) -> Any:
        results = list(compiled(*args))
        taken = {tensor.untyped_storage().data_ptr() for tensor in inputs.tensors(args)}
        for group in groups:
            address = results[group[0]].untyped_storage().data_ptr()
            if address and address in taken:
                for index, copy in zip(group, _copies([results[index] for index in group]), strict=True):
                    results[index] = copy
            taken.add(address)
        return tuple(results)

    return lambda compiled: functools.partial(run, compiled) if groups else compiled


def _copies(views: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies that share memory with each other as these do, unless autograd must follow them."""
    if len(views) == 1 or any(view.requires_grad for view in views):
        return [view.clone() for view in views]
    storage = views[0].untyped_storage().clone()
    return [v.new_empty(0).set_(storage, v.storage_offset(), v.shape, v.stride()) for v in views]
