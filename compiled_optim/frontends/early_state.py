"""State that `capture` makes ahead of the first step, and which must start from that step's options."""

import torch
from torch import Tensor

from compiled_optim.state.init import init_or_convert_state
from compiled_optim.step.selection import GroupSlice


class EarlyState:
    """ASGD and Rprop start from the lr, which a scheduler may set after the recording."""

    def __init__(self, slices: list[GroupSlice]) -> None:
        # For each parameter that has no state yet, by its position, the options that will start it.
        self._options = {}
        for part in slices:
            options = {k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in part.options.items()}
            for index, param in zip(part.indices, part.params, strict=True):
                if not part.state.get(param) and part.spec.rule.initial(part.options):
                    self._options[index] = options

    def restart(self, slices: list[GroupSlice]) -> None:
        """Once, start that state from the present options, unless it has been stepped, loaded or edited."""
        options, self._options = self._options, {}
        for part in slices if options else ():
            for index, param in zip(part.indices, part.params, strict=True):
                if index in options:
                    old, new = (
                        init_or_convert_state(part.spec, given, param, {})
                        for given in (options[index], part.options)
                    )
                    _restart(part.state[param], old, new)


def _restart(state: dict[str, Tensor], old: dict[str, Tensor], new: dict[str, Tensor]) -> None:
    changed = [key for key in new if not _same_bits(old[key], new[key])]
    if all(_same_bits(state[key], old[key]) for key in old if key in changed or key == "step"):
        for key in changed:
            state[key].copy_(new[key])


def _same_bits(first: Tensor, second: Tensor) -> bool:
    """Meta tensors have none that could differ."""
    # `contiguous` would keep the stride of one element or none, which a view as bytes refuses.
    flat = (tensor.flatten().clone(memory_format=torch.contiguous_format) for tensor in (first, second))
    return first.is_meta or torch.equal(*(tensor.view(torch.uint8) for tensor in flat))
