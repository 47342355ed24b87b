"""`compile_step` on optimizers that have a step of their own."""

import types

import lion_pytorch
import pytest
import pytorch_optimizer
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR

import compiled_optim as co
from compiled_optim._torch.features import MUON
from tests.support.features import dynamo_groups_tensors, needs
from tests.support.twins import Twins, assert_unchanged, clones, give_gradients, parameters, snapshot
from tests.third_party.catalogue import libraries

pytestmark = pytest.mark.filterwarnings("error:.*lr_scheduler.step:UserWarning")
SHAPES = [(7, 5), (4, 9)]


def beside_eager(cls, strict=True, **options):
    twins = Twins(params=parameters(SHAPES), target=None)
    twins.optimizer = co.compile_step(cls(twins.params, lr=0.01, **options), strict=strict)
    twins.reference = cls(twins.expected, lr=0.01, **options)
    return twins


class Halved(torch.optim.AdamW):
    def step(self, closure=None):
        loss = super().step(closure)
        with torch.no_grad():
            for param in self.param_groups[0]["params"]:
                param.mul_(0.5)
        return loss


class TracedRMSprop(torch.optim.RMSprop):
    def step(self, closure=None):
        return super().step(closure)


class TracedNAdam(torch.optim.NAdam):
    def step(self):
        return super().step()


class WithItem(torch.optim.Adafactor):
    def step(self):
        return super().step()


class OursClipped(co.AdamW):
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param.grad.clamp_(-0.1, 0.1)
        return super().step(closure)


