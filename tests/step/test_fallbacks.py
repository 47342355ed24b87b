"""Running eagerly is allowed, with one warning, and shows in `explain`."""

import json
import os
import subprocess
import sys

import pytest
import torch

import compiled_optim as co
from tests.support.twins import Twins, assert_unchanged, give_gradients, parameters, snapshot

SCRIPT = """
import json, warnings, torch
from tests.support.twins import Twins, parameters
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    twins = Twins(params=parameters() + parameters(dtype=torch.float64), target="auto", strict=False)
    twins.step(5).check()
print(json.dumps({
    "warnings": [str(w.message) for w in caught],
    "targets": [bucket.target for bucket in twins.report.buckets],
    "report": str(twins.report),
}))
"""


def in_new_process(**environment):
    variables = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-compiler", "no C++ compiler"), ("false", "failed")]
)
def test_without_a_working_compiler(compiler, cause):
    result = in_new_process(CXX=compiler)
    assert len(result["warnings"]) == 1
    assert cause in result["warnings"][0] and cause in result["report"]
    assert result["targets"] == ["eager", "eager"]


@pytest.mark.parametrize("library", [co, torch.optim], ids=["ours", "stock"])
def test_disable_runs_everything_eagerly(library, monkeypatch):
    monkeypatch.setenv("COMPILED_OPTIM_DISABLE", "1")
    twins = Twins(library=library).step(3).check()
    assert all(bucket.target == "eager" for bucket in twins.report.buckets)
    assert "COMPILED_OPTIM_DISABLE" in str(twins.report)
    assert "step" not in vars(twins.optimizer)


def test_sparse_sgd_goes_to_torch_and_the_rest_stays_compiled():
    twins = Twins("SGD", parameters([(4, 3), (5,)]), momentum=0.9, strict=False)
    with pytest.warns(co.FallbackWarning, match="sparse") as caught:
        twins.step(3, gradient=lambda p: torch.randn_like(p).to_sparse() if p.dim() == 2 else torch.ones(5))
    assert len(caught) == 1
    assert [(b.target, b.tensors) for b in twins.check().report.buckets] == [("cpu", 1)]


def test_strict_raises_before_writing():
    twins = Twins("SGD", parameters([(4, 3), (5,)]), momentum=0.9)
    give_gradients(twins.params)
    twins.params[1].grad = twins.params[1].grad.to_sparse()
    before = snapshot(twins.optimizer)
    with pytest.raises(RuntimeError, match=r"strict=True.*sparse"):
        twins.optimizer.step()
    assert_unchanged(twins.optimizer, before)


def test_tensor_subclass_goes_to_torch():
    from torch.testing._internal.two_tensor import TwoTensor

    param = torch.nn.Parameter(TwoTensor(torch.ones(3), torch.zeros(3)))
    param.grad = TwoTensor(torch.ones(3), torch.ones(3))
    with pytest.warns(co.FallbackWarning, match="TwoTensor"):
        co.compile_step(co.SGD([param], lr=0.5)).step()
    assert (param.a.tolist(), param.b.tolist()) == ([0.5] * 3, [-0.5] * 3)


def test_differentiable_step_can_be_differentiated():
    grad = torch.ones(3, requires_grad=True)
    param = torch.ones(3, requires_grad=True).clone()
    param.grad = grad
    with pytest.warns(co.FallbackWarning, match="differentiable"):
        co.compile_step(co.SGD([param], lr=0.25, differentiable=True)).step()
    assert torch.autograd.grad(param.sum(), grad)[0].tolist() == [-0.25] * 3


def test_cpu_target_refuses_other_devices():
    params = parameters(device="meta")
    give_gradients(params)
    with pytest.raises(RuntimeError, match="cannot reach tensors on meta"):
        co.compile_step(co.AdamW(params), "cpu", strict=True).step()
