"""Host time of one AdamW step, with no device work: `python -m tests.targets.triton.host_time`.

Ours launches through the stand-in driver. torch's `fused=True` has its two ops replaced by nothing, which
leaves its Python. So has a replay its graph. All step over small CPU tensors.
"""

import statistics
import sys
import time
import types

from tests.targets.triton.install import triton_folder

ROUNDS = 200


def main():
    sys.path.insert(0, str(triton_folder()))
    import pytest
    import torch

    import compiled_optim as co
    from compiled_optim.frontends import capture
    from compiled_optim.step import native_scan
    from tests.support.twins import give_gradients, parameters
    from tests.targets.triton.driver import stand_in

    def replaying(params):
        optimizer = co.compile_step(co.AdamW(params, capturable=True), "triton", None, True)
        return types.SimpleNamespace(param_groups=optimizer.param_groups, step=co.capture(optimizer))

    builders = {
        "torch fused=True, Python only": lambda p: torch.optim.AdamW(p, fused=True),
        "triton, fused=True": lambda p: co.compile_step(co.AdamW(p, fused=True), "triton", None, True),
        "triton, counts on the host": lambda p: co.compile_step(co.AdamW(p), "triton", None, True),
        "triton, fused=True, clipped": lambda p: co.compile_step(
            co.AdamW(p, fused=True), "triton", 1.0, True
        ),
        "triton, a replay of capture": replaying,
        "cpu target, with its kernel": lambda p: co.compile_step(co.AdamW(p), "cpu", None, True),
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        driver = stand_in(monkeypatch)
        monkeypatch.setattr(capture, "record", lambda step, device: step() or (lambda: None))
        for op in ("_fused_adamw_", "_foreach_add_"):
            monkeypatch.setattr(torch, op, lambda *args, **kwargs: None)
        native_scan.loading().result()
        for count in (148, 1000):
            optimizers, samples = {}, {label: [] for label in builders}
            for label, build in builders.items():
                give_gradients(params := parameters([(8,)] * count))
                optimizers[label] = build(params)
            for round_number in range(ROUNDS):
                driver.calls.clear()
                for label, optimizer in optimizers.items():
                    # A schedule, so that the scalars are uploaded in every step.
                    optimizer.param_groups[0]["lr"] = 1 / (1000 + round_number)
                    start = time.thread_time()
                    optimizer.step()
                    samples[label].append(time.thread_time() - start)
            for label, seconds in samples.items():
                print(f"{count:>5} tensors  {label:<30}{statistics.median(seconds) * 1e3:7.3f} ms")


if __name__ == "__main__":
    main()
