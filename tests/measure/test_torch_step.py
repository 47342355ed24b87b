"""The row of `co.benchmark` that does an optimizer's job with torch alone."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import compiled_optim as co
from compiled_optim.measure.copies import copy_of, norm_options_of
from compiled_optim.measure.torch_step import TorchStep
from tests.support.configurations import FORMATS, OTHER_RULES, WITH_A_RULE, build
from tests.support.twins import parameters, train

SHAPES = [(4, 32), (32,)]
BF16 = torch.bfloat16


def torch_row(optimizer):
    return co.benchmark(optimizer, rounds=2, progress=False).rows[-1]


@pytest.fixture
def uncompiled(monkeypatch):
    """torch's row does not depend on our kernels."""
    monkeypatch.setenv("COMPILED_OPTIM_DISABLE", "1")


@pytest.mark.parametrize("name", WITH_A_RULE)
def test_every_class_has_one(name, uncompiled):
    options = dict(OTHER_RULES).get(name, {})
    row = torch_row(train(build(name, parameters(SHAPES), None, max_grad_norm=0.1, **options), range(2)))
    assert "clip_grad_norm_" in row.note
    if hasattr(torch.optim, name.removeprefix("Fused")):
        assert row.name.startswith("torch, ") and row.difference < 1e-3
    else:
        assert row.name.startswith("nearest in torch") and f"no {name}" in row.note and row.difference is None


@pytest.mark.parametrize("name", FORMATS)
def test_masters_stand_for_every_format(name, uncompiled):
    dtype, options = FORMATS[name]
    row = torch_row(train(co.AdamW(parameters(SHAPES, dtype), lr=0.01, **options), range(2)))
    assert "fp32 master copies" in row.note
    if name in ("fp16_default", "master"):
        assert row.name == "torch, fused=True" and row.difference < 0.03
    else:
        assert row.name == "nearest in torch: AdamW" and "torch has no" in row.note


@pytest.mark.parametrize(
    ("make", "lack"),
    [
        (lambda params: co.AdamW(params, cautious=True), "cautious=True"),
        (lambda params: co.FusedAdam(params, bias_correction=False), "bias_correction=False"),
        (lambda params: co.FusedSGD(params, 0.1, wd_after_momentum=True), "wd_after_momentum=True"),
        (lambda params: co.AdamW(params, cautious_weight_decay=True), "cautious_weight_decay=True"),
        (lambda params: co.NorMuon(params[:1]), "NorMuon"),
        (type("Mine", (torch.optim.AdamW,), {}), "Mine"),
        (
            lambda params: co.Muon([{"params": params[:1]}, {"params": params[1:], "algorithm": "adamw"}]),
            "Muon",
        ),
    ],
)
def test_what_torch_lacks_is_named(make, lack, uncompiled):
    row = torch_row(make(parameters(SHAPES)))
    assert row.name.startswith("nearest in torch") and f"torch has no {lack}" in row.note
    assert ("Muon()" in row.note) == ("Muon" in lack and hasattr(torch.optim, "Muon"))


def test_a_route_on_which_torch_is_wrong_or_refuses_is_not_taken(uncompiled):
    assert torch_row(torch.optim.SGD(parameters(SHAPES, BF16), 0.5)).difference < 0.03
    (param,) = parameters([(8, 4)])
    param.grad = torch.ones_like(param).to_sparse()
    assert torch_row(torch.optim.SGD([param], 0.1)).name == "torch, default"


def test_only_some_parameters_have_momentum(uncompiled):
    optimizer = train(torch.optim.SGD(params := parameters(SHAPES), 0.1, momentum=0.9), range(1))
    del optimizer.state[params[0]]
    assert torch_row(optimizer).difference < 1e-5


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    dtype=st.sampled_from([torch.float32, BF16]),
    max_grad_norm=st.sampled_from([None, 0.1, math.inf]),
    overflows=st.booleans(),
    master_weights=st.sampled_from([True, "remainder"]),
)
def test_it_does_the_whole_job(dtype, overflows, **options):
    """The benchmark compares only weights. Averages, norms and the skip must be real work too."""
    extras = {"ema_decay": 0.5, "track_norms": True, "skip_nonfinite": True}
    optimizer = co.AdamW(params := parameters(SHAPES, dtype), 0.1, eps=0.01, **extras, **options)
    stock = TorchStep(copy_of(train(optimizer, range(2))), norm_options_of(optimizer))
    for step in range(2):
        for param, twin in zip(params, stock.params, strict=True):
            param.grad = torch.full_like(param, math.inf if overflows and step == 0 else 2.0)
            twin.grad = param.grad.clone()
        optimizer.step()
        stock.step()
    states, close = [optimizer.state[param] for param in params], {"rtol": 0.02, "atol": 2e-3}
    torch.testing.assert_close(stock.params, params, **close)
    torch.testing.assert_close(
        list(stock.averages[0.5].values()), [state["ema"] for state in states], **close
    )
    torch.testing.assert_close(stock.norms, [(s["update_norm"], s["weight_norm"]) for s in states], **close)
