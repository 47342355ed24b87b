"""Records a function's device work as a graph, where the device has graphs."""

from collections.abc import Callable

import torch

from compiled_optim.targets.device_graphs import GRAPH_TYPES


def record(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Record `step`, and return its replay. It runs once first, since nothing may compile while recording."""
    if device.type not in GRAPH_TYPES:
        step()
        return step
    module = torch.get_device_module(device)
    with module.device(device):
        side = module.Stream()
        side.wait_stream(module.current_stream())
        with module.stream(side):
            step()
        module.current_stream().wait_stream(side)
        graph = getattr(module, GRAPH_TYPES[device.type])()
        # Given no stream, torch takes one that is on the device of the process's first recording.
        with module.graph(graph, stream=side):
            step()
    return graph.replay
