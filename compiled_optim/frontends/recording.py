"""Records a function's device work as a graph, where the device has graphs."""

from collections.abc import Callable

import torch

_GRAPH_TYPES = {"cuda": "CUDAGraph", "npu": "NPUGraph"}


def record(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """`step` runs once beforehand, since nothing may compile or load while a graph is recorded."""
    if device.type not in _GRAPH_TYPES:
        step()
        return step
    module = torch.get_device_module(device)
    with module.device(device):
        side = module.Stream()
        side.wait_stream(module.current_stream())
        with module.stream(side):
            step()
        module.current_stream().wait_stream(side)
        graph = getattr(module, _GRAPH_TYPES[device.type])()
        with module.graph(graph):
            step()
    return graph.replay
