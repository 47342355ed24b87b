"""Stands in for `torchair.core._torchair`, torchair's bridge to CANN. The names are torchair's."""

from tests.ascend.ge.graph import parse_graph
from tests.ascend.ge.interpreter import check_graph, run_graph
from tests.ascend.ge.prototypes import find_prototype


class _AnyDataType:
    def __getattr__(self, name):
        return name


# Read at import, by a part of torchair that no graph uses.
TorchDataType = _AnyDataType()


def InitializeGraphEngine(options):
    pass


def FinalizeGraphEngine():
    pass


def check_cann_compat(op_type, optional_inputs, optional_attrs):
    """Return the reason why this CANN is too old for the op, which is never."""
    return ""


def get_registered_ir_def(op_type):
    prototype = find_prototype(op_type)
    if prototype is None:
        return "ERROR", [], [], []
    return "SUCCESS", prototype.inputs, prototype.outputs, prototype.attrs


class TorchNpuGraphBase:
    def __init__(self, name):
        self._graph = None

    def load(self, serialized, options, input_placements, output_dtypes, executor_type):
        self._graph = parse_graph(serialized, options)

    def set_hint_shape(self, input_shapes, output_shapes):
        pass

    def compile(self):
        check_graph(self._graph)

    def run(self, arguments):
        inputs, assigned_outputs, _stream = arguments
        return run_graph(self._graph, inputs, assigned_outputs)
