"""A kind that has been seen is never compiled again."""

import copy
import subprocess

import pytest
import torch
from torch.optim import lr_scheduler

import compiled_optim as co
from compiled_optim.passes import build as build_kernel
from compiled_optim.targets import inductor
from tests.support.slow import slow_if
from tests.support.twins import Twins, clones, parameters

CASES = [("AdamW", {}), ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1})]


@pytest.fixture
def forbid_compiling(monkeypatch):
    def forbid():
        def fail(*args, **kwargs):
            pytest.fail("compiled again")

        monkeypatch.setattr(build_kernel, "trace", fail)
        monkeypatch.setattr(subprocess, "Popen", fail)
        monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", fail)

    return forbid


@pytest.mark.parametrize("library", [co, torch.optim], ids=["ours", "stock"])
@pytest.mark.parametrize(
    ("name", "options", "target"),
    [
        slow_if((name, target) == ("SGD", "inductor"), name, options, target, id=f"{name}-{target}")
        for name, options in CASES
        for target in ("cpu", "inductor")
    ],
)
def test_nothing_compiles_after_the_first_step(name, options, target, library, forbid_compiling):
    twins = Twins(name, target=target, library=library, **options).step()
    compilations = twins.report.compilations
    forbid_compiling()

    twins.schedule(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=30).step(20).check()
    twins.schedulers.clear()
    for decay in (0.3, 0.0 if name == "AdamW" else 0.01):
        for optimizer in twins.both:
            optimizer.param_groups[0]["weight_decay"] = decay
            optimizer.zero_grad(set_to_none=bool(decay))
        twins.step().check()
    for pattern in range(16):
        twins.step(missing={bit for bit in range(4) if pattern >> bit & 1}).check()
    twins.optimizer.load_state_dict(copy.deepcopy(twins.reference.state_dict()))
    twins.step(2).check()
    twins.add_group(parameters([(n, 2) for n in range(1, 2 * inductor.SLOTS + 2)]), lr=0.003)
    twins.step(2).check()
    assert twins.report.compilations == compilations

    second = Twins(name, parameters([(5, 5)]), target=target, library=library, **options).step(2).check()
    assert second.report.compilations == 0


def test_1000_tensors_take_the_kernel_of_10(forbid_compiling):
    Twins(params=parameters([(4,)] * 10)).step()
    forbid_compiling()
    twins = Twins(params=parameters([(n % 50 + 1,) for n in range(1000)])).step(2).check()
    assert [bucket.tensors for bucket in twins.report.buckets] == [1000]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("library", [co, torch.optim], ids=["ours", "stock"])
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_scheduler_before_or_after_compile_step(library, scheduler_first):
    twins = Twins(library=library, target=None if scheduler_first else "cpu")
    twins.schedule(lr_scheduler.CosineAnnealingLR, T_max=10)
    if scheduler_first:
        co.compile_step(twins.optimizer, strict=True)
    twins.step(10).check()
    assert twins.report.buckets[0].target == "cpu"
    assert type(twins.optimizer.param_groups[0]["lr"]) is float


def test_an_optimizer_for_each_of_500_tensors_shares_one_kernel():
    """As Megatron makes them under offload."""
    params = parameters([(size,) for size in range(1, 501)])
    twins = clones(params)
    optimizers = [co.compile_step(co.AdamW([param]), "cpu", strict=True, threads="auto") for param in params]
    for optimizer, param, twin in zip(optimizers, params, twins, strict=True):
        param.grad = twin.grad = torch.randn_like(param)
        optimizer.step()
    torch.optim.AdamW(twins).step()
    torch.testing.assert_close(params, twins)
    assert sum(co.explain(optimizer).compilations for optimizer in optimizers[1:]) == 0
