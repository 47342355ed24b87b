"""Record the graphs that torchair hands to the engine, be it CANN or the stand-in."""

import contextlib
import weakref
from dataclasses import dataclass, field
from unittest import mock

from tests.ascend.ge.graph import parse_graph


@dataclass
class Recording:
    graphs: list = field(default_factory=list)  # in the order loaded
    runs: list = field(default_factory=list)  # a graph per run, whenever that graph was loaded


# These outlive a recording because a compiled function can: it is lowered once and run much later.
_mutations_by_source = weakref.WeakKeyDictionary()
_graph_by_executor = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def record_graphs():
    """Yield a Recording that fills up inside the block. What torchair does is left unchanged."""
    from torchair._ge_concrete_graph import fx2ge_converter
    from torchair.core._backend import TorchNpuGraph

    recording = Recording()
    remove_assigns = fx2ge_converter._mapping_assign_op_to_graph_output
    load, run = TorchNpuGraph.load, TorchNpuGraph.run

    # The loaded graph has no Assign left, so this pass is the last place that shows what was asked for.
    def watch_remove_assigns(source):
        indexes = {f"{op.name}:0": op.attr["index"].i for op in source.op if op.type == "Data"}
        targets = [op.input[0] for op in source.op if op.type == "Assign"]
        assigned_outputs = remove_assigns(source)
        mutated_inputs = {indexes[target] for target in targets if target in indexes}
        _mutations_by_source[source] = mutated_inputs, dict(assigned_outputs)
        return assigned_outputs

    def watch_load(executor, source, options=None):
        graph = parse_graph(source.SerializeToString(), options or {})
        graph.mutated_inputs, graph.assigned_outputs = _mutations_by_source.get(source, (None, None))
        recording.graphs.append(graph)
        _graph_by_executor[executor] = graph
        return load(executor, source, options)

    def watch_run(executor, *args, **kwargs):
        if graph := _graph_by_executor.get(executor):
            graph.runs += 1
            recording.runs.append(graph)
        return run(executor, *args, **kwargs)

    with (
        mock.patch.object(fx2ge_converter, "_mapping_assign_op_to_graph_output", watch_remove_assigns),
        mock.patch.multiple(TorchNpuGraph, load=watch_load, run=watch_run),
    ):
        yield recording
