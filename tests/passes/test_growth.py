"""The passes' work grows in proportion to the graph. Work is the number of function calls, in Python or C."""

import cProfile
import operator

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from compiled_optim import passes
from tests.support.graphs import applied, tensors


def traced(function, inputs):
    """As Dynamo would, with Python's own calls, at a fraction of its cost."""
    graph = torch.fx.Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    results = function(*(torch.fx.Proxy(graph.placeholder(f"x{i}"), tracer) for i in range(len(inputs))))
    graph.output(tuple(result.node for result in results))
    gm = torch.fx.GraphModule({}, graph)
    interpreter = torch.fx.Interpreter(gm, garbage_collect_values=False)
    interpreter.run(*inputs)
    for node, value in interpreter.env.items():
        node.meta["val"] = value
    return gm


def clipped_step(count):
    """Weights in one flat buffer, a global norm summed in a loop, a list of norms, and returned state."""

    def step(*inputs):
        params, grads = inputs[:count], inputs[count:]
        norms = torch._foreach_norm(grads)
        clip = 1 / sum(norms[index] for index in range(count))
        updates = [grad * clip for grad in grads]
        torch._foreach_sub_(params, updates)
        return updates

    with FakeTensorMode():
        flat = torch.zeros(4 * count)
        return traced(step, [*flat.split(4), *(torch.zeros(4) for _ in range(count))])


def newton(rounds):
    def step(p, a):
        y = 1 / a
        for _ in range(rounds):
            y = y * (2 - a * y)
        p.mul_(y)
        return []

    with FakeTensorMode():
        return traced(step, [torch.zeros(4), torch.zeros(())])


def work(gm):
    with cProfile.Profile() as profile:
        reports = passes.run_passes(gm, passes.GRAPH_PASSES)
    fused = next(report.matches for report in reports if report.name == "fuse_elementwise")
    return sum(entry.callcount for entry in profile.getstats()), fused


def test_a_thousand_tensors_cost_at_most_12_times_a_hundred():
    (small, few), (large, many) = work(clipped_step(100)), work(clipped_step(1000))
    assert (few, many) == (100, 1000) and large <= 12 * small


def test_a_long_chain_of_scalars_that_are_each_read_twice():
    (small, few), (large, many) = work(newton(50)), work(newton(200))
    assert (few, many) == (1, 1) and large <= 4.8 * small


@pytest.mark.parametrize("add", [operator.add, operator.iadd])
@pytest.mark.parametrize("count", [2, 9])
def test_a_norm_summed_in_a_loop_is_right_whether_or_not_chains_copy_it(count, add):
    def step(*inputs):
        total = torch.zeros(())
        for grad in inputs[count:]:
            total = add(total, grad.square().sum())
        clip = total.rsqrt()
        for param, grad in zip(inputs[:count], inputs[count:], strict=True):
            param.sub_(grad * clip)

    gm, matches = applied(passes.fuse_elementwise, step, tensors(2 * count))
    (fused,) = gm.graph.find_nodes(op="call_module")
    assert matches == count and len(fused.args[0][0]) == (2 if count == 2 else 1)
