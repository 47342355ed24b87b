"""`co.benchmark` of a whole training step."""

import copy
import random

import numpy
import pytest
import torch
from torch import nn

import compiled_optim as co
from compiled_optim.measure import training_comparison
from tests.support.slow import slow, slowly
from tests.support.twins import assert_unchanged, snapshot

ROWS = ["eager torch", "compiled model, torch's step", "graph mode"]


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Linear(8, 2))
        self.register_buffer("seen", torch.zeros(()))

    def loss(self, x, y):
        self.seen = self.seen + 1
        return nn.functional.mse_loss(self.layers(x).float(), y)


def batch():
    return torch.randn(16, 6), torch.randn(16, 2)


def trained(model, optimizer, steps=1):
    for _ in range(steps):
        model.loss(*batch()).backward()
        optimizer.step()
    return optimizer


def everything(model):
    grads = [param.grad for param in model.parameters()]
    generators = torch.get_rng_state(), random.getstate()[1], numpy.random.get_state()[1:3]
    return copy.deepcopy([model.state_dict(), grads, generators]), list(map(id, [*grads, *model.buffers()]))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [lambda params: co.AdamW(params, 0.01, max_grad_norm=0.5), slowly(co.AdamWScheduleFree)],
    ids=["AdamW", "nearest"],
)
def test_the_rows_agree_and_leave_everything_as_it_was(make):
    model = Net()
    optimizer = make(model.parameters())
    getattr(optimizer, "train", list)()
    trained(model, optimizer).register_step_pre_hook(lambda *_: pytest.fail("a hook ran"))
    model.layers[0].bias.grad, data = None, batch()
    before, state = everything(model), snapshot(optimizer)
    with torch.no_grad():
        result = co.benchmark(optimizer, 2, fn=model.loss, batch=list(data))
    assert_same(everything(model), before)
    assert_unchanged(optimizer, state)
    assert [row.name for row in result.rows] == ROWS and "-> cpu" in result.explanation
    assert "AdamW(fused=True)" in result.rows[0].note and result.rows[2].note == ""
    # Batch norm leaves the bias before it a gradient of pure rounding, which Adam magnifies.
    assert all(row.difference < 0.3 for row in result.rows)


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setenv("COMPILED_OPTIM_DISABLE", "1")
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


@pytest.mark.parametrize("error", [None, KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("last_call", [1, 6, 16])
def test_all_that_the_function_changes_is_put_back(error, last_call, uncompiled):
    model, teacher, calls = Net(0.5), nn.BatchNorm1d(6).requires_grad_(False), []
    total, outsider, generator = torch.zeros(3), torch.ones((), requires_grad=True), torch.Generator()
    optimizer, data = trained(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)), batch()

    def fn(x, y):
        total[1:].add_(torch.rand(2, generator=generator) + random.random() + numpy.random.rand())
        teacher.weight.mul_(0.99)
        model.calls = getattr(model, "calls", 0) + 1
        loss = model.loss(teacher(x), y.mul_(0.9)) * outsider
        calls.append(None)
        if error and len(calls) == last_call:
            raise error
        return {"loss": loss}

    def found():
        return everything(model), everything(teacher), copy.deepcopy([total, data, generator.get_state()])

    before, state = found(), snapshot(optimizer)
    if error:
        with pytest.raises(error):
            co.benchmark(optimizer, 2, False, fn=fn, batch=data)
    else:
        assert [
            row.difference < 1e-5 for row in co.benchmark(optimizer, 2, False, fn=fn, batch=data).rows
        ] == [True] * 3
    assert_same(found(), before)
    assert_unchanged(optimizer, state)
    assert outsider.grad is None and not hasattr(model, "calls")


@pytest.mark.parametrize(("dropout", "factor"), [(0.0, 1.2), (0.0, -1), (0.5, 0), (0.5, 5)])
def test_a_row_that_trains_differently_is_not_timed(dropout, factor, uncompiled, monkeypatch):
    def scaled(fn, optimizer):
        return co.compile_train_step(lambda *data: fn(*data) * factor, optimizer)

    monkeypatch.setattr(training_comparison, "compile_train_step", scaled)
    model = Net(dropout)
    with pytest.raises(RuntimeError, match=r"'graph mode' is .* away from the eager weights"):
        co.benchmark(torch.optim.SGD(model.parameters(), 0.01), 2, False, fn=model.loss, batch=batch())


@slow
@pytest.mark.parametrize(("dropout", "autocast"), [(0.5, False), (0.0, True)])
def test_a_compiled_models_other_masks_and_roundings_are_no_disagreement(dropout, autocast):
    model = Net(dropout)
    fn = torch.autocast("cpu", enabled=autocast)(model.loss)
    rows = co.benchmark(torch.optim.AdamW(model.parameters()), 2, False, fn=fn, batch=batch()).rows
    assert rows[2].difference > 0.03


def test_an_accumulation_goes_on_afterwards(uncompiled):
    weights = []
    for measures in (False, True):
        torch.manual_seed(0)
        model = Net(0.5)
        train = co.compile_train_step(model.loss, optimizer := co.AdamW(model.parameters()), accumulate=2)
        train(*(data := batch()))
        if measures:
            co.benchmark(optimizer, 2, False, fn=model.loss, batch=data)
        train(*data)
        weights.append(model.state_dict())
    assert_same(*weights)


def test_sparse_gradients_and_a_single_argument(uncompiled):
    model = nn.Embedding(9, 4, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rows = co.benchmark(optimizer, 2, False, fn=lambda ids: model(ids).sum(), batch=torch.tensor([1, 2])).rows
    assert rows[0].note == "SGD()" and model.weight.grad is None


def test_bad_arguments_are_named():
    model = Net()
    optimizer = co.AdamW(model.parameters())
    with pytest.raises(ValueError, match="batch needs fn"):
        co.benchmark(optimizer, batch=batch())
    with pytest.raises(TypeError, match="fn must be a function"):
        co.benchmark(optimizer, fn=torch.ones(()))
    with pytest.raises(TypeError, match="must return the loss"):
        co.benchmark(optimizer, fn=lambda: None)
    co.step_in_backward(optimizer)
    with pytest.raises(ValueError, match="step_in_backward"):
        co.benchmark(optimizer, fn=model.loss, batch=batch())
