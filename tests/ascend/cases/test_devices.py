"""Tensors on an NPU that is not the current one, and on two NPUs."""

import pytest
import torch
import torchair
from torchair.core import _backend

import compiled_optim as co
from compiled_optim.targets import trial
from compiled_optim.targets.ascend import fused_op
from compiled_optim.targets.ascend import target as ascend
from tests.ascend import native_stand_in
from tests.support.configurations import build
from tests.support.transformer import Training
from tests.support.twins import Twins, assert_unchanged, give_gradients, parameters, snapshot, train
from tests.support.two_npus import TwoNpus

pytestmark = pytest.mark.stand_in
REFUSAL = "here npu:0, so it cannot take tensors on npu:1"


@pytest.fixture(autouse=True)
def npus(monkeypatch):
    """In a process in which torchair has not yet compiled anything."""
    npus, engines = TwoNpus(monkeypatch), []
    run_graph, fused_adamw = native_stand_in.run_graph, fused_op.fused_adamw

    def run(graph, inputs, outputs):
        npus.launch(inputs, on=engines[0])
        return run_graph(graph, inputs, outputs)

    def step(tensors, steps, **hyperparameters):
        npus.launch(tensors[0])
        fused_adamw(tensors, steps, **hyperparameters)

    def initialize(options):
        engines.append(int(options["ge.exec.deviceId"]))

    monkeypatch.setattr(native_stand_in, "InitializeGraphEngine", initialize)
    monkeypatch.setattr(native_stand_in, "run_graph", run)
    monkeypatch.setattr(fused_op, "fused_adamw", step)
    monkeypatch.setattr(_backend, "_cached_device_id", None)
    monkeypatch.setattr(trial, "verdicts", {})
    monkeypatch.setattr(ascend, "_graphs", {})
    return npus


def on_both(dtype, strict=True):
    params = parameters([(4,)], dtype, "meta") + parameters([(4,)], dtype)
    give_gradients(params)
    return params[1], co.compile_step(co.AdamW(params, lr=0.1), "ascend", strict=strict)


def test_the_first_graph_goes_to_its_tensors_npu(npus):
    Twins(params=parameters([(4,)]), target="ascend").step(2).check()
    assert npus.launches and npus.current == 0


def test_so_does_the_graph_in_front_of_the_eager_op(npus):
    train(build("AdamW", parameters([(4,)], torch.bfloat16), "ascend", master_weights=True), range(2))
    assert npus.launches and npus.current == 0


def test_the_eager_op_serves_both(npus):
    param, optimizer = on_both(torch.bfloat16)
    before = param.clone()
    optimizer.step()
    assert [bucket.route for bucket in co.explain(optimizer).buckets] == ["ApplyAdamWV2"] * 2
    assert not torch.equal(param, before) and npus.current == 0


def test_graphs_refuse_a_second_npu_before_any_write(npus):
    param, optimizer = on_both(torch.float32)
    before = param.clone()
    with pytest.raises(RuntimeError, match=REFUSAL):
        optimizer.step()
    assert torch.equal(param, before) and not optimizer.state and npus.current == 0


def test_without_strict_the_second_npu_runs_eagerly():
    _, optimizer = on_both(torch.float32, strict=False)
    with pytest.warns(co.FallbackWarning, match=REFUSAL):
        optimizer.step()
    assert [bucket.target for bucket in co.explain(optimizer).buckets] == ["ascend", "eager"]


@pytest.mark.parametrize("in_torchairs_backend", [False, True])
def test_a_graph_of_the_users_settles_the_npu_too(in_torchairs_backend):
    backend = torchair.get_npu_backend(compiler_config=co.install_ascend_passes(torchair.CompilerConfig()))
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2, device="meta"))
    give_gradients(params := parameters([(4,)]))
    optimizer = build("AdamW", params, None if in_torchairs_backend else "ascend")
    step = torch.compile(optimizer.step, backend=backend) if in_torchairs_backend else optimizer.step
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=REFUSAL):
        step()
    assert_unchanged(optimizer, before)


def test_the_training_graph_goes_to_its_tensors_npu(npus):
    training = Training(torch.nn.Linear(3, 2), lambda model, x: model(x).sum(), target="ascend")
    training.step(torch.randn(4, 3))
    assert training.check() and npus.launches and npus.current == 0


def test_a_model_on_a_second_npu_takes_the_eager_model():
    Twins(params=parameters([(4,)], device="meta"), target="ascend").step()
    training = Training(torch.nn.Linear(3, 2), lambda model, x: model(x).sum(), target="ascend", strict=False)
    with pytest.warns(co.FallbackWarning, match=REFUSAL) as caught:
        training.step(torch.randn(4, 3))
    assert training.check() and "eager model" in str([str(warning.message) for warning in caught])
