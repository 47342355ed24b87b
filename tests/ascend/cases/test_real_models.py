"""Hugging Face's own classes, each trained as one GE graph beside an eager copy."""

import contextlib
import copy
import runpy
import sys
from unittest import mock

import pytest
import torch
import torchair
from torch.nn.attention import SDPBackend, sdpa_kernel

import compiled_optim as co
from tests.ascend.cases.checks import assert_safe, counts
from tests.ascend.ge.ops import OPS, dropout
from tests.support.documented import ROOT
from tests.support.hugging_face import MODELS
from tests.support.slow import slow, slowly
from tests.support.transformer import Training


def loss_of(model, batch):
    return model(**batch).loss


def built(name, device, attention="eager", **options):
    model, batch = MODELS[name](attention, **options)
    return model.to(device), lambda: {key: value.to(device) for key, value in batch().items()}


def assert_one_graph(runs, model, steps):
    assert len(runs) == steps and len(set(runs)) == 1
    assert counts(runs[:1])["ApplyAdamW"] == sum(param.requires_grad for param in model.parameters())
    assert_safe(runs[:1])


@pytest.fixture(autouse=True)
def attention_as_torch_ops(device):
    """On a CPU, `sdpa` would trace to an op that no NPU ever sees."""
    with sdpa_kernel(SDPBackend.MATH) if device == "cpu" else contextlib.nullcontext():
        yield


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        ("llama", "eager"),
        slowly("qwen3", "sdpa"),
        slowly("gpt2", "eager"),
        slowly("bert", "sdpa"),
        slowly("vit", "sdpa"),
        slowly("resnet", None),
    ],
)
def test_clipped_training_equals_eager(name, attention, device, engine):
    model, batch = built(name, device, attention)
    training = Training(model, loss_of, target="ascend", max_grad_norm=0.5)
    training.step(batch())
    before = len(engine.runs) - 1
    for _ in range(3):
        training.step(batch())
    training.check()
    assert_one_graph(engine.runs[before:], model, 4)


@slow
def test_lora_with_accumulation(device, engine):
    model, batch = built("lora", device, "sdpa")
    training = Training(model, loss_of, target="ascend", max_grad_norm=0.5, accumulate=2)
    for _ in range(6):
        training.step(batch())
    training.check()
    assert_one_graph(engine.runs[-3::2], model, 2)
    assert engine.runs[-4] is engine.runs[-2]


@slow
def test_autocast_is_as_close_to_fp32_as_eager_autocast_is(device, engine):
    def autocast_loss(model, batch, enabled=True):
        with torch.autocast(device, torch.bfloat16, enabled):
            return loss_of(model, batch)

    model, batch = built("llama", device)
    batches, models = [batch() for _ in range(4)], [model, copy.deepcopy(model), copy.deepcopy(model)]
    optimizers = [torch.optim.AdamW(own.parameters(), lr=0.01, eps=1e-3) for own in models]
    co.compile_step(optimizers[0], "ascend", strict=True)
    train = co.compile_train_step(lambda inputs: autocast_loss(model, inputs), optimizers[0])
    for inputs in batches:
        train(inputs)
        for own, optimizer, enabled in zip(models[1:], optimizers[1:], (True, False), strict=True):
            autocast_loss(own, inputs, enabled).backward()
            optimizer.step()
            optimizer.zero_grad()
    ours, eager, exact = (torch.nn.utils.parameters_to_vector(own.parameters()) for own in models)
    assert 0.5 < (ours - exact).norm() / (eager - exact).norm() < 1.5
    assert_one_graph(engine.runs[-4:], model, 4)


class PhiloxOffset:
    """What torchair asks of an NPU's generator."""

    offset = 0

    def initial_seed(self):
        return 7

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset


@pytest.mark.stand_in
@slow
def test_dropout_equals_eager_with_the_same_masks(device, engine, monkeypatch):
    masks, replayed, real = [], [], OPS["StatelessDropOutGenMask"]
    state = sys.modules["torchair.ge._ge_graph"]._GraphRngState

    def recorded(*inputs, **attrs):
        masks.append(real.compute(*inputs, **attrs))
        return masks[-1]

    def replay(x, p=0.5, training=True, inplace=False):
        replayed.append(dropout.kept(masks[len(replayed)], x.shape))
        return x * replayed[-1] / (1 - p)

    def loss_with_masks(own, batch):
        if own is model:
            return loss_of(own, batch)
        with mock.patch("torch.nn.functional.dropout", replay):
            return loss_of(own, batch)

    monkeypatch.setitem(OPS, "StatelessDropOutGenMask", real._replace(compute=recorded))
    generator = PhiloxOffset()
    monkeypatch.setattr(state, "__init__", lambda self, gen=None, init=state.__init__: init(self, generator))
    model, batch = built("gpt2", device, dropout=0.25)
    training = Training(model, loss_with_masks, target="ascend")
    for _ in range(3):
        training.step(batch())
    training.check()
    assert len({tuple(mask.tolist()) for mask in masks}) == len(replayed) == 12
    assert_one_graph(engine.runs[-3:], model, 3)


@slow
def test_torchairs_own_backend_gets_the_same_decompositions(device):
    model, batch = built("llama", device)
    inputs, expected = batch(), copy.deepcopy(model)
    loss_of(expected, inputs).backward()
    config = co.install_ascend_passes(torchair.CompilerConfig())
    torch.compile(loss_of, backend=torchair.get_npu_backend(compiler_config=config))(model, inputs).backward()
    torch.testing.assert_close(*([param.grad for param in own.parameters()] for own in (model, expected)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_gaps_are_closed_without_a_list_of_ops(dynamic, device):
    def function(x):
        functions = torch.nn.functional
        return functions.mish(x), functions.hardswish(x), x.var(1), x.logaddexp(x * 2), x.roll(1, 1)

    x, config = torch.randn(3, 5, device=device), co.install_ascend_passes(torchair.CompilerConfig())
    compiled = torch.compile(
        function, backend=torchair.get_npu_backend(compiler_config=config), dynamic=dynamic
    )
    torch.testing.assert_close(compiled(x), function(x))


def test_an_op_without_a_decomposition_is_refused_by_its_name(device):
    backend = torchair.get_npu_backend(compiler_config=co.install_ascend_passes(torchair.CompilerConfig()))
    with pytest.raises(Exception, match="digamma"):
        torch.compile(lambda x: x.digamma(), backend=backend)(torch.ones(3, device=device))


def test_the_example(engine, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", "--steps", "25"])
    runpy.run_path(str(ROOT / "examples" / "ascend_graph_mode.py"), run_name="__main__")
    losses = [
        float(line.split()[3].rstrip(",")) for line in capsys.readouterr().out.splitlines() if "loss" in line
    ]
    assert losses[-1] < 0.8 * losses[0]
    assert len(set(engine.runs[-25:])) == 1
