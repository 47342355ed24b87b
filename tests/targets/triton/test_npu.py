"""The kernels for triton-ascend, run by Triton's interpreter. lower_for_ascend.py compiles them."""

import pytest
import torch

import compiled_optim as co
from compiled_optim.targets import registry, trial
from compiled_optim.targets.triton import npu
from compiled_optim.targets.triton.runtime import module_from
from tests.support.configurations import FORMATS, build
from tests.support.overwriting import assert_a_write_is_honoured
from tests.support.slow import slowly
from tests.support.staged import assert_like_the_rule, run, staged
from tests.support.twins import parameters, snapshot, train
from tests.support.two_npus import TwoNpus
from tests.targets.triton.workers import interpreted


def as_on_an_npu(monkeypatch):
    monkeypatch.setitem(registry.VARIANTS, ("triton", "cpu"), npu.NpuTritonTarget)
    monkeypatch.setattr(npu, "_cores", lambda device: 3)
    monkeypatch.setattr(npu, "module_from", with_a_range_of_scalars)


def with_a_range_of_scalars(source):
    """The interpreter's scalars are arrays of one element, which NumPy 2 no longer takes as an index."""
    module = module_from(source)
    module.range = lambda *bounds: range(*(bound.handle.data.item() for bound in bounds))
    return module


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("NAdam", (torch.float32, {})),
        ("RAdam", FORMATS["master"]),
        ("AdamW", FORMATS["8_bytes"]),
        ("AdamW", FORMATS["stochastic_int8"]),
        slowly("AdamW", (torch.bfloat16, {"master_weights": torch.float16, "state_dtype": torch.int8})),
        ("Lion", FORMATS["stochastic"]),
    ],
)
@interpreted
def test_equals_the_cpu_target(name, form, monkeypatch):
    as_on_an_npu(monkeypatch)
    runs, (dtype, options) = [], form
    for target in ("triton", "cpu"):
        torch.manual_seed(0)
        params = parameters([(5,), (4 * npu.BLOCK + 3,), (), (7, 3)], dtype)
        runs.append(train(build(name, params, target, **options), range(2)))
    assert co.explain(runs[0]).buckets[0].route.endswith("triton-ascend")
    torch.testing.assert_close(*map(snapshot, runs), rtol=0, atol=0)


@pytest.mark.parametrize("case", ["lamb", "watched"])
@interpreted
def test_reductions_over_whole_tensors(case, monkeypatch):
    as_on_an_npu(monkeypatch)
    optimizer = co.compile_step(staged(case, shapes := [(90, 70), (5,)]), "triton", strict=True)
    assert_like_the_rule(case, run(optimizer, steps=2), shapes, steps=2)
    assert co.explain(optimizer).buckets[0].target == "triton"


@interpreted
def test_a_write_through_data_is_honoured(monkeypatch):
    as_on_an_npu(monkeypatch)
    optimizer = build("RAdam", parameters([(6, 8)], torch.bfloat16), "triton", master_weights=True)
    assert_a_write_is_honoured(optimizer, optimizer.step)


@interpreted
def test_a_launch_goes_to_the_tensors_npu(monkeypatch):
    class Watched:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return lambda table, *others: (npus.launch([table]), self.kernel[grid](table, *others))

    as_on_an_npu(monkeypatch)
    npus, function = TwoNpus(monkeypatch), npu._function
    monkeypatch.setattr(npu, "_function", lambda *kernel: Watched(function(*kernel)))
    monkeypatch.setattr(trial, "verdicts", {})
    train(build("SGD", parameters([(5,)]), "triton"), range(1))
    assert (npus.launches, npus.current) == (4, 0)  # The first-use check has three.


@interpreted
def test_no_scalar_takes_the_division_that_huaweis_compiler_crashes_on(monkeypatch):
    """Scaled state divides by its scale."""
    as_on_an_npu(monkeypatch)
    sources, print_update = [], npu.print_update
    monkeypatch.setattr(
        npu, "print_update", lambda *kernel: sources.append(print_update(*kernel)) or sources[-1]
    )
    monkeypatch.setattr(npu, "_function", npu._function.__wrapped__)
    train(build("Lion", parameters([(5,)]), "triton", state_dtype=torch.float16), range(1))
    scalars = "".join(source.split("for done in")[0] for source in sources)
    assert "= 1 / " in scalars and "div_rn" not in scalars


@interpreted
def test_fp64_is_refused(monkeypatch):
    as_on_an_npu(monkeypatch)
    with pytest.raises(RuntimeError, match="no fp64"):
        train(build("SGD", parameters([(5,)], torch.float64), "triton"), range(1))
