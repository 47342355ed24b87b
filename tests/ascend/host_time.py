"""Python time of one AdamW step on the `ascend` target: `python -m tests.ascend.host_time [COMMIT]`.

The real torchair builds and calls the graph, whose run is left out. The tensors are GPT-2's 148, made tiny.
With a commit, its step and today's take turns in one process.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import compiled_optim as co
from bench.baseline.cli import load_commit
from bench.shared.parameter_sets import gpt2_shapes
from compiled_optim.step import native_scan
from tests.ascend import native_stand_in
from tests.ascend.load_torchair import load_torchair
from tests.support.twins import give_gradients, parameters

ROUNDS = 1000


def stepped_once(library):
    """The kernel's check on first use needs a graph that runs."""
    give_gradients(params := parameters(gpt2_shapes(width=4, vocabulary=9, positions=5)))
    optimizer = library.compile_step(library.AdamW(params), "ascend", None, True)
    optimizer.step()
    return optimizer


def leave_graph_runs_out():
    """Each graph runs once more, and then repeats its results."""
    engine, results = native_stand_in.TorchNpuGraphBase, {}
    run = engine.run

    def run_once(graph, *arguments):
        if graph not in results:
            results[graph] = run(graph, *arguments)
        return results[graph]

    engine.run = run_once


def median_seconds(optimizers):
    samples = {name: [] for name in optimizers}
    for round_number in range(ROUNDS):
        for name, optimizer in optimizers.items():
            optimizer.param_groups[0]["lr"] = 1 / (1000 + round_number)
            start = time.thread_time()
            optimizer.step()
            samples[name].append(time.thread_time() - start)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def main(commit=None):
    assert load_torchair() == "cpu", "on an NPU, time the step with co.benchmark"
    with tempfile.TemporaryDirectory() as folder:
        libraries = {"now": co, commit: load_commit(commit, Path(folder))} if commit else {"now": co}
        optimizers = {name: stepped_once(library) for name, library in libraries.items()}
        native_scan.loading().result()
        leave_graph_runs_out()
        medians = median_seconds(optimizers)
    for name, seconds in medians.items():
        print(f"{name}: {seconds * 1e3:.3f} ms")
    if commit:
        print(f"ratio: {medians['now'] / medians[commit]:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
