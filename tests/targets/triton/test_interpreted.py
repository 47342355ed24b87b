"""The `triton` target under Triton's interpreter, against the `cpu` target."""

import itertools
import math
import re
import warnings

import pytest
import torch

import compiled_optim as co
from compiled_optim import doctor
from compiled_optim.ir.kernel import KernelKey
from compiled_optim.step.execute import Executor
from compiled_optim.step.prepare import Planner
from compiled_optim.targets import inductor
from compiled_optim.targets.base import Bucket
from compiled_optim.targets.triton import expressions, tables, target
from compiled_optim.targets.triton.source import BLOCK, LANES
from compiled_optim.targets.triton.stage_source import StagePrinter
from tests.support.configurations import EVERY_RULE, FORMAT_CASES, FORMATS, FP8, label
from tests.support.features import inductor_runs
from tests.support.host_reads import HostReads
from tests.support.twins import Twins, assert_unchanged, give_gradients, parameters, snapshot
from tests.targets.triton.training import keep_scalars_in_tensors, trained
from tests.targets.triton.workers import interpreted


def assert_same(*args, **options):
    found, expected = (trained(on, *args, **options) for on in ("triton", "cpu"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "options"), EVERY_RULE, ids=label)
@interpreted
def test_every_rule(name, options):
    assert_same(name, steps=7 if name in ("RAdam", "ASGD") else 3, fused=True, **options)


@pytest.mark.parametrize("storage", FORMAT_CASES)
@interpreted
def test_every_storage_format(storage):
    dtype, options = FORMATS[storage]
    assert_same("AdamW", dtype, **options)


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "ASGD"])
@interpreted
def test_clipping_with_counts_on_the_host(name):
    assert_same(name, max_norm=0.5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("NAdam", {"max_norm": 0.5}),
        ("FusedAdam", {}),
        ("AdamW", {"dtype": torch.bfloat16, "master_weights": "remainder", "state_dtype": FP8}),
    ],
)
@interpreted
def test_an_overflow_skips_the_step_inside_the_kernel(name, options, monkeypatch):
    expected = trained("cpu", name, scaled=True, capturable=True, **options)
    keep_scalars_in_tensors(monkeypatch)
    found = trained("triton", name, scaled=True, capturable=True, **options)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@interpreted
def test_fp64():
    Twins("RAdam", parameters(dtype=torch.float64), target="triton").step(7).check()


@interpreted
def test_the_scan_joins_groups_and_leaves_counts_to_the_kernel(monkeypatch):
    twins = Twins("NAdam", parameters([(3,)] * LANES), target="triton", fused=True)
    twins.add_group(parameters([(5,), (2, 3)]), lr=0.1)
    twins.step()
    monkeypatch.setattr(Planner, "prepare", lambda *_: pytest.fail("declined"))
    twins.step(missing=range(1, LANES - 1)).step(missing=range(2, LANES)).check()


@interpreted
def test_scalars_on_the_device_are_read_there(monkeypatch):
    keep_scalars_in_tensors(monkeypatch)
    params, lr = parameters([(5,), (3,)]), torch.tensor(0.1)
    optimizer = co.compile_step(co.ASGD(params, lr=lr, capturable=True), "triton", 1.0, True)
    give_gradients(params)
    optimizer.step()
    optimizer.step()
    lr.fill_(0.5)
    with HostReads() as reads:
        optimizer.step()
    assert reads.count == 0
    state = optimizer.state[params[0]]
    assert state["step"] == 3 and state["eta"].item() == pytest.approx(0.5 / (1 + 1.5e-4) ** 0.75)


