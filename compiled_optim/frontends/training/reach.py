"""Keeps a compiled graph from giving gradients to inputs that the loss does not reach.

A compiled graph is one node to autograd, which fills in zeros for its outputs that got no gradient. A head
outside the loss would then have a zero gradient where eager mode gives None, and an optimizer would decay it.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.fx import GraphModule

from compiled_optim._torch.tensors import has_tensor_hooks
from compiled_optim._torch.tracing import fakes_of, on_fakes
from compiled_optim.frontends.training.joint import held_tensors

# Maps (autograd node, output number) to the place of a graph's input.
_Edges = dict[tuple[Any, int], int]


def with_eager_gradients(
    graph: GraphModule, example_inputs: Sequence[Any], backend: Callable[..., Any]
) -> Callable[..., Any]:
    """Compile with `backend`, so that only inputs which the backward pass reaches get a gradient."""
    held = list(held_tensors(graph).values())
    sources, always = _sources(graph, [*example_inputs, *held])
    used, inputs = always.union(*sources), [*example_inputs, *held]
    optional = {place for places in filter(None, sources) for place in used - places - always}
    if any(has_tensor_hooks(inputs[place]) for place in optional):
        raise RuntimeError("a gradient hook would be called for a weight that the loss may not reach")
    compiled = backend(graph, example_inputs)

    def run(*inputs: Any) -> Any:
        # Detach unused inputs, so that not even their hooks are called.
        inputs = tuple(x.detach() if is_tracked(x) and i not in used else x for i, x in enumerate(inputs))
        if not optional:
            return compiled(*inputs)
        edges, reached = _edges([*inputs, *held]), set(always)
        outputs = compiled(*inputs)
        tracked = [(out, places) for out, places in zip(outputs, sources, strict=True) if is_tracked(out)]
        for output, places in tracked:
            if output.grad_fn is not None:
                output.register_hook(functools.partial(_note, reached, places))
        for node in _walk([output for output, _ in tracked], edges)[0]:
            places_of_edges = [edges.get(edge) for edge in node.next_functions]
            node.register_hook(functools.partial(_drop, reached, places_of_edges))
        return outputs

    return run


def _note(reached: set[int], places: set[int], grad: Tensor | None) -> None:
    if grad is not None:
        reached |= places


def _drop(reached: set[int], places: list[int | None], grads: Sequence[Any], _: Any) -> tuple[Any, ...]:
    pairs = zip(places, grads, strict=True)
    return tuple(grad if place is None or place in reached else None for place, grad in pairs)


def _sources(graph: GraphModule, inputs: list[Any]) -> tuple[list[set[int]], set[int]]:
    """Returns the inputs that each output depends on, and those that any write to an input depends on."""
    fakes, names = fakes_of(inputs, is_static=False), list(held_tensors(graph))
    count = len(fakes) - len(names)
    with on_fakes(fakes), outside_checkpoints():
        copies = list(map(_copy, fakes))  # The backend gets the same fakes, and the graph may write to them.
        edges, histories = _edges(copies), [getattr(copy, "grad_fn", None) for copy in copies]
        held = dict(zip(names, copies[count:], strict=True))
        outputs = torch.func.functional_call(graph, held, tuple(copies[:count]))
        pairs = zip(copies, histories, strict=True)
        written = [copy for copy, history in pairs if getattr(copy, "grad_fn", None) is not history]
        return [_walk([output], edges)[1] for output in outputs], _walk(written, edges)[1]


def outside_checkpoints() -> saved_tensors_hooks:
    """A context that hides a trial run from any checkpoint around it, which would count its saved tensors."""
    return saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def _copy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.is_leaf:
        return value.detach().requires_grad_(value.requires_grad)
    with torch.enable_grad():
        return value.detach().requires_grad_().clone()


def is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _edges(inputs: Sequence[Any]) -> _Edges:
    return {tuple(get_gradient_edge(x)[:2]): place for place, x in enumerate(inputs) if is_tracked(x)}  # type: ignore[misc]


def _walk(outputs: Iterable[Any], edges: _Edges) -> tuple[set[Any], set[int]]:
    """Autograd's nodes between `outputs` and the inputs, and the places of the inputs that are reached."""
    pending, nodes, places = list(_edges(list(outputs))), set(), set()
    while pending:
        if (edge := pending.pop()) in edges:
            places.add(edges[edge])
        elif edge[0] is not None and edge[0] not in nodes:
            nodes.add(edge[0])
            pending += edge[0].next_functions
    return nodes, places
