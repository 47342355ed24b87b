"""Seeded weights and gradients."""

from collections.abc import Iterable, Iterator

import torch

from bench.shared.case import DTYPES, Case


def random_weights(case: Case) -> list[torch.Tensor]:
    return [values.to(case.device, DTYPES[case.dtype]) for values in _uniform(case, seed=0)]


def random_gradients(case: Case, step: int = 0) -> Iterator[torch.Tensor]:
    """Magnitudes lie in [0.5, 1.5], so that even an fp16 second moment is never denormal."""
    for values in _uniform(case, seed=1 + step):
        yield values.add_(values.sign(), alpha=0.5).to(case.device, DTYPES[case.dtype])


def as_parameters(weights: list[torch.Tensor], gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copies the weights and aliases the gradients: every row sees the same ones, stored once."""
    parameters: list[torch.Tensor] = [torch.nn.Parameter(weight.clone()) for weight in weights]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.detach()
    return parameters


def flip(gradients: Iterable[torch.Tensor]) -> None:
    """Under a constant gradient, L2 decay comes to cancel it and the moments sink into denormals."""
    for gradient in gradients:
        gradient.neg_()


def _uniform(case: Case, seed: int) -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    for shape in case.shapes:
        yield torch.empty(shape).uniform_(-1, 1, generator=generator)
