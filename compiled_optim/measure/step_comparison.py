"""The optimizer's step alone: eager, compiled and with torch's tools, each on copies of the parameters."""

from typing import Any

import torch

from compiled_optim.measure.agreement import CHECKED_STEPS, checked_difference, distances, on_host
from compiled_optim.measure.comparison import Comparison, Entry, Progress
from compiled_optim.measure.copies import compiled_copy, copy_of, eager_copy, norm_options_of, trained_params
from compiled_optim.measure.ranks import Ranks
from compiled_optim.measure.timing import seconds_taken
from compiled_optim.measure.torch_step import TorchStep


def step_comparison(optimizer: Any, device: str, ranks: Ranks, progress: Progress) -> Comparison:
    with ranks.failing_together():
        eager, compiled = eager_copy(optimizer), compiled_copy(optimizer)
        expected = trained_params(eager)
        start = on_host(expected)

    def checked(name: str, stepper: Any, params: list[torch.Tensor] | None, note: str = "") -> Entry:
        progress.advance(f"checking {name}")
        torch.default_generator.manual_seed(0)  # For optimizers that draw numbers.
        first, *_ = [seconds_taken(stepper.step, device) for _ in range(CHECKED_STEPS)]
        difference = checked_difference(name, distances(params, expected, start, ranks)) if params else None
        return Entry(name, stepper.step, first, difference, note)

    entries = [checked("eager", eager, expected), checked("compiled", compiled, trained_params(compiled))]
    with ranks.failing_together():
        stock = TorchStep(copy_of(optimizer), norm_options_of(optimizer))
    entries.append(checked(stock.name, stock, None if stock.lacks else stock.params, stock.description))
    return Comparison(entries, compiled, ranks)
