"""Pinned copies of host tensors, from which an upload does not wait for the device."""

import threading

import torch
from torch import Tensor

# The tables of a step over a thousand tensors take under a tenth of this.
SPARE_BYTES = 4 << 20
_ALIGNMENT = 64


class PinnedMemory:
    """Makes pinned copies. It keeps spare memory, since torch 2.10 and older cannot pin while recording."""

    def __init__(self) -> None:
        self._spare: Tensor | None = None
        # A graph reads these at each replay, and nothing tells when the last of its replays is over.
        self._recorded: list[Tensor] = []
        self._lock = threading.Lock()

    def copy_of(self, tensor: Tensor, is_recording: bool) -> Tensor:
        if is_recording:
            self._recorded.append(copy := self._lasting_copy_of(tensor))
            return copy
        # A fake tensor means a trace, which would make a fake spare.
        if self._spare is None and type(tensor) is Tensor:
            with torch.inference_mode(False):
                self._spare = torch.empty(SPARE_BYTES, dtype=torch.uint8, device="cpu").pin_memory()
        return tensor.pin_memory()

    def _lasting_copy_of(self, tensor: Tensor) -> Tensor:
        with self._lock:
            spare, size = self._spare, tensor.nbytes
            if spare is not None and size <= len(spare):
                self._spare = spare[size + -size % _ALIGNMENT :]
                return spare[:size].view(tensor.dtype).view(tensor.shape).copy_(tensor)
            self._spare = None
        try:
            return tensor.pin_memory()
        except RuntimeError as error:
            raise RuntimeError(
                f"Recordings have used up the {SPARE_BYTES >> 20} MiB of pinned memory kept for them, "
                "and torch before 2.11 cannot pin more while it records"
            ) from error


MEMORY = PinnedMemory()