class Rebinding(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            state["count"] = state.get("count", 0) + 1
            state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * param.grad
            param -= self.param_groups[0]["lr"] / (1 - 0.9 ** state["count"]) * state["mean"]


class Restless(torch.optim.Optimizer):
    """Dynamo needs a new graph for each step."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "history": ""})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["history"] += "."
        for param in group["params"]:
            param.sub_(param.grad, alpha=group["lr"] / len(group["history"]))


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (lion_pytorch.Lion, {"weight_decay": 0.1}),
        (pytorch_optimizer.Tiger, {}),
        (TracedRMSprop, {"momentum": 0.9, "centered": True}),
        (TracedNAdam, {}),
        (Halved, {}),
        (OursClipped, {}),
        (Rebinding, {}),
    ],
)
def test_fused_and_equal_under_a_schedule(cls, options):
    twins = beside_eager(cls, **options).schedule(CosineAnnealingLR, T_max=30)
    compilations = twins.step(4).report.compilations
    report = twins.step(16).check().report
    assert report.compilations == compilations
    assert {(bucket.target, bucket.tensors) for bucket in report.buckets} == {("cpu", 2)}
    assert {graph.other_ops_run_by for graph in report.graphs} == {"eager"}


def test_matrix_work_goes_to_inductor_and_the_schedule_still_does_not_recompile():
    twins = beside_eager(pytorch_optimizer.LARS, momentum=0.9).schedule(CosineAnnealingLR, T_max=30)
    report = twins.step(12).check().report
    assert report.buckets and "-> inductor" in str(report)


def test_a_wrapper_on_the_instance_is_kept():
    twins, calls = Twins(params=parameters(SHAPES), library=torch.optim, target=None), torch.zeros(())
    plain = twins.optimizer.step

    def counted(self):
        calls.add_(1)
        return plain()

    twins.optimizer.step = types.MethodType(counted, twins.optimizer)
    co.compile_step(co.compile_step(twins.optimizer))
    assert twins.step(3).check().report.buckets and calls == 3


def test_closure_and_hooks_run_once_and_eagerly():
    optimizer, events = beside_eager(lion_pytorch.Lion).optimizer, []
    optimizer.register_step_post_hook(lambda *_: events.append(("hook", torch.compiler.is_compiling())))

    def closure():
        events.append(("closure", torch.compiler.is_compiling()))
        sum(p.sum() for p in optimizer.param_groups[0]["params"]).backward()
        return 3

    assert optimizer.step(closure) == optimizer.step(closure=closure) == 3
    assert events == [("closure", False), ("hook", False)] * 2
    assert co.explain(optimizer).buckets


@pytest.mark.parametrize(
    ("cls", "why"),
    [
        (WithItem, r"Tensor\.item"),
        (Restless, "recompile.limit"),
    ],
)
def test_what_dynamo_cannot_trace_runs_eagerly_and_says_why(cls, why):
    with pytest.warns(co.FallbackWarning, match=why) as caught:
        twins = beside_eager(cls, strict=False).step(12).check()
    assert sum(w.category is co.FallbackWarning for w in caught) == len(twins.report.fallbacks) == 1
    assert cls.__name__ in twins.report.fallbacks[0]


@pytest.mark.filterwarnings("ignore:.*AdaBelief.*recompile.limit:compiled_optim.FallbackWarning")
def test_a_step_that_only_some_releases_of_dynamo_can_trace_is_right_either_way():
    report = beside_eager(pytorch_optimizer.AdaBelief, strict=False).step(12).check().report
    assert bool(report.buckets) != any("recompile" in reason for reason in report.fallbacks), report


def test_lbfgs_is_left_to_torch():
    def solve(optimizer):
        def closure():
            optimizer.zero_grad()
            loss = sum((p - 1).square().sum() for p in optimizer.param_groups[0]["params"])
            loss.backward()
            return loss

        optimizer.step(closure)
        return optimizer.param_groups[0]["params"]

    params = parameters(SHAPES)
    expected = solve(torch.optim.LBFGS(clones(params)))
    optimizer = co.compile_step(co.LBFGS(params))
    with pytest.warns(co.FallbackWarning, match="LBFGS is left to torch's own step"):
        torch.testing.assert_close(solve(optimizer), expected, rtol=0, atol=0)
    assert "LBFGS" in str(co.explain(optimizer)) and co.explain(optimizer).compilations == 0


@needs(MUON)
def test_muon_is_compiled_once_for_a_schedule():
    twins = beside_eager(torch.optim.Muon, weight_decay=0.1).schedule(CosineAnnealingLR, T_max=30)
    compilations = twins.step(4).report.compilations
    # Its matrix products are in bf16, and Inductor rounds less often between them.
    report = twins.step(12).check(tolerance=2e-3).report
    assert report.compilations == compilations and report.fallbacks == ()
    assert "inductor" in {graph.other_ops_run_by for graph in report.graphs}


@pytest.mark.parametrize("cls", [WithItem, co.SparseAdam])
def test_a_strict_first_step_that_would_run_eagerly_changes_nothing(cls):
    twins = beside_eager(cls)
    give_gradients(twins.params)
    before = snapshot(twins.optimizer)
    with pytest.raises(RuntimeError, match="strict=True"):
        twins.optimizer.step()
    assert_unchanged(twins.optimizer, before)


def test_torch_compile_on_top():
    twins = beside_eager(lion_pytorch.Lion).step()
    twins.run = torch.compile(twins.optimizer.step, backend="compiled_optim")
    twins.step(3).check()


@pytest.mark.parametrize("name", ["Yogi", "ADOPT"])
def test_math_pow_of_the_step_count_compiles_once(name):
    # Where Dynamo cannot trace ADOPT's foreach form, its loop is still a case.
    options = {"foreach": False} if name == "ADOPT" and not dynamo_groups_tensors() else {}
    twins = beside_eager(getattr(pytorch_optimizer, name), **options)
    compilations = twins.step(3).report.compilations
    assert twins.step(12).check().report.compilations == compilations


def test_chains_with_reductions_are_grouped():
    report = beside_eager(libraries()[0].Lamb).step(5).check().report
    (bucket,) = report.buckets
    assert (bucket.target, bucket.route) == ("cpu", "2 stages") and bucket.tensors > 1


def test_once_tracing_is_given_up_dynamo_is_left_out(monkeypatch):
    twins = beside_eager(WithItem)
    co.compile_step(twins.optimizer)
    with pytest.warns(co.FallbackWarning, match=r"\.py, line \d+\)\. Rid that code of"):
        twins.step()
    monkeypatch.setattr("compiled_optim.frontends.dynamo.foreign.raising_errors", None)
    twins.step(2).check()
