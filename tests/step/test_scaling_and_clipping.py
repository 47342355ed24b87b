"""Unscaling, skipping and clipping inside the step equal torch's separate calls."""

import copy
import types

import lion_pytorch
import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import compiled_optim as co
from tests.frontends.test_foreign_optimizers import TracedRMSprop
from tests.support.configurations import COVERING, EVERY_RULE, label
from tests.support.host_reads import HostReads
from tests.support.mid_graph import mid_graph
from tests.support.scaling import scaled_step
from tests.support.slow import slow_if
from tests.support.twins import Twins, assert_unchanged, give_gradients, parameters, snapshot

pytestmark = pytest.mark.usefixtures("few_slots")
INF, NAN = float("inf"), float("nan")


@pytest.mark.parametrize(
    ("name", "options", "capturable", "target"),
    [
        # Each kernel takes Inductor seconds, and other tests give it every rule.
        slow_if(target == "inductor" and configuration not in COVERING, *configuration, capturable, target)
        for configuration in EVERY_RULE[1:]
        for capturable in (False, True)
        for target in ("eager", "cpu", "inductor")
    ],
    ids=label,
)
def test_scaled_and_clipped_with_overflows(name, options, capturable, target):
    twins, scaler = (
        Twins(name, target=target, max_grad_norm=2.0, capturable=capturable, **options),
        co.GradScaler(),
    )
    for poison in (INF, None, None, NAN, -INF, None):
        before = snapshot(twins.optimizer)
        scaled_step(twins, scaler, poison, max_norm=2.0)
        if poison is not None and (before[1] or not capturable):
            assert_unchanged(twins.optimizer, before)
    twins.check()
    assert scaler.get_scale() == 2.0**13


@pytest.mark.parametrize("target", ["eager", "cpu"])
@pytest.mark.parametrize(("capturable", "reads"), [(True, 0), (False, 1)])
@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_host_reads(max_norm, capturable, reads, target):
    twins, scaler = Twins(target=target, max_grad_norm=max_norm, capturable=capturable), co.GradScaler()
    scaled_step(twins, scaler)
    with HostReads() as counted:
        scaler.step(twins.optimizer)
        scaler.update()
    assert counted.count == reads


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize(
    "make_scaler", [co.GradScaler, lambda: torch.amp.GradScaler("cpu")], ids=["ours", "torch"]
)
def test_an_earlier_unscale_is_not_applied_twice(make_scaler, capturable):
    twins, scaler = Twins("SGD", max_grad_norm=100.0, capturable=capturable, momentum=0.9), make_scaler()

    def unscale_and_hide_overflows():
        scaler.unscale_(twins.optimizer)
        torch.nn.utils.clip_grad_value_(twins.params, 50.0)

    for poison in (None, INF, None):
        scaled_step(twins, scaler, poison, 100.0, unscale_and_hide_overflows)
    twins.check()


