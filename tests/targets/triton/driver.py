"""A stand-in for Triton's driver. Kernels are compiled for real, and launches are checked and recorded.

It computes nothing, so a program's trial fails on it unless the test leaves that out.
"""

import contextlib
import types
from typing import NamedTuple

import torch

_POINTERS = {"*i32": torch.int32, "*i64": torch.int64, "*fp32": torch.float32, "*fp64": torch.float64}
GPUS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


class Call(NamedTuple):
    name: str
    programs: int
    device: int
    stream: int
    arguments: tuple


class Driver:
    """Its devices' memory is the host's."""

    def __init__(self, gpu):
        from triton.backends.compiler import GPUTarget

        self.target, self.device, self.is_capturing = GPUTarget(*GPUS[gpu]), 0, False
        self.streams = {0: 100, 1: 101}
        self.calls, self.loaded = [], []
        # The devices that have a context, which takes memory there.
        self.contexts = set()
        self.utils = types.SimpleNamespace(
            load_binary=self._load,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 48 * 1024},
        )

    def get_current_target(self):
        return self.target

    def get_active_torch_device(self):
        return torch.device("cpu")

    def get_current_device(self):
        return self.device

    def set_current_device(self, device):
        self.device = device
        self.contexts.add(device)

    @contextlib.contextmanager
    def _on(self, device):
        """As `torch.cuda.device`, it makes no context on the device that it returns to."""
        previous = self.device
        self.set_current_device(device)
        try:
            yield
        finally:
            self.device = previous

    def pin(self, tensor):
        """As with torch 2.10."""
        if self.is_capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        return tensor

    def get_current_stream(self, device):
        return self.streams[device]

    def get_device_interface(self):
        return types.SimpleNamespace(device=self._on, is_current_stream_capturing=lambda: self.is_capturing)

    def _load(self, name, binary, shared, device):
        assert binary[:4] == b"\x7fELF" and not self.is_capturing
        self.loaded.append(name)
        return object(), (name, device), 0, 0, 1024

    def launcher_cls(self, source, metadata):
        kinds = list(source.signature.values())

        def launch(x, y, z, stream, function, packed, launch_metadata, enter, leave, *arguments):
            name, device = function
            assert device == self.device, "a function is valid only on the device that loaded it"
            assert stream == self.streams[device] and 0 < x < 2**31 and y == z == 1
            for kind, value in zip(kinds, arguments, strict=True):
                assert 0 <= value < 2**31 if kind == "i32" else value.dtype == _POINTERS[kind]
            self.calls.append(Call(name, x, device, stream, arguments))

        return launch

    def launches(self, work):
        self.calls.clear()
        work()
        return [call.name for call in self.calls]


def stand_in(monkeypatch, gpu="sm_90", trials=False):
    """Make a new driver the active one, in a process that has loaded no kernel as far as it can tell."""
    import triton

    from compiled_optim.targets import pinned
    from compiled_optim.targets.triton import runtime, target

    driver = Driver(gpu)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: driver.pin(tensor))
    monkeypatch.setattr(pinned, "MEMORY", pinned.PinnedMemory())
    monkeypatch.setattr(target, "PROGRAMS", {})
    runtime.load_source.cache_clear()
    if not trials:
        monkeypatch.setattr(target, "try_kernel", lambda *_: None)
    return driver
