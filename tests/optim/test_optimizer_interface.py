"""From outside, ours and compiled stock optimizers look like torch's."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch

import compiled_optim as co
from compiled_optim.state.stock import RULES
from tests.support.twins import Twins, assert_unchanged, give_gradients, parameters, snapshot

libraries = pytest.mark.parametrize("library", [co, torch.optim], ids=["ours", "stock"])


def test_everything_in_torch_optim_is_here():
    assert set(torch.optim.__all__) <= set(co.__all__)
    from compiled_optim.lr_scheduler import StepLR

    assert StepLR is torch.optim.lr_scheduler.StepLR


@pytest.mark.parametrize("name", [cls.__name__ for cls in (*RULES, torch.optim.AdamW)])
def test_arguments_and_defaults(name):
    ours, stock = getattr(co, name), getattr(torch.optim, name)
    own, theirs = (list(inspect.signature(cls).parameters.values()) for cls in (ours, stock))
    assert own[: len(theirs)] == theirs
    added = {argument.name: argument.default for argument in own[len(theirs) :]}
    assert added.pop("capturable", False) is False and added.pop("fused", None) is None
    assert ("cautious" in added) == ("Adam" in name) and not added.pop("cautious", False)
    decouples = name in ("Adam", "AdamW", "NAdam", "RAdam", "Adafactor")
    assert ("cautious_weight_decay" in added) == decouples and not added.pop("cautious_weight_decay", False)
    assert added == {
        **dict.fromkeys(("master_weights", "state_dtype", "ema_decay", "max_grad_norm", "norm_group")),
        **dict.fromkeys(("stochastic_rounding", "track_norms", "skip_nonfinite"), False),
    }
    assert ours(parameters(), **added).defaults == stock(parameters()).defaults
    assert repr(ours(parameters())) == repr(stock(parameters()))


@libraries
def test_compile_step_is_in_place_and_leaves_the_class_alone(library):
    optimizer, other = library.AdamW(parameters()), library.AdamW(parameters())
    step = library.AdamW.step
    assert co.compile_step(co.compile_step(optimizer, "eager"), strict=True) is optimizer
    assert type(optimizer) is library.AdamW and library.AdamW.step is step
    assert (co.explain(optimizer).target, co.explain(other).target) == ("auto", "eager")


@libraries
def test_closure_and_hooks_run_once(library):
    twins, events = Twins(library=library), []
    twins.optimizer.register_step_pre_hook(lambda *_: events.append("pre"))
    twins.optimizer.register_step_post_hook(lambda *_: events.append("post"))

    def closure():
        events.append("closure")
        twins.params[0].sum().backward()
        return 7

    with torch.no_grad():
        assert twins.optimizer.step(closure) == twins.optimizer.step(closure=closure) == 7
    assert events == ["pre", "closure", "post"] * 2
    assert twins.optimizer.state[twins.params[0]]["step"] == 2


@libraries
def test_gradients_are_only_read(library):
    twins = Twins("Adam", library=library, maximize=True, weight_decay=0.1).step(2)
    torch.testing.assert_close(
        [p.grad for p in twins.params], [p.grad for p in twins.expected], rtol=0, atol=0
    )


@libraries
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_copy_steps_its_own_weights(duplicate, library):
    original = Twins(library=library).step().optimizer
    other, before = duplicate(original), snapshot(original)
    give_gradients(other.param_groups[0]["params"])
    other.step()
    assert_unchanged(original, before)
    assert not torch.equal(other.param_groups[0]["params"][0], before[0][0])


@libraries
def test_a_dropped_optimizer_frees_its_weights(library):
    twins = Twins(library=library).step(2)
    weight = weakref.ref(twins.params[0])
    del twins
    gc.collect()
    assert weight() is None


@libraries
@pytest.mark.parametrize("fused", [None, True])
def test_torchs_grad_scaler_unscales_and_skips(fused, library):
    twins, scaler = Twins(library=library, fused=fused), torch.amp.GradScaler("cpu")
    for factor in (1.0, float("inf"), 2.0):
        twins.optimizer.zero_grad()
        scaler.scale(sum(p.sum() for p in twins.params) * factor).backward()
        scaler.step(twins.optimizer)
        scaler.update()
        if factor < 3:
            for param in twins.expected:
                param.grad = torch.full_like(param, factor)
            twins.reference.step()
    twins.check()


def test_the_callers_modes_do_not_reach_the_first_compile():
    # A kind that no other test uses, so that it is traced here.
    twins = Twins("SGD", parameters(dtype=torch.float64), momentum=0.5, maximize=True, dampening=0.1)

    def run():
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            twins.optimizer.step()

    twins.run = run
    twins.step(2).check()


def test_explain_leads_with_whether_the_step_is_compiled():
    def verdict(optimizer):
        return str(co.explain(optimizer)).splitlines()[0]

    twins = Twins(params=parameters([(3,), (4,)]))
    assert verdict(twins.optimizer).startswith("No kernel has run")
    assert verdict(twins.step().optimizer) == "Compiled: 2 tensors on the cpu target."
    assert verdict(Twins(target=None).step().optimizer).endswith("Pass fused=True, or call compile_step.")
    twins.params[0].grad = twins.params[0].grad.to_sparse()
    with pytest.warns(co.FallbackWarning):
        (mixed := co.compile_step(co.SGD(twins.params))).step()
    assert verdict(mixed).startswith("Partly compiled: 1 tensor on the cpu target")
    assert "sparse" in str(co.explain(mixed)).splitlines()[1]


def test_explain_names_kind_target_and_passes():
    report = Twins(params=parameters([(3,), (4,)]), amsgrad=True).step().report
    assert "AdamW(amsgrad) on float32, cpu: 2 tensors, 7 elements -> cpu" in str(report)
    matches = {p.name: p.matches for p in report.buckets[0].passes}
    assert [name for name in matches if matches[name]] == [
        "canonicalise",
        "hoist_scalars",
        "fuse_elementwise",
    ]


def test_the_profiler_sees_the_step():
    twins = Twins().step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        twins.optimizer.step()
    assert "Optimizer.step#AdamW.step" in {event.name for event in profile.events()}
