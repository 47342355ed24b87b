"""Stands in for a machine with two NPUs: `cpu` tensors are on npu:1, and `meta` tensors on npu:0.

As in a process that never calls `set_device`, npu:0 is current. Nothing switches devices by itself.
"""

import contextlib

from compiled_optim.targets.ascend import device

_INDICES = {"meta": 0, "cpu": 1}


class TwoNpus:
    def __init__(self, monkeypatch):
        self._monkeypatch, self.launches = monkeypatch, 0
        self.set_device(0)
        monkeypatch.setattr(device, "npu_index", lambda place: _INDICES[place.type])
        monkeypatch.setattr(device, "_npu", lambda: self)

    def set_device(self, index):
        self.current = index
        self._monkeypatch.setenv("ASCEND_DEVICE_ID", str(index))  # Without torch_npu, torchair reads this.

    @contextlib.contextmanager
    def device(self, index):
        previous = self.current
        self.set_device(index)
        try:
            yield
        finally:
            self.set_device(previous)

    def launch(self, tensors, on=None):
        """Work runs on the current NPU, or the one that it is bound to, whatever addresses it is given."""
        places = {
            self.current,
            self.current if on is None else on,
            *(_INDICES[t.device.type] for t in tensors),
        }
        if len(places) > 1:
            raise SystemExit("one NPU was given another's addresses")  # No fallback may catch it.
        self.launches += 1
