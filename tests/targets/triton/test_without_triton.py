"""What a user sees when Triton is missing, old or broken."""

import sys
import types

import pytest
import torch

import compiled_optim as co
from compiled_optim.step.execute import Executor
from compiled_optim.targets.triton import runtime
from tests.support.twins import Twins, assert_unchanged, snapshot


@pytest.fixture(params=["missing", "old", "no driver"])
def cause(request, monkeypatch):
    found, message = {
        "missing": (None, "needs Triton 3.6, which comes with torch 2.10, but importing it gave"),
        "old": (types.SimpleNamespace(__version__="3.3.1"), "needs Triton 3.6.* but this is Triton 3.3.1"),
        "no driver": (types.SimpleNamespace(__version__="3.6.0"), "Triton does not work here"),
    }[request.param]

    def import_module(name):
        with monkeypatch.context() as patch:  # Only for us: Inductor imports Triton too.
            patch.setitem(sys.modules, name, found)
            return __import__(name)

    monkeypatch.setattr(runtime, "importlib", types.SimpleNamespace(import_module=import_module))
    runtime.load_triton.cache_clear()
    yield message
    runtime.load_triton.cache_clear()


def test_auto_picks_it_for_cuda():
    assert Executor("auto").target_for(torch.device("cuda", 1)).name == "triton"


@pytest.mark.parametrize("max_grad_norm", [None, 1e9])
def test_inductor_takes_over_with_one_warning(cause, max_grad_norm, few_slots):
    twins = Twins("Adagrad", target="triton", strict=False, fused=True, max_grad_norm=max_grad_norm)
    with pytest.warns(co.FallbackWarning, match=f"using the inductor target for cpu: .*{cause}") as caught:
        twins.step(3).check()
    assert sum(own.category is co.FallbackWarning for own in caught) == 1
    assert twins.report.buckets[0].target == "inductor"


def test_strict_raises_and_changes_nothing(cause):
    twins = Twins(target="triton", fused=True)
    before = snapshot(twins.optimizer)
    with pytest.raises(RuntimeError, match=cause):
        twins.step()
    assert_unchanged(twins.optimizer, before)
