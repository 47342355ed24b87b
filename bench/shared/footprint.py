"""The bytes that training holds, counted from the tensors themselves."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from typing_extensions import Self


@dataclass(frozen=True)
class Footprint:
    weights: int
    gradients: int
    # With masters, scales and step counts.
    state: int
    # fp32 gradients for an optimizer that is given the masters in place of the weights.
    gradient_copies: int

    @classmethod
    def of(cls, parameters: list[torch.Tensor], optimizer: torch.optim.Optimizer) -> Self:
        own = set(parameters)
        masters = [param for group in optimizer.param_groups for param in group["params"] if param not in own]
        return cls(
            weights=bytes_of(parameters),
            gradients=bytes_of([param.grad for param in parameters]),
            state=bytes_of([masters, optimizer.state]),
            gradient_copies=bytes_of([master.grad for master in masters]),
        )

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.state + self.gradient_copies

    @property
    def one_pass(self) -> int:
        """The traffic of reading everything once and writing all but the gradients."""
        return self.gradients + 2 * (self.weights + self.state)


def bytes_of(tree: object) -> int:
    """A tensor that appears twice, such as a shared table of quantisation levels, counts once."""
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in _plain_tensors(tree)}.values())


def _plain_tensors(tree: object) -> Iterator[torch.Tensor]:
    if hasattr(tree, "__tensor_flatten__"):
        # A quantised tensor reports the dtype that it stands for.
        yield from _plain_tensors([getattr(tree, name) for name in tree.__tensor_flatten__()[0]])
    elif isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, dict | list | tuple):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _plain_tensors(branch)
