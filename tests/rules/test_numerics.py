"""Equal to torch's single-tensor result within rounding."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import compiled_optim as co
from tests.support.configurations import ALL, COVERING, label
from tests.support.features import schedulers_take_a_1d_lr
from tests.support.slow import slow_if
from tests.support.twins import Twins, parameters

pytestmark = pytest.mark.usefixtures("few_slots")
TARGETS = ["eager", "cpu", "inductor"]
NARROW = [torch.bfloat16, torch.float16]


def on_targets(configurations, quick):
    """Inductor takes seconds for each kernel, so it leaves all but `quick` to the slow cases."""
    cases = [
        slow_if(target == "inductor" and own not in quick, *own, target)
        for own in configurations
        for target in TARGETS
    ]
    return pytest.mark.parametrize(("name", "options", "target"), cases, ids=label)


@on_targets([*COVERING, *ALL], [COVERING[0], COVERING[1], COVERING[4]])
def test_every_option_over_100_steps(name, options, target):
    twins = Twins(name, target=target, **options).step(100).check()
    assert {bucket.target for bucket in twins.report.buckets} == {target}


@on_targets(COVERING, COVERING[1:2])
def test_fp64_stays_fp64(name, options, target):
    Twins(name, parameters(dtype=torch.float64), target=target, **options).step(100).check()


@pytest.mark.parametrize(("name", "options"), COVERING, ids=label)
def test_stock_classes_and_ours_before_compiling(name, options):
    Twins(name, library=torch.optim, target="auto", **options).step(100).check()
    Twins(name, target=None, **options).step(10).check()


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@on_targets([COVERING[0], COVERING[1], COVERING[4]], COVERING[:1])
def test_16_bit_is_fp32_math_rounded_once(name, options, dtype, target):
    (param,) = parameters([(4099,)], dtype)
    wide = torch.nn.Parameter(param.detach().float())
    # torch's classes, since ours give fp16 weights a master.
    optimizer = co.compile_step(getattr(torch.optim, name)([param], lr=0.05, **options), target, strict=True)
    reference = getattr(torch.optim, name)([wide], lr=0.05, foreach=False, **options)
    for _ in range(100):
        param.grad = torch.randn_like(param)
        wide.grad = param.grad.float()
        optimizer.step()
        reference.step()
        pairs = [(value, reference.state[wide][key]) for key, value in optimizer.state[param].items()]
        for actual, exact in [(param.data, wide.data), *(pair for pair in pairs if pair[0].dim())]:
            assert actual.dtype == dtype
            # Only a value within fp32 rounding of a tie may round the other way.
            torch.testing.assert_close(actual, exact.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-6)
            assert (actual != exact.to(dtype)).float().mean() < 0.05
            exact.copy_(actual)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_cpu_conversions_are_exact_for_every_16_bit_value(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    for lr, grad in itertools.product((0.0, 0.5, 2.0**-8, 2.0**-11, 0.3), (values, values.roll(1), -values)):
        param = torch.nn.Parameter(values.clone())
        param.grad = grad.clone()
        co.compile_step(torch.optim.SGD([param], lr=lr), "cpu", strict=True).step()
        expected = (values.float() - lr * grad.float()).to(dtype)
        torch.testing.assert_close(param.data, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("name", "options"), COVERING, ids=label)
def test_nan_and_inf_spread_as_in_torch(name, options, target):
    special = torch.tensor([float("nan"), float("inf"), -float("inf"), 1e30, 0.0, 1e-30, 1.0] * 5)
    twins = Twins(name, parameters([special.shape]), target=target, **options).step()
    twins.step(gradient=lambda _: special.clone()).check().step(2).check()


@pytest.mark.parametrize("target", TARGETS)
def test_zero_lr_and_zero_gradient_leave_weights_alone(target):
    twins = Twins(target=target, lr=0.0)
    before = [p.detach().clone() for p in twins.params]
    twins.step(2, gradient=torch.zeros_like)
    torch.testing.assert_close([p.data for p in twins.params], before, rtol=0, atol=0)


def test_scalars_are_formed_in_fp64():
    twins = Twins(params=parameters([(8,)])).step(gradient=torch.ones_like)
    assert twins.optimizer.state[twins.params[0]]["exp_avg_sq"][0] == torch.tensor(1 - 0.999)


def test_result_does_not_depend_on_the_thread_count():
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            torch.manual_seed(1)
            results.append(
                Twins(params=parameters([(3,), (300_001,), (1,), (70_000,)])).step(2).check().params
            )
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_eager_cuts_large_tensors_without_changing_the_result():
    Twins(params=parameters([(700, 401)]), target="eager").step(3).check()


@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
def test_tensor_hyperparameters(shape):
    if shape and not schedulers_take_a_1d_lr():
        pytest.skip("this torch's schedulers take only a 0-d tensor for the lr")
    betas = (torch.tensor(0.8, dtype=torch.float64), torch.tensor(0.99, dtype=torch.float64))
    twins = Twins(lr=torch.full(shape, 0.01), betas=betas)
    twins.schedule(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=10).step(10).check()


def test_mixed_dtypes_in_a_group_and_complex_parameters():
    params = parameters() + parameters(dtype=torch.float64) + parameters([(4, 3), ()], torch.complex64)
    Twins("Adam", params, amsgrad=True, weight_decay=0.1).step(10).check()


@settings(max_examples=40)
@given(
    configuration=st.sampled_from(COVERING),
    shapes=st.lists(st.lists(st.integers(0, 41), max_size=3), min_size=1, max_size=6),
    steps=st.lists(st.tuples(st.floats(0, 0.1), st.sets(st.integers(0, 5))), min_size=1, max_size=8),
)
def test_any_shapes_schedule_and_missing_gradients(configuration, shapes, steps):
    torch.manual_seed(0)
    twins = Twins(configuration[0], parameters(shapes), **configuration[1])
    for lr, missing in steps:
        for optimizer in twins.both:
            optimizer.param_groups[0]["lr"] = lr
        twins.step(missing=missing).check()