@interpreted
def test_the_norm_of_mixed_and_misaligned_gradients():
    grads = [torch.randn(9 * BLOCK + 1), torch.randn(BLOCK + 2)[1:], torch.empty(0)]
    grads += [torch.randn(BLOCK + 1).to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float64)]
    grads.append(torch.full((3,), 1e30))
    for some in (grads[:-1], grads):
        expected = torch.cat([grad.double() for grad in some]).norm()
        torch.testing.assert_close(
            Executor("triton", strict=True).norm(some, 2), expected, rtol=1e-14, atol=0
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@interpreted
def test_the_norm_beyond_the_range_of_fp32_squares(dtype):
    """Gradients of each size, and single values: among zeros in a block, and among others in the tail."""
    noise, limits = torch.randn(BLOCK + 5).clamp(-2, 2), torch.finfo(dtype)
    sizes = [0, limits.tiny / 8, 1e-30, 1e-20, 2.0**-41, 2.0**-39, 1e17, 1e18, 1e30, limits.max / 2]
    grads = [noise * size for size in sizes]
    for size, (place, others) in itertools.product((1e-30, 1e30, -math.inf, math.nan), ((7, 0), (-1, 1))):
        grads.append((noise * others).index_fill(0, torch.tensor(place), size))
    executor = Executor("triton", strict=True)
    found = torch.stack([executor.norm([grad.to(dtype)], 2) for grad in grads])
    expected = torch.stack(grads).to(dtype).double().square().sum(1).sqrt()
    torch.testing.assert_close(found, expected, rtol=1e-14, atol=0, equal_nan=True)


@interpreted
def test_elements_beyond_32_bits(monkeypatch):
    """Only the last two programs of the launch run, and only their pages are ever touched."""
    size, rows = 2**31 + BLOCK + 5, tables.Tables.rows

    def last_blocks(*args):
        table, row_of_block, blocks = rows(*args)
        if blocks < 2**20:
            return table, row_of_block, blocks
        table[tables.FIRST_BLOCK] -= blocks - 2
        return table, row_of_block, 2

    monkeypatch.setattr(tables.Tables, "rows", last_blocks)
    param = torch.nn.Parameter(torch.empty(size, dtype=torch.bfloat16))
    param.grad = torch.empty_like(param)
    param.data[2**31 - 1 :], param.grad[2**31 - 1 :] = 3, 2
    co.compile_step(co.SGD([param], lr=1.0), "triton", strict=True).step()
    assert param[2**31 - 1] == 3 and (param[2**31 :] == 1).all()


def _apply(function, dtype, *operands):
    """`function` over the operands, as a kernel of its own."""

    def formula(out, *inputs):
        out.copy_(function(*inputs))

    row = [torch.empty_like(operands[0], dtype=dtype), *operands]
    key = KernelKey(formula, 0, tuple(t.dtype for t in row), (0,))
    bucket = Bucket(key, torch.device("cpu"), [[t] for t in row], [row[0].numel()], [()], [0])
    target.TritonTarget().prepare(bucket).run()
    return row[0]


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "pow"])
@interpreted
def test_transcendental_functions(name):
    sizes = torch.tensor(
        [0, 1e-300, 1e-17, 1e-9, 0.3, 0.5, 1, 2, 3, 20.5, 800, math.inf], dtype=torch.float64
    )
    values = torch.cat([sizes, -sizes, torch.tensor([math.nan], dtype=torch.float64)])
    operands = torch.cartesian_prod(values, values).T.contiguous() if name == "pow" else [values]
    found, expected = _apply(getattr(torch, name), torch.float64, *operands), getattr(torch, name)(*operands)
    torch.testing.assert_close(
        found, expected, rtol=2e-13 if name == "pow" else 1e-15, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8], ids=str)
@interpreted
def test_narrow_floats_are_widened_and_rounded_as_torch_does(dtype):
    codes = torch.arange(256, dtype=torch.uint8) if dtype == FP8 else torch.arange(-(2**15), 2**15).short()
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    wide = codes.view(dtype).float()
    torch.testing.assert_close(_apply(torch.Tensor.float, torch.float32, codes.view(dtype)), wide, **exact)
    finite = wide[wide.isfinite()].sort().values
    ties = finite[:-1] / 2 + finite[1:] / 2
    values = torch.cat([wide, ties, ties.nextafter(ties * 0)])
    found = _apply(lambda x: x.to(dtype), dtype, values)
    torch.testing.assert_close(found.float(), values.to(dtype).float(), **exact)


@interpreted
def test_the_backends_chains():
    twins = Twins("RMSprop", parameters([(7, 5), (33,)]), target=None, library=torch.optim, momentum=0.5)
    twins.run = torch.compile(twins.optimizer.step, backend="compiled_optim", options={"target": "triton"})
    twins.step(3).check()
    assert any(str(key).startswith("chain") for key, *_ in target.PROGRAMS)


@interpreted
def test_a_captured_step():
    twins = Twins("NAdam", parameters([(7, 5), (33,)]), target="triton", capturable=True)
    give_gradients(twins.params)
    twins.run = co.capture(twins.optimizer)
    assert twins.step(3).check().report.buckets[0].target == "triton"


