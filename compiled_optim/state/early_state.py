"""Re-initialises the state that `capture` made early, from the options of the first real step."""

from typing import Any

import torch
from torch import Tensor

from compiled_optim.rules.rule import Group
from compiled_optim.state.init import init_or_convert_state
from compiled_optim.state.spec import spec_of


class EarlyState:
    """Tracks state that starts from an option, as ASGD's does from the lr, which a scheduler may change."""

    def __init__(self) -> None:
        # By the id of each parameter whose state no step has touched, the options that it started from.
        self.started_from: dict[int, Group] = {}

    def mark(self, param: Tensor, options: Group) -> None:
        copies = {key: v.detach().clone() if isinstance(v, Tensor) else v for key, v in options.items()}
        self.started_from[id(param)] = copies

    @torch.no_grad()
    def restart(self, optimizer: Any) -> None:
        """Start that state from the present options, unless it has been stepped, loaded or edited."""
        marks, self.started_from, spec = self.started_from, {}, spec_of(optimizer)
        for group in optimizer.param_groups:
            for param in (param for param in group["params"] if id(param) in marks):
                state_spec, options = spec.state_spec(group, param), spec.options(group)
                old, new = (
                    init_or_convert_state(state_spec, given, param, {})
                    for given in (marks[id(param)], options)
                )
                # This step may yet be skipped. Only a count will show that.
                if _restart(optimizer.state.get(param, {}), old, new) and "step" in new and not param.is_meta:
                    self.mark(param, options)


def _restart(state: dict[str, Any], old: dict[str, Tensor], new: dict[str, Tensor]) -> bool:
    """Whether the state was still `old`, and is now `new`."""
    changed = [key for key in new if not _same_bits(old[key], new[key])]
    if not all(_same_bits(old[key], state.get(key)) for key in old if key in changed or key == "step"):
        return False
    for key in changed:
        state[key].copy_(new[key])
    return True


def _same_bits(first: Tensor, second: Any) -> bool:
    """Whether two tensors are equal bit for bit. Meta tensors always are."""
    if not isinstance(second, Tensor) or second.device != first.device:
        return False
    # `contiguous` would keep the stride of one element or none, which a view as bytes refuses.
    flat = (tensor.flatten().clone(memory_format=torch.contiguous_format) for tensor in (first, second))
    return first.is_meta or torch.equal(*(tensor.view(torch.uint8) for tensor in flat))
