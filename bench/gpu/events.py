"""The time that a device spends on some work, without the time that the host takes to queue it."""

from collections.abc import Callable

import torch

from bench.shared.errors import BenchError
from compiled_optim.measure.timing import seconds_taken

BALLAST_BYTES = 512 * 2**20
# A driver's queue holds about a thousand launches, and the host waits once it is full.
_MOST_PASSES = 512


class DeviceTimer:
    """Keeps the device busy while the host queues the work, so that it never waits between the two events."""

    def __init__(self, device: str) -> None:
        self._device, self._passes = device, 4
        self._ballast = torch.ones(0 if device == "cpu" else BALLAST_BYTES // 4, device=device)

    def seconds(self, work: Callable[[], object]) -> float:
        if self._device == "cpu":
            return seconds_taken(work, self._device)
        module = torch.get_device_module(self._device)
        while self._passes <= _MOST_PASSES:
            start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
            for _ in range(self._passes):
                self._ballast.neg_()
            start.record()
            work()
            end.record()
            has_waited = start.query()
            end.synchronize()
            if not has_waited:
                return start.elapsed_time(end) / 1000
            self._passes *= 2
        raise BenchError("the host never got ahead of the device, as when a step reads a value back")
