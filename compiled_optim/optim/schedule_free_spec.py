"""What a schedule-free step does besides its rule: it checks the mode, and advances each group's sums."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.dynamo import run_while_tracing
from compiled_optim.rules.rule import Group
from compiled_optim.rules.schedule_free import averaging
from compiled_optim.state.bookkeeping import Bookkeeping
from compiled_optim.state.shards import local
from compiled_optim.state.spec import OptimizerSpec
from compiled_optim.step.emit import as_input
from compiled_optim.step.formula import unless_skipped

_COUNTS = ("k", "scheduled_lr", "lr_max", "weight_sum")


@dataclass(frozen=True)
class ScheduleFreeSpec(OptimizerSpec):
    counts_in_groups = True
    group_counts = _COUNTS

    def check_step(self, optimizer: Any) -> None:
        if all([group["train_mode"] for group in optimizer.param_groups]):  # noqa: C419
            return
        if torch.compiler.is_dynamo_compiling() or not self._only_makes_state(optimizer):
            _refuse_eval_mode(optimizer)

    def _only_makes_state(self, optimizer: Any) -> bool:
        """Whether this is how torch's distributed checkpoints make state: a step on zeros at lr 0."""
        groups, grads = optimizer.param_groups, self.grads(optimizer.param_groups)
        is_still = bool(grads) and not optimizer.state and all(group["lr"] == 0 for group in groups)
        return is_still and not any(local(grad).any() for grad in grads)

    def bookkeeping(self, optimizer: Any) -> Bookkeeping:
        return _Averaging(optimizer)

    def load_counts(self, group: Group, states: list[dict[str, Any]]) -> None:
        """Make the counts tensors on the device for a capturable group, and Python numbers for any other."""
        for name in _COUNTS:
            if group.get("capturable") and group["params"]:
                count = torch.as_tensor(group[name], dtype=torch.float64)
                group[name] = count.to(group["params"][0].device, torch.float64, copy=True)
            else:
                group[name] = int(group[name]) if name == "k" else float(group[name])


@run_while_tracing  # torch 2.7 drops the text of an error that traced code raises.
def _refuse_eval_mode(optimizer: Any) -> None:
    raise RuntimeError(f"{type(optimizer).__name__} cannot step in eval mode. Call optimizer.train() first")


class _Averaging(Bookkeeping):
    """Advances each group's count and sums on every step, even one in which it has no gradient."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def steps_taken(self, group: Group) -> Any:
        return group["k"]

    def count(self, skip: Tensor | None) -> None:
        for group in [group for group in self._optimizer.param_groups if group["train_mode"]]:
            if isinstance(group["k"], Tensor):
                for name, value in zip(_COUNTS, _advanced(group), strict=True):
                    group[name].copy_(unless_skipped(skip, group[name], value))
            elif skip is None or not skip.item():
                group.update(zip(_COUNTS, _advanced(group), strict=True))


def _advanced(group: Group) -> tuple[Any, ...]:
    """The next values of `_COUNTS`."""
    options = {name: as_input(group, name) for name in ("lr", "warmup_steps", "r", "weight_lr_power")}
    step = group["k"] + 1
    lr, lr_max, weight = averaging(**options, lr_max=group["lr_max"], step=step)
    return step, lr, lr_max, group["weight_sum"] + weight
