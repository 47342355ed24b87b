from collections import Counter

from tests.ascend.ge.hazards import lost_writes, unordered_readers


def counts(graphs):
    """GE compute nodes by type, summed over `graphs`."""
    return sum((Counter(graph.op_counts()) for graph in graphs), Counter())


def one_step(engine, twins):
    """The graphs that one more step runs, once per run."""
    before = len(engine.runs)
    twins.step()
    return engine.runs[before:]


def assert_safe(graphs):
    assert graphs
    for graph in graphs:
        assert unordered_readers(graph) == [], graph
        assert lost_writes(graph) == [], graph
