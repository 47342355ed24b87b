"""Graphs for tests of single passes, and the check that a pass keeps their numbers."""

import copy

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from compiled_optim import passes
from compiled_optim.passes.analysis.nodes import op_name


def tensors(count, shape=(6,), dtype=torch.float32):
    return [torch.rand(shape).add(0.1).to(dtype) for _ in range(count)]


def scalar(value):
    return torch.tensor(value, dtype=torch.float64)


def applied(apply, function, inputs, before=()):
    """Trace `function`, run the passes `before` and then `apply`, and compare with eager."""
    gm = make_fx(function, tracing_mode="fake")(*inputs)
    matches = passes.run_passes(gm, [*before, apply])[-1].matches
    actual, expected = copy.deepcopy(inputs), copy.deepcopy(inputs)
    torch.testing.assert_close((gm(*actual) or 0, actual), (function(*expected) or 0, expected))
    return gm, matches


def applied_by_dynamo(pass_list, function, *calls):
    """The same for the last graph that Dynamo traces over several calls."""
    found = []

    def backend(gm, inputs):
        with torch._guards.tracing(None):
            found.append((gm, passes.run_passes(gm, pass_list)[-1].matches))
        return gm.forward

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for inputs in calls:
        actual, expected = copy.deepcopy(inputs), copy.deepcopy(inputs)
        torch.testing.assert_close((compiled(*actual) or 0, actual), (function(*expected) or 0, expected))
    return found[-1]


def ops(gm):
    calls = [node for node in gm.graph.nodes if node.op.startswith("call")]
    return [op_name(node) or getattr(node.target, "__name__", node.target).split(".")[0] for node in calls]