def _break_subtraction(monkeypatch):
    monkeypatch.setitem(expressions._IN_FP32, "sub", "{0} + {1}")
    monkeypatch.setattr(target, "PROGRAMS", {})


@interpreted
def test_a_wrong_kernel_never_touches_a_weight(monkeypatch):
    _break_subtraction(monkeypatch)
    monkeypatch.setattr(inductor, "SLOTS", 2)
    # With an lr of 0, the step itself could not show the fault.
    twins = Twins("Adagrad", target="triton", lr=0.0, fused=True)
    before = snapshot(twins.optimizer)
    with pytest.raises(RuntimeError, match=r"strict=True.*failed its check"):
        twins.step()
    assert_unchanged(twins.optimizer, before)
    assert doctor._check("triton", "cpu")[0] == "MISMATCH"

    twins = Twins("Adagrad", target="triton", strict=False, fused=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", co.FallbackWarning)
        twins.step(3).check()
    message, *more = [str(own.message) for own in caught if own.category is co.FallbackWarning]
    assert "using the inductor target" in message
    # An old torch's Inductor does not start beside this Triton.
    assert (len(more), twins.report.buckets[0].target) == (
        (0, "inductor") if inductor_runs() else (1, "eager")
    )


def _take_roots_as_gfx942_does(monkeypatch):
    """With Triton 3.6 it refines `v_rsq_f32`, which takes a subnormal for zero."""
    import numpy
    from triton.runtime.interpreter import InterpreterBuilder

    def root(x):
        return numpy.where((x > 0) & (x < 2.0**-126), numpy.float32("nan"), numpy.sqrt(x))

    monkeypatch.setattr(InterpreterBuilder, "create_precise_sqrt", lambda self, x: self.unary_op(x, root))
    monkeypatch.setattr(target, "PROGRAMS", {})


@interpreted
def test_roots_are_exact_on_a_device_whose_root_takes_no_subnormal(monkeypatch):
    _take_roots_as_gfx942_does(monkeypatch)
    bits = torch.cat([torch.arange(300), torch.arange(0, 2**31 - 1, 2**20 - 3)]).int()
    values = torch.cat([bits.view(torch.float32), torch.tensor([-0.0, -1e-40, -1e30, math.inf])])
    roots = values.double().sqrt().float()
    for function, expected in ((torch.sqrt, roots), (torch.rsqrt, 1 / roots)):
        found = _apply(function, torch.float32, values)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@interpreted
def test_a_root_that_takes_no_subnormal_is_noticed(monkeypatch):
    _take_roots_as_gfx942_does(monkeypatch)
    monkeypatch.setitem(expressions._IN_FP32, "sqrt", "tl.sqrt_rn({0})")
    with pytest.raises(RuntimeError, match="differs from eager torch at zeros, subnormals"):
        Twins(target="triton").step()


@interpreted
def test_the_sign_of_a_nan_in_int8_state_fails_no_check():
    """On scratch values, a centered variance is often negative."""
    options = {"momentum": 0.5, "centered": True, "weight_decay": 0.1, "maximize": True}
    trained("triton", "RMSprop", torch.bfloat16, 1.0, steps=1, **options, **FORMATS["stochastic_int8"][1])


@interpreted
def test_a_norm_that_overflows_is_noticed(monkeypatch):
    printed = StagePrinter.source

    def in_fp32(printer):
        return re.sub(r"is_out_of_range\(.*\)", "False", printed(printer))

    monkeypatch.setattr(StagePrinter, "source", in_fp32)
    monkeypatch.setattr(target, "PROGRAMS", {})
    with pytest.raises(RuntimeError, match=r"the gradient norm on .* failed its check"):
        Twins(target="triton", max_grad_norm=1.0).step()


@interpreted
def test_a_wrong_norm_is_noticed(monkeypatch):
    monkeypatch.setitem(expressions._EXPRESSIONS, "reciprocal", "{0}")
    monkeypatch.setattr(target, "PROGRAMS", {})
    with pytest.raises(RuntimeError, match=r"the gradient norm on .* failed its check"):
        Twins(target="triton", max_grad_norm=1.0).step()


@interpreted
def test_the_interpreter_is_never_given_another_devices_addresses():
    with pytest.raises(RuntimeError, match="cannot reach meta tensors"):
        Twins(params=parameters(device="meta"), target="triton").step()


@interpreted
def test_doctor_checks_it():
    assert ("triton", "cpu") in doctor._targets() and doctor._check("triton", "cpu")[0] == "ok"
