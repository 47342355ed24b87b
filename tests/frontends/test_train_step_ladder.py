"""`compile_train_step` through Inductor: what stays one graph, and eager's weights on each lower rung."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import compiled_optim as co
from tests.support.slow import slow, slowly
from tests.support.transformer import Training


def squares(model, x):
    return model(x).square().mean()


def test_changing_sizes_and_numbers_share_a_graph():
    training = Training(nn.Linear(3, 2), lambda model, x, weight: squares(model, x) * weight, "SGD")
    compilations = []
    for rows in range(2, 7):
        training.step(torch.randn(rows, 3), 1 / rows)
        compilations.append(training.check().compilations)
    assert compilations[-1] == compilations[1]


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_weight_may_be_frozen_or_unfrozen_after_the_trace(is_trained):
    model = nn.Linear(3, 2)
    model.bias.requires_grad_(not is_trained)
    optimizer = co.compile_step(co.SGD(model.parameters(), lr=0.5), strict=True)
    train = co.compile_train_step(lambda x: model(x).sum(), optimizer)
    for _ in range(2):
        train(torch.ones(3))
    before = model.bias.requires_grad_(is_trained).detach().clone()
    train(torch.ones(3))
    torch.testing.assert_close(model.bias.detach(), before - 0.5 * is_trained)


def test_a_checkpointed_region_is_recomputed_with_the_masks_that_it_drew():
    weight = nn.Parameter(torch.ones(1000))

    def loss(x):
        kept = checkpoint(lambda x: nn.functional.dropout(x * weight, 0.5).square(), x, use_reentrant=False)
        return kept.sum(), kept

    train = co.compile_train_step(loss, co.compile_step(co.SGD([weight], lr=1 / 16), strict=True))
    _, kept = train(torch.ones(1000))
    assert 400 < kept.count_nonzero() < 600
    torch.testing.assert_close(weight.detach(), torch.where(kept != 0, 0.5, 1.0))


@slow
def test_autocast_around_the_call_holds_for_the_forward_pass_only():
    model = nn.Linear(3, 2)
    optimizer = co.compile_step(co.AdamW(model.parameters()), strict=True)
    train = co.compile_train_step(lambda x: ((y := model(x)).float().square().mean(), y), optimizer)
    with torch.autocast("cpu", torch.bfloat16):
        assert train(torch.randn(4, 3))[1].dtype == torch.bfloat16
    assert train(torch.randn(4, 3))[1].dtype == torch.float32


@slow
@pytest.mark.filterwarnings("ignore:.*eager model.*grad:compiled_optim.FallbackWarning")
def test_a_loss_that_takes_a_gradient_itself():
    def penalised(model, x):
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), model.weight, create_graph=True)
        return slope.square().sum() + squares(model, x)

    training = Training(nn.Linear(3, 2), penalised, "SGD", strict=False)
    for _ in range(2):
        training.step(torch.randn(4, 3))
    training.check()


@slow
def test_weights_with_static_addresses():
    training = Training(nn.Linear(3, 2), squares)
    for param in training.model.parameters():
        torch._dynamo.mark_static_address(param, guard=True)
    for _ in range(2):
        training.step(torch.randn(4, 3))
    training.check()


@pytest.mark.parametrize("obstacle", [slowly(None), "hooks", "graph break", slowly("hooks and graph break")])
def test_a_head_outside_the_loss_gets_no_gradient(obstacle):
    def outputs(model, x):
        hidden = model[0](x).tanh()
        used, unused = model[1](hidden), model[2](hidden)
        if "break" in (obstacle or ""):
            torch._dynamo.graph_break()
        return used.square().mean(), unused

    training = Training(nn.ModuleList(nn.Linear(3, 3) for _ in range(3)), strict=False, weight_decay=0.5)
    if "hooks" in (obstacle or ""):
        for param in training.model.parameters():
            param.register_hook(lambda grad: grad * 1)
    train = co.compile_train_step(lambda x: outputs(training.model, x), training.optimizer)
    rung = "eager model" if obstacle == "hooks and graph break" else "separate graphs"
    with pytest.warns(co.FallbackWarning, match=rung) if obstacle else contextlib.nullcontext():
        for x in torch.randn(2, 4, 3):
            train(x)
            outputs(training.expected, x)[0].backward()
            training.reference.step()
            training.reference.zero_grad()
    training.check()
    assert len(training.optimizer.state) == 4


def test_a_compiler_that_fails_leaves_the_eager_model(monkeypatch):
    def failing(*args, **kwargs):
        raise RuntimeError("no compiler for aten.addmm")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", failing)
    training = Training(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), squares, "SGD", strict=False)
    with pytest.warns(co.FallbackWarning, match="eager model.*addmm") as caught:
        for _ in range(2):
            training.step(torch.randn(4, 3))
    assert sum(warning.category is co.FallbackWarning for warning in caught) == 1
    assert {bucket.target for bucket in training.check().buckets} == {"cpu"}


def test_a_bad_batch_raises_eagers_error_and_costs_no_rung():
    training = Training(nn.Linear(3, 2), squares, strict=False)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        training.train(torch.randn(4, 5))
    training.step(torch.randn(4, 3))
    assert training.check().graphs


def with_an_inner_backward(model, x):
    hidden = model(x)
    hidden.pow(3).sum().backward(retain_graph=True)
    return hidden.square().mean()


def dropping_the_gradient(model, x):
    model.weight.grad = None
    return squares(model, x)


def seeding_the_gradient(model, x):
    model.weight.grad = torch.ones_like(model.weight)
    return squares(model, x)


@pytest.mark.parametrize(
    "loss", [with_an_inner_backward, dropping_the_gradient, slowly(seeding_the_gradient)]
)
@pytest.mark.parametrize("accumulate", [slowly(1), 2])
def test_a_function_that_writes_gradients_itself(loss, accumulate):
    training = Training(nn.Linear(3, 2), loss, "SGD", strict=False, accumulate=accumulate)
    with pytest.warns(co.FallbackWarning):
        for _ in range(4):
            training.step(torch.randn(4, 3))
    training.check()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].register_forward_hook(lambda module, args, output: output * 10),
        slowly(lambda model: model[0].register_forward_pre_hook(lambda module, args: args[0] * 10)),
        lambda model: setattr(model[1], "weight", model[0].weight),
    ],
    ids=["a hook", "a pre-hook", "tied weights"],
)
def test_a_model_that_is_changed_after_its_first_call(change):
    training = Training(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), squares, "SGD")
    training.step(torch.randn(4, 3))
    for model in (training.model, training.expected):
        change(model)
    training.step(torch.randn(4, 3))
    training.check()
