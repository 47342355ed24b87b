"""Python time of one AdamW step on the `ascend` target: `python -m tests.ascend.host_time`.

The real torchair builds and calls the graph, whose run is left out. The tensors are GPT-2's 148, made tiny.
"""

import statistics
import time

import compiled_optim as co
from bench.shared.parameter_sets import gpt2_shapes
from compiled_optim.step import native_scan
from tests.ascend import native_stand_in
from tests.ascend.load_torchair import load_torchair
from tests.support.twins import give_gradients, parameters

ROUNDS = 200


def main():
    assert load_torchair() == "cpu", "on an NPU, time the step with co.benchmark"
    give_gradients(params := parameters(gpt2_shapes(width=4, vocabulary=9, positions=5)))
    optimizer = co.compile_step(co.AdamW(params), "ascend", None, True)
    optimizer.step()  # The kernel's check on first use needs a graph that runs.
    native_scan.loading().result()
    engine, results, samples = native_stand_in.TorchNpuGraphBase, [], []
    run = engine.run
    engine.run = lambda *arguments: results.append(run(*arguments)) or results[0]
    optimizer.step()
    engine.run = lambda *_: results[0]
    for round_number in range(ROUNDS):
        optimizer.param_groups[0]["lr"] = 1 / (1000 + round_number)
        start = time.thread_time()
        optimizer.step()
        samples.append(time.thread_time() - start)
    print(f"{len(params)} tensors: {statistics.median(samples) * 1e3:.2f} ms")
    return optimizer


if __name__ == "__main__":
    main()
