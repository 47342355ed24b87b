"""Counts the calls of an accumulation, and notices if the user has cleared its sums in between."""

from torch import Tensor

from compiled_optim._torch.tensors import version_of


class Accumulation:
    def __init__(self, length: int) -> None:
        self._length, self._calls = length, 0
        # What the last call left: each parameter and its sum, with their versions.
        self._left: list[tuple[Tensor, Tensor, int, int]] = []

    def is_last_call(self) -> bool:
        """Whether the next call updates. A step by hand has ended the accumulation, and a new one begins."""
        left, self._left = self._left, []
        if left and all(_is_cleared(param, grad, version) for param, grad, _, version in left):
            self._calls = 0
            has_stepped = any(version_of(param) != version for param, _, version, _ in left)
            # A step by hand that was skipped for an overflow has moved no weight.
            if not has_stepped and all(grad.is_sparse or grad.isfinite().all() for _, grad, _, _ in left):
                raise RuntimeError(
                    f"With accumulate={self._length}, the gradients were cleared before their update. "
                    "Remove zero_grad() from the loop: each update clears them"
                )
        return self._calls + 1 == self._length

    def count_call(self, params: list[Tensor]) -> None:
        self._calls = (self._calls + 1) % self._length
        summed = [(param, param.grad) for param in params if self._calls and param.grad is not None]
        self._left = [(param, grad, version_of(param), version_of(grad)) for param, grad in summed]


def _is_cleared(param: Tensor, grad: Tensor, version: int) -> bool:
    return param.grad is None or (param.grad is grad and version_of(grad) != version and not grad.any())
