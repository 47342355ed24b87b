"""A moving average starts from the weights of the first real step, whoever made its state before that."""

import copy
import math

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import compiled_optim as co


def skipped_step(model, optimizer):
    model.weight.grad = torch.full_like(model.weight, math.inf)
    optimizer.step()


def captured(model, optimizer):
    model.weight.grad = torch.ones_like(model.weight)
    return co.capture(optimizer)


MAKERS = {
    "the constructor": ("Adagrad", {}, lambda model, optimizer: None),
    "torch's checkpointing": ("AdamW", {}, lambda *pair: get_optimizer_state_dict(*pair) and None),
    "the same, without a count": ("SGD", {}, lambda *pair: get_optimizer_state_dict(*pair) and None),
    "a skipped step": ("Lion", {"capturable": True, "skip_nonfinite": True}, skipped_step),
    "capture": ("SGD", {"capturable": True}, captured),
}


def with_early_state(maker):
    (name, options, make), model = MAKERS[maker], torch.nn.Linear(4, 1, bias=False)
    optimizer = getattr(co, name)(model.parameters(), lr=1e-3, ema_decay=0.9, **options)
    step = make(model, optimizer) or optimizer.step
    assert "ema" in optimizer.state[model.weight]
    model.weight.data.fill_(100.0)
    model.weight.grad = torch.ones_like(model.weight)
    return model.weight, optimizer, step


@pytest.mark.parametrize("maker", MAKERS)
def test_it_starts_from_the_weights_that_were_loaded_since(maker):
    weight, optimizer, step = with_early_state(maker)
    with optimizer.ema_weights():
        assert weight.eq(100).all()
    weight.data.fill_(50.0)
    step()
    torch.testing.assert_close(optimizer.state[weight]["ema"], 0.9 * 50 + 0.1 * weight.detach())
    before = optimizer.state[weight]["ema"].clone()
    weight.data.fill_(10.0)
    step()
    torch.testing.assert_close(optimizer.state[weight]["ema"], 0.9 * before + 0.1 * weight.detach())


def test_in_a_compiled_function():
    weight, optimizer, _ = with_early_state("torch's checkpointing")
    torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)()
    torch.testing.assert_close(optimizer.state[weight]["ema"], 0.9 * 100 + 0.1 * weight.detach())


@pytest.mark.parametrize("how", ["load_state_dict", "in place"])
def test_an_average_that_was_loaded_is_kept(how):
    weight, optimizer, step = with_early_state("torch's checkpointing")
    saved = optimizer.state_dict() if how == "in place" else copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["ema"].fill_(3.0)
    if how != "in place":
        optimizer.load_state_dict(saved)
    step()
    torch.testing.assert_close(optimizer.state[weight]["ema"], 0.9 * 3 + 0.1 * weight.detach())