def test_folded_unscaling_leaves_gradients_alone_and_refuses_a_second_step():
    twins, scaler = Twins(), co.GradScaler(4.0)
    scaled_step(twins, scaler)
    torch.testing.assert_close(twins.params[0].grad, 4 * twins.expected[0].grad)
    scaler.step(twins.optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.step(twins.optimizer)


@pytest.mark.parametrize("target", ["eager", "cpu"])
def test_large_finite_gradients_are_not_an_overflow(target):
    twins, scaler = Twins("SGD", target=target), co.GradScaler(2.0**100)
    scaled_step(twins, scaler)
    assert twins.check() and scaler.get_scale() == 2.0**100


@pytest.mark.parametrize("observer", ["wrapper", "pre-hook"])
def test_code_around_the_step_sees_unscaled_gradients_and_no_skipped_step(observer):
    twins, scaler, seen = Twins(capturable=True), co.GradScaler(), []

    def look(*_):
        seen.append(twins.params[0].grad.abs().max() < 10)

    if observer == "wrapper":  # As Accelerate does, to tell whether a step was skipped.
        plain = twins.optimizer.step
        twins.optimizer.step = types.MethodType(
            lambda self, *a, **k: look() or plain(*a, **k), twins.optimizer
        )
    else:
        twins.optimizer.register_step_pre_hook(look)
    for poison in (None, INF):
        scaled_step(twins, scaler, poison)
    assert twins.check() and seen == [True]


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD"])
def test_scalers_never_leave_the_unscaling_to_our_classes(name):
    """With this flag torch_npu's scaler passes itself to `step`, and torch's sets attributes."""
    assert not hasattr(getattr(co, name)(parameters(), fused=True), "_step_supports_amp_scaling")


def clipped(twins, max_norm):
    plain = twins.reference.step
    twins.reference.step = lambda: twins.norms.append(clip_grad_norm_(twins.expected, max_norm)) or plain()
    twins.norms = []
    return twins


@pytest.mark.parametrize("max_norm", [0.5, 1e4, INF])
@pytest.mark.parametrize("library", [co, torch.optim], ids=["ours", "stock"])
def test_clipping_equals_clip_grad_norm(library, max_norm):
    twins = clipped(Twins("SGD", library=library, max_grad_norm=max_norm, momentum=0.9), max_norm)
    twins.add_group(parameters([(300_001,)], torch.float64))
    twins.step(3).step(missing={0}).check(tolerance=1e-6)
    torch.testing.assert_close(twins.optimizer.grad_norm, twins.norms[-1].float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("target", ["eager", "cpu"])
def test_the_norm_against_fp64(target, dtype):
    params = parameters([(70_001,), (0,), (3, 5)], dtype)
    for param in params:
        param.grad = 1000 * torch.randn_like(param)
    optimizer = co.compile_step(co.SGD(params), target, max_grad_norm=1.0, strict=True)
    optimizer.step()
    exact = sum(p.grad.to(torch.complex128).abs().square().sum() for p in params).sqrt()
    torch.testing.assert_close(optimizer.grad_norm.double(), exact, rtol=1e-5, atol=0)


def test_a_nan_norm_spreads_as_in_torch():
    twins = clipped(Twins("SGD", max_grad_norm=1.0), 1.0)
    assert (
        twins.step(gradient=lambda p: torch.full_like(p, NAN if p.dim() == 0 else 1))
        .check()
        .params[0]
        .isnan()
        .all()
    )


def test_clipping_reaches_sparse_gradients():
    twins = Twins("SGD", parameters([(4, 3), (5,)]), max_grad_norm=1.0, strict=False)
    give_gradients(twins.expected)
    twins.params[0].grad, twins.params[1].grad = (
        twins.expected[0].grad.to_sparse(),
        twins.expected[1].grad.clone(),
    )
    with pytest.warns(co.FallbackWarning, match="sparse"):
        twins.optimizer.step()
    clipped(twins, 1.0).reference.step()
    twins.check()


@pytest.mark.parametrize("how", ["direct", "nested", "disabled", "copy", "stock copy"])
def test_clipping_is_never_lost(how, monkeypatch):
    if how == "disabled":
        monkeypatch.setenv("COMPILED_OPTIM_DISABLE", "1")
    library = torch.optim if how in ("disabled", "stock copy") else co
    twins = clipped(Twins("SGD", parameters([(4, 3), (5,)]), library=library, max_grad_norm=0.5), 0.5)
    if how in ("direct", "nested"):
        step = twins.optimizer.step if how == "direct" else mid_graph(twins.optimizer)
        twins.run = torch.compile(step, fullgraph=True)
    elif "copy" in how:
        twins.optimizer = copy.deepcopy(twins.optimizer)
        twins.params = twins.optimizer.param_groups[0]["params"]
    twins.step(3).check()
    torch.testing.assert_close(twins.optimizer.grad_norm, twins.norms[-1])


@pytest.mark.parametrize("cls", [TracedRMSprop, lion_pytorch.Lion])
def test_clipping_a_foreign_optimizer_after_its_closure(cls):
    twins = Twins(params=parameters([(4, 3)]), target=None)
    twins.optimizer, twins.reference = (
        co.compile_step(cls(twins.params), max_grad_norm=0.5),
        cls(twins.expected),
    )
    clipped(twins, 0.5).step(2)
    twins.expected[0].grad = torch.ones(4, 3)
    twins.optimizer.step(lambda: setattr(twins.params[0], "grad", torch.ones(4, 3)))
    twins.reference.step()
    torch.testing.assert_close(twins.check().optimizer.grad_norm, twins.norms[-1])


@pytest.mark.parametrize("value", [-1.0, NAN, "1", True])
def test_bad_max_grad_norm(value):
    with pytest.raises(ValueError, match="max_grad_norm must be a positive number"):
        co.compile_step(co.SGD(parameters()), max_grad_norm=value)
