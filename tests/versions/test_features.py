"""What a torch lacks degrades alone and says so, and what leans on its internals proves itself first."""

import re
import types
from concurrent.futures import Future

import pytest
import torch

import compiled_optim as co
from compiled_optim import doctor
from compiled_optim._torch import features
from compiled_optim.step import native_scan
from compiled_optim.step.prepare import Planner
from tests.support.documented import ROOT
from tests.support.mid_graph import mid_graph
from tests.support.twins import Twins, parameters


@pytest.mark.parametrize("feature", features.FEATURES, ids=lambda feature: feature.name)
def test_the_release_that_a_message_names_agrees_with_the_probe(feature):
    assert feature.present == (torch.__version__ >= feature.since)
    assert f"| {feature.since} |" in (ROOT / "docs/troubleshooting.md").read_text()


def test_our_muon_extends_torchs_where_there_is_one():
    assert issubclass(co.Muon, getattr(torch.optim, "Muon", ())) == features.MUON.present


def test_a_name_that_torch_lacks_raises_only_when_called():
    feature = features.SWAP_IN
    name = feature.name.removeprefix("torch.optim.")
    assert (getattr(co, name) is getattr(torch.optim, name, None)) == feature.present
    stand_in = features.from_torch_optim(feature._replace(present=False))
    with pytest.raises(NotImplementedError, match=f"lacks {feature.name}, which torch {feature.since} has"):
        stand_in([torch.ones(2, 2)])


def test_a_kernel_is_first_traced_from_inside_a_compiled_graph():
    """Newer releases watch a graph's first run through a dispatch mode, which a trace must not see."""

    class DescentRule(co.Rule):
        def update(self, param, grad, *, lr):
            return (param - lr * grad,)

    class Descent(co.RuleOptimizer):
        rule = DescentRule

    (param,) = parameters([(5,)])
    optimizer, param.grad, expected = Descent([param], {"lr": 0.5}), torch.ones(5), param.detach() - 0.5
    torch.compile(mid_graph(optimizer), fullgraph=True)()
    torch.testing.assert_close(param.detach(), expected)
    assert co.explain(optimizer).buckets[0].target == "cpu"


def test_the_native_checks_work_with_this_torch(monkeypatch):
    twins = Twins().step(2)
    monkeypatch.setattr(Planner, "prepare", lambda *_: pytest.fail("declined"))
    twins.step(2).check()


@pytest.mark.parametrize("fault", ["layout", "commit", "scan"])
def test_native_checks_that_fail_their_trial_step_aside(fault, monkeypatch):
    load_library = native_scan.load_library

    def faulty(*args):
        real = load_library(*args)
        names = "initialise", "scan", "rescan", "gather", "commit", "fill", "release"
        working = {name: getattr(real, name) for name in names}
        return types.SimpleNamespace(**{**working, fault: lambda *_: 0})

    if fault == "layout":
        monkeypatch.setattr(native_scan, "impl_offset", lambda _: None)
    else:
        monkeypatch.setattr(native_scan, "load_library", faulty)
    loading = Future()
    loading.set_result(native_scan._load())
    monkeypatch.setattr(native_scan, "loading", lambda: loading)
    with pytest.warns(co.FallbackWarning, match="checked more slowly in Python: .*this torch"):
        assert Twins().step(4).check().report.buckets[0].target == "cpu"


@pytest.mark.usefixtures("few_slots")
def test_doctor_prints_each_feature_and_checks_each_target(capsys):
    assert doctor.doctor() == 0
    printed = capsys.readouterr().out
    for feature in features.FEATURES:
        state = "available" if feature.present else f"missing, .*torch {feature.since} has it"
        assert re.search(f"^{re.escape(feature.name)}: {state}$", printed, re.MULTILINE), printed
    for line in ("native checks: available", "cpu +cpu +ok", "inductor +cpu +ok"):
        assert re.search(f"^{line}", printed, re.MULTILINE), printed
