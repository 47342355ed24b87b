"""Checks that every row computes the same step, before any is timed."""

import itertools
import math
from collections.abc import Iterator

import torch

from bench.shared.case import DTYPES, Case
from bench.shared.errors import Disagreement
from bench.shared.optimizers import OPTIMIZERS
from bench.shared.rows import ROWS, Stepper, for_loop
from bench.shared.tensors import random_gradients

# Fresh gradients each step, since with constant ones Adam's update does not depend on its betas. The faint
# second step is driven by momentum, and no step brings the argument of Lion's sign near zero. Signs are
# random, so Rprop's step sizes grow, shrink and stay.
GRADIENT_SCALES = (1.0, 1 / 64, 1.0)
MASTER = "master_param"


def error_bound(dtype: str, rounds_once: bool) -> float:
    """The largest relative L2 error allowed in any one tensor's update or state."""
    if dtype in ("bf16", "fp16"):
        # Rounding once differs from the reference only in the odd element that lands near a tie. Rounding
        # after each op errs in every element, twice a step on weights that are about 4 times their update.
        return torch.finfo(DTYPES[dtype]).eps * (1 if rounds_once else 6)
    # Kernels that form 1 - 0.999 in fp32 are off by 1e-5, and some do so for fp64 weights too.
    return 1e-12 if dtype == "fp64" and rounds_once else 1e-4


class Reference:
    """The stock per-tensor loop in at least fp32. All but the `wide` keys are rounded once per step."""

    def __init__(self, case: Case, weights: list[torch.Tensor], wide: frozenset[str]) -> None:
        self.wide = wide
        self.stored_dtype = DTYPES[case.dtype]
        self.state_keys = OPTIMIZERS[case.optimizer].state_keys
        math_dtype = torch.promote_types(self.stored_dtype, torch.float32)
        self.weights = [weight.to(math_dtype, copy=True) for weight in weights]
        self.optimizer = for_loop(case, self.weights).optimizer

    def step(self, gradients: list[torch.Tensor]) -> None:
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = gradient.to(weight.dtype)
        self.optimizer.step()
        for weight in self.weights:
            weight.grad = None
            tensors = {MASTER: weight, **{key: self.optimizer.state[weight][key] for key in self.state_keys}}
            for key in tensors.keys() - self.wide:
                tensors[key].copy_(tensors[key].to(self.stored_dtype))


def checked_gradients(case: Case) -> Iterator[Iterator[torch.Tensor]]:
    """The gradients of each step that is checked."""
    scales = itertools.islice(itertools.cycle(GRADIENT_SCALES), OPTIMIZERS[case.optimizer].checked_steps)
    for step, scale in enumerate(scales):
        yield (gradient.mul_(scale) for gradient in random_gradients(case, step))


def check_agreement(
    case: Case, steppers: dict[str, Stepper], initial: list[torch.Tensor], gradients: list[torch.Tensor]
) -> dict[str, float]:
    """Steps each row from `initial` beside the reference. Returns each row's worst error, or raises."""
    steps = OPTIMIZERS[case.optimizer].checked_steps
    references: dict[frozenset[str], Reference] = {}
    for fresh_gradients in checked_gradients(case):
        for gradient, fresh in zip(gradients, fresh_gradients, strict=True):
            gradient.copy_(fresh)
        for stepper in steppers.values():
            _refresh_moved_gradients(stepper, gradients)
            stepper.step()
        if not references:
            wide = {name: _wide_keys(case, stepper.optimizer) for name, stepper in steppers.items()}
            references = {keys: Reference(case, initial, keys) for keys in set(wide.values())}
        for reference in references.values():
            reference.step(gradients)

    worst = dict.fromkeys(steppers, 0.0)
    for name, stepper in steppers.items():
        bound = error_bound(case.dtype, ROWS[name].rounds_once)
        for what, error in _relative_errors(stepper.optimizer, references[wide[name]], initial):
            if math.isnan(error) or error > bound:
                raise Disagreement(
                    f"{case}: row {name!r} disagrees with the reference after {steps} steps: "
                    f"{what} has relative error {error:.2g}, above the bound of {bound:.2g}. "
                    "Leave it out with --rows to time the others."
                )
            worst[name] = max(worst[name], error)
    return worst


def _wide_keys(case: Case, optimizer: torch.optim.Optimizer) -> frozenset[str]:
    """What a row keeps in more bits than its weights, as ours do with fp16 state and with ASGD's average."""
    parameter = optimizer.param_groups[0]["params"][0]
    state, keys = optimizer.state[parameter], (MASTER, *OPTIMIZERS[case.optimizer].state_keys)
    return frozenset(key for key in keys if key in state and state[key].itemsize > parameter.itemsize)


def _refresh_moved_gradients(stepper: Stepper, gradients: list[torch.Tensor]) -> None:
    # NpuFusedAdamW moves the gradients into a flat buffer of its own.
    for parameter, gradient in zip(stepper.optimizer.param_groups[0]["params"], gradients, strict=True):
        if parameter.grad.data_ptr() != gradient.data_ptr():
            parameter.grad.copy_(gradient)


def _relative_errors(
    optimizer: torch.optim.Optimizer, reference: Reference, initial: list[torch.Tensor]
) -> Iterator[tuple[str, float]]:
    parameters = optimizer.param_groups[0]["params"]
    for index, (actual, expected, start) in enumerate(
        zip(parameters, reference.weights, initial, strict=True)
    ):
        yield f"the update of tensor {index}", update_error(actual, expected, start)
        for key in reference.state_keys:
            state = reference.optimizer.state[expected][key]
            yield (
                f"{key} of tensor {index}",
                _distance(optimizer.state[actual][key], state) / float(state.norm()),
            )


def update_error(actual: torch.Tensor, expected: torch.Tensor, start: torch.Tensor) -> float:
    """Relative to the update: against the weights themselves, a wrong step would look small."""
    return _distance(actual, expected.to(actual.dtype).to(expected.dtype)) / _distance(start, expected)


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(torch.dist(actual.detach().to(expected.dtype), expected))
