"""The tests that need a GPU. `make gpu` runs them."""

import functools

import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR

import compiled_optim as co
from compiled_optim.targets.triton.source import BLOCK
from tests.support.configurations import EVERY_RULE, FORMATS, label
from tests.support.twins import SHAPES, Twins, give_gradients, parameters
from tests.targets.triton.training import trained

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(("name", "options"), EVERY_RULE, ids=label)
def test_equal_to_torch(name, options):
    twins = Twins(name, parameters([*SHAPES, (2 * BLOCK + 5,)], device="cuda"), target="auto", **options)
    twins.schedule(OneCycleLR, max_lr=0.1, total_steps=101, cycle_momentum=name == "SGD").step(100).check()
    assert {bucket.target for bucket in twins.report.buckets} == {"triton"}


@pytest.mark.parametrize("storage", FORMATS)
def test_every_storage_format_equals_the_cpu_target(storage):
    dtype, options = FORMATS[storage]
    found = trained("triton", "AdamW", dtype, device="cuda", fused=True, **options)
    assert_equal(found, trained("cpu", "AdamW", dtype, fused=True, **options))


@pytest.mark.parametrize("name", ["NAdam", "FusedAdam"])
def test_clipping_and_an_overflow_equal_the_cpu_target(name):
    options = {"max_norm": 0.5, "scaled": True, "capturable": True}
    assert_equal(trained("triton", name, device="cuda", **options), trained("cpu", name, **options))


def kernels_of_a_step(name, target, count, **options):
    """The kernels that a step launches. It raises if it waits for the device."""
    twins = Twins(
        name, parameters([(n + 100,) for n in range(count)], device="cuda"), target=target, **options
    )
    give_gradients(twins.step(3).params)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            twins.optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    return sorted(name for name in names if not name.startswith("Memcpy HtoD"))


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "ASGD"])
@pytest.mark.parametrize("fused", [None, True])
def test_four_launches_with_clipping_and_no_read_back(name, fused):
    kernels = kernels_of_a_step(name, "auto", 200, fused=fused, max_grad_norm=1.0)
    assert kernels == ["body", "finish", "prologue", "squares"]


def test_inductor_does_not_split_adamw():
    assert 0 < sum(name.startswith("triton") for name in kernels_of_a_step("AdamW", "inductor", 16)) <= 2


def test_a_captured_step_follows_a_schedule():
    twins = Twins("NAdam", parameters(device="cuda"), target="auto", capturable=True)
    give_gradients(twins.params)
    twins.run = co.capture(twins.optimizer)
    twins.schedule(OneCycleLR, max_lr=0.1, total_steps=11, cycle_momentum=False).step(10).check()
    assert {bucket.target for bucket in twins.report.buckets} == {"triton"}


def test_a_users_own_graph_outlives_later_steps():
    twins = Twins(params=parameters(device="cuda"), target="auto", capturable=True).step(2)
    grads, graph = [torch.zeros_like(param) for param in twins.params], torch.cuda.CUDAGraph()
    for param, grad in zip(twins.params, grads, strict=True):
        param.grad = grad
    with torch.cuda.graph(graph):
        twins.optimizer.step()
    twins.step(2)

    def replay():
        for param, grad in zip(twins.params, grads, strict=True):
            grad.copy_(param.grad)
        graph.replay()

    twins.run = replay
    twins.step(3).check()


def test_steps_on_changing_streams():
    twins = Twins(params=parameters([(1 << 22,), (5,)], device="cuda"), target="auto", fused=True)
    for _ in range(6):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            twins.step()
        torch.cuda.current_stream().wait_stream(side)
    twins.check()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
def test_two_devices():
    twins = Twins(params=parameters(device="cuda:1") + parameters(device="cuda:0"), target="auto", fused=True)
    assert {bucket.device.index for bucket in twins.step(4).check().report.buckets} == {0, 1}
    assert torch.cuda.current_device() == 0


def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB")
    param = torch.nn.Parameter(torch.full((2**31 + 2053,), 3.0, dtype=torch.bfloat16, device="cuda"))
    param.grad = torch.full_like(param, 2.0)
    optimizer = co.compile_step(co.SGD([param], lr=1.0), "triton", 1e9, True)
    optimizer.step()
    assert (param == 1).all() and optimizer.grad_norm.item() == pytest.approx(2 * param.numel() ** 0.5)
