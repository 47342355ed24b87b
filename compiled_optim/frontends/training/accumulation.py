"""Counts the calls of an accumulation, and notices if the user has cleared its sums in between."""

from typing import Any

from torch import Tensor

from compiled_optim._torch.tensors import version_of


class Accumulation:
    def __init__(self, length: int) -> None:
        self._length, self._calls = length, 0
        # What the last call left: each parameter and its sum, with their versions.
        self._left: list[tuple[Tensor, Tensor, int, int]] = []

    def is_last_call(self) -> bool:
        """Whether the next call updates."""
        self._notice_clearing()
        self._left = []
        return self._calls + 1 == self._length

    def _notice_clearing(self) -> None:
        """A step by hand has ended the accumulation, and a new one begins."""
        left = self._left
        if left and all(_is_cleared(param, grad, version) for param, grad, _, version in left):
            self._calls, self._left = 0, []
            has_stepped = any(version_of(param) != version for param, _, version, _ in left)
            # A step by hand that was skipped for an overflow has moved no weight.
            if not has_stepped and all(grad.is_sparse or grad.isfinite().all() for _, grad, _, _ in left):
                raise RuntimeError(
                    f"With accumulate={self._length}, the gradients were cleared before their update. "
                    "Remove zero_grad() from the loop: each update clears them"
                )

    def count_call(self, params: list[Tensor]) -> None:
        self._calls = (self._calls + 1) % self._length
        self._note_sums(params)

    def state_dict(self, params: list[Tensor]) -> dict[str, Any]:
        self._notice_clearing()
        sums = {place: p.grad.clone() for place, p in enumerate(params) if self._calls and p.grad is not None}
        return {"accumulate": self._length, "calls": self._calls, "sums": sums}

    def load_state_dict(self, saved: dict[str, Any], params: list[Tensor]) -> None:
        if saved.keys() != {"accumulate", "calls", "sums"}:
            raise ValueError("This is not the state_dict of a training step")
        if saved["calls"] and saved["accumulate"] != self._length:
            raise ValueError(f"The checkpoint is part of the way through accumulate={saved['accumulate']}")
        for place, total in saved["sums"].items():
            if place >= len(params) or total.shape != params[place].shape:
                raise ValueError(f"The checkpoint's sum of gradients does not fit parameter {place}")
        sums = {}
        for place, total in saved["sums"].items():
            dtype = getattr(params[place], "grad_dtype", params[place].dtype)
            sums[place] = total.to(params[place].device, dtype, copy=True)
        for place, param in enumerate(params):
            param.grad = sums.get(place)
        self._calls = saved["calls"]
        self._note_sums(params)

    def _note_sums(self, params: list[Tensor]) -> None:
        summed = [(param, param.grad) for param in params if self._calls and param.grad is not None]
        self._left = [(param, grad, version_of(param), version_of(grad)) for param, grad in summed]


def _is_cleared(param: Tensor, grad: Tensor, version: int) -> bool:
    return param.grad is None or (param.grad is grad and version_of(grad) != version and not grad.any())
