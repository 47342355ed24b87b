"""`backend="compiled_optim"` with `target="ascend"`, and the doctor."""

import re
import warnings

import pytest
import torch
from hypothesis import given, settings
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

import compiled_optim as co
from compiled_optim import doctor
from tests.ascend.cases.checks import assert_safe, counts, one_step
from tests.support.programs import programs
from tests.support.slow import EVERYTHING
from tests.support.twins import Twins, parameters


def on_ascend(function):
    return torch.compile(function, backend="compiled_optim", options={"target": "ascend"})


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "op"), [("AdamW", {}, "ApplyAdamW"), ("SGD", {"momentum": 0.9}, "ApplyMomentumD")]
)
def test_stock_optimizers_become_one_op_per_tensor(name, options, op, foreach, device, engine):
    params = parameters([(3, 4)] * 8 + [(5,)], device=device)
    twins = Twins(name, params, library=torch.optim, target=None, foreach=foreach, **options)
    twins.run = on_ascend(twins.optimizer.step)
    loaded = len(twins.schedule(OneCycleLR, max_lr=0.05, total_steps=22).step(3) and engine.graphs)
    runs = one_step(engine, twins.step(16))
    twins.check(tolerance=1e-5)
    assert counts(runs)[op] == 9 and len(engine.graphs) == loaded
    if device == "cpu":  # On an NPU, Dynamo moves the step counts there, and a graph advances them.
        assert counts(runs) == {op: 9, "Unpack": 1}
    assert_safe(runs)


@pytest.mark.parametrize("foreach", [False, True])
def test_warm_up_from_zero(foreach, device):
    twins = Twins(params=parameters([(5,)], device=device), library=torch.optim, target=None, foreach=foreach)
    twins.run = on_ascend(twins.optimizer.step)
    twins.schedule(LambdaLR, lr_lambda=lambda step: step % 3 / 3).step(4, gradient=torch.zeros_like).step(
        3
    ).check()


def test_a_model_and_its_backward_go_to_torchair(device, engine):
    layer, x = torch.nn.Linear(4, 3, device=device), torch.randn(5, 4, device=device)
    grads = [torch.autograd.grad(f(x).sum(), layer.parameters()) for f in (on_ascend(layer), layer)]
    torch.testing.assert_close(*grads)
    assert len(engine.graphs) == 2


def test_random_programs(device, engine):
    @settings(max_examples=25 if EVERYTHING else 10)
    @given(programs().filter(lambda program: not any("flip" in line for line in program.lines)))
    def check(program):
        torch._dynamo.reset()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*share memory", co.FallbackWarning)
            actual = program.run(on_ascend(program.function()), device)
        torch.testing.assert_close(actual, program.run(program.function(), device), rtol=1e-5, atol=1e-5)

    check()
    assert_safe(engine.graphs)


def test_doctor_checks_the_ascend_target(device, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_targets", lambda: [("ascend", device)])
    assert doctor.doctor() == 0
    assert re.search(rf"ascend +{device} +ok", capsys.readouterr().out)
