"""Accumulations whose results can be told by hand."""

import pytest
import torch
from torch import nn

import compiled_optim as co


def summing(target="eager", device="cpu", **options):
    """The gradient is the batch's mean, and an update subtracts it."""
    optimizer = co.compile_step(
        co.SGD([weight := nn.Parameter(torch.zeros(2, device=device))], lr=1.0), target
    )
    options = {"accumulate": 3, **options}
    return weight, co.compile_train_step(lambda x: (weight * x.mean()).sum(), optimizer, **options)


def follows_a_shared_scale(target, device="cpu"):
    scaler = co.GradScaler(init_scale=8.0, growth_interval=1)
    weight, train = summing(target, device, scaler=scaler)
    _, other = summing(target, device, scaler=scaler, accumulate=1)
    scales = []
    for own, theirs in ((3.0, 1.0), (6.0, 1.0), (9.0, 1.0), (1.0, torch.inf)):
        train(torch.tensor([own], device=device))
        other(torch.tensor([theirs], device=device))
        scales.append(scaler.get_scale())
    train.flush()
    assert scales == [16, 32, 128, 64] and weight.tolist() == pytest.approx([-7, -7])
