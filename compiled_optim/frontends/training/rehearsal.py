"""Runs a new graph once on copies, since CANN compiles only then, and a failing graph may have written."""

import contextlib
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule


def can_rehearse(graph: GraphModule, inputs: Sequence[Any]) -> bool:
    """False if other ranks would have to take part, or if the inputs are not plain tensors with values."""
    modules = [module for module in graph.modules() if isinstance(module, GraphModule)]
    communicates = any("c10d" in str(node.target) for module in modules for node in module.graph.nodes)
    return not communicates and all(
        type(value) in (Tensor, torch.nn.Parameter) for value in inputs if isinstance(value, Tensor)
    )


@contextlib.contextmanager
def rehearsal(inputs: Sequence[Any], interchangeable: Container[int] = ()) -> Iterator[list[Any]]:
    """Gives stand-ins for `inputs`, and afterwards rewinds the random generators.

    Weights, and the inputs at the places in `interchangeable`, share one copy for each layout. So the
    stand-ins take about the memory of one layer, and not that of the model and its state.
    """
    copies: dict[Any, Tensor] = {}

    def stand_in(place: int, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        is_weight = isinstance(value, torch.nn.Parameter) and value.is_floating_point()
        layout = value.shape, value.stride(), value.dtype, value.device
        key = layout if is_weight or place in interchangeable else place
        if key not in copies:
            copies[key] = value.detach().clone()
        copy = copies[key].data.requires_grad_(value.requires_grad)
        return copy if value.is_leaf else copy.clone()  # A graph may write to an activation.

    devices = {value.device for value in inputs if isinstance(value, Tensor)}
    with contextlib.ExitStack() as stack:
        for device in devices:
            on_device = [] if device.type in ("cpu", "meta") else [device]
            stack.enter_context(torch.random.fork_rng(on_device, device_type=device.type))
        yield [stand_in(place, value) for place, value in enumerate(inputs)]
        for device in devices:
            if device.type not in ("cpu", "meta"):  # Launches are queued, and so are their errors.
                torch.get_device_module(device).synchronize(device)
