"""The native checks take ordinary steps, and decline the rest to Python's."""

import ctypes
from concurrent.futures import Future

import pytest
import torch

import compiled_optim as co
from compiled_optim._torch.features import GRAD_DTYPE
from compiled_optim.step import native_scan
from compiled_optim.step.prepare import Planner
from tests.support.configurations import FORMATS, build
from tests.support.features import needs
from tests.support.twins import Twins, give_gradients, parameters, snapshot


def test_ordinary_steps_never_reach_python_checks(monkeypatch):
    params = parameters() + parameters(dtype=torch.float64)
    params.append(torch.nn.Parameter(torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)))
    twins = Twins(params=params)
    twins.add_group(parameters(), lr=0.1, amsgrad=True)
    buckets = twins.step().report.buckets
    monkeypatch.setattr(Planner, "prepare", lambda *_: pytest.fail("declined"))
    twins.step(missing={0, 7, 14}).step(missing={1}).step(2).check()
    assert set(twins.report.buckets) == set(buckets)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        *(("AdamW", *FORMATS[form]) for form in ("remainder", "stochastic", "stochastic_int8")),
        ("NAdam", *FORMATS["stochastic"]),
        ("ASGD", torch.float32, {"t0": 2, "lambd": 0.5}),
        ("ASGD", torch.float32, {"t0": 2, "capturable": True, "skip_nonfinite": True}),
    ],
    ids=str,
)
def test_scalar_state_and_formats_get_the_bits_that_pythons_checks_give(name, dtype, options, monkeypatch):
    def train(left_out):
        torch.manual_seed(0)
        params = parameters([(n,) for n in range(30, 50)] + [(5, 13), ()], dtype)
        groups = [{"params": params[:3], "lr": 0.02}, {"params": []}, {"params": params[3:]}]
        optimizer = build(name, groups, "cpu", **options)
        with monkeypatch.context() as patch:
            for step in range(7):
                give_gradients(params)
                if step:  # Counts and scalar state then differ within a group.
                    params[step * 3].grad = None
                    patch.setattr(*left_out)
                if step == 3 and options.get("skip_nonfinite"):
                    params[0].grad[0] = float("inf")
                optimizer.step()
        return snapshot(optimizer)

    in_python = train((native_scan.NativeScan, "prepare", lambda *_: None))
    natively = train((Planner, "prepare", lambda *_: pytest.fail("declined")))
    torch.testing.assert_close(natively, in_python, rtol=0, atol=0)


def test_offsets_of_the_wrong_length_are_refused():
    give_gradients(params := parameters([(70,)]))
    optimizer = build("AdamW", params, "cpu", state_dtype="int8")
    optimizer.step(), optimizer.step()
    state = optimizer.state[params[0]]
    state["exp_avg_offsets"] = state["exp_avg_offsets"][:2].clone()
    before = params[0].clone()
    with pytest.raises(RuntimeError, match="exp_avg_offsets"):
        optimizer.step()
    assert torch.equal(params[0], before) and state["step"] == 2


def test_memory_that_becomes_shared_is_noticed():
    twins = Twins(params=parameters([(50_000,), (50_000,)]), strict=False).step(2)
    for params in (twins.params, twins.expected):
        params[1].data = params[0].data
    with pytest.warns(co.FallbackWarning, match="share memory"):
        twins.step(2).check()


def test_no_step_waits_for_the_build(monkeypatch):
    library, loading = native_scan.loading().result(), Future()
    monkeypatch.setattr(native_scan, "loading", lambda: loading)
    monkeypatch.setattr(loading, "result", lambda: library if loading.done() else pytest.fail("waited"))
    twins = Twins().step(3).check()
    loading.set_result(library)
    monkeypatch.setattr(Planner, "prepare", lambda *_: pytest.fail("declined"))
    twins.step(2).check()


def test_python_checks_serve_when_the_scan_cannot_be_built(monkeypatch):
    loading = Future()
    loading.set_result("no headers")
    monkeypatch.setattr(native_scan, "loading", lambda: loading)
    with pytest.warns(co.FallbackWarning, match="checked more slowly in Python: no headers") as caught:
        twins = Twins().step(3, missing={1}).step(3).check()
    assert len(caught) == 1 and twins.report.buckets[0].target == "cpu"


@pytest.mark.parametrize(
    "grad_dtype", [torch.bfloat16, pytest.param(torch.float32, marks=needs(GRAD_DTYPE))], ids=str
)
def test_a_nan_with_every_bit_set_stays_nan_in_bf16(grad_dtype, monkeypatch):
    param = torch.nn.Parameter(torch.ones(65, dtype=torch.bfloat16))
    param.grad_dtype = grad_dtype
    param.grad = torch.zeros(65, dtype=grad_dtype)
    optimizer = co.compile_step(co.SGD([param]), strict=True)
    optimizer.step()
    monkeypatch.setattr(Planner, "prepare", lambda *_: pytest.fail("declined"))
    for lr, bits in [(torch.tensor(-1).view(torch.float64).item(), 0), (0.1, -1)]:
        param.data.fill_(1)
        param.grad = torch.full((65 * grad_dtype.itemsize,), bits, dtype=torch.int8).view(grad_dtype)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        assert param.isnan().all()


def test_the_scan_takes_the_devices_that_it_is_given():
    library, runs = native_scan.loading().result(), native_scan._Runs()
    # Meta tensors have their offsets for addresses.
    weight, grad, average, step = torch.empty(64, device="meta")[8:].split([3, 3, 3, 1, 46])[:4]
    weight.grad = grad

    def scan(step, in_kernel, *devices):
        state, samples = (
            {weight: {"m": average, "step": step}},
            native_scan._samples(*map(torch.device, devices)),
        )
        try:
            shape = ctypes.byref(native_scan._Shape(1, 0, 1, in_kernel, not in_kernel))
            return library.scan([[weight]], [["m", "step"]], state, samples, shape, ctypes.byref(runs))
        finally:
            library.release()

    assert scan(step, True, "cpu", "meta") == 1
    assert (runs[0].device, *native_scan._table("Q", runs[0].addresses, 4)) == (1, 32, 44, 56, 68)
    assert scan(torch.tensor(4.0), False, "meta") == 1 and runs[0].numbers[0] == 4
    assert scan(step, True, "cpu") < 0
    assert scan(step, False, "meta") < 0, "the host cannot read this count"
    assert scan(torch.tensor(4.0), True, "meta") < 0, "the kernel cannot reach this count"
