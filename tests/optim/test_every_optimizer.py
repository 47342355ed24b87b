"""One suite over every exported class that has a rule, eager and compiled."""

import copy
import inspect
import pickle

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import compiled_optim as co
from tests.support.configurations import EVERY_RULE, OTHER_RULES, WITH_A_RULE, build, label
from tests.support.mid_graph import mid_graph
from tests.support.slow import slow_if
from tests.support.twins import (
    Twins,
    assert_unchanged,
    clones,
    parameters,
    snapshot,
    through_a_file,
    train,
)

every_class = pytest.mark.parametrize("name", WITH_A_RULE)
every_rule = pytest.mark.parametrize(("name", "options"), EVERY_RULE, ids=label)
eager_and_compiled = pytest.mark.parametrize("target", [None, "cpu"], ids=["eager", "compiled"])


def test_no_class_is_left_out():
    in_other_files = {"Adafactor", "AdEMAMix", "Lamb", "Lars", "AdamWScheduleFree", "Prodigy"}
    assert set(WITH_A_RULE) == {name for name, _ in EVERY_RULE} | {"FusedAdam", "FusedSGD"} | in_other_files


@pytest.mark.usefixtures("few_slots")
@pytest.mark.parametrize(
    ("name", "options", "target"),
    [
        slow_if(
            target == "inductor" and name in ("Adadelta", "Adagrad", "NAdam", "RMSprop"),
            name,
            options,
            target,
        )
        for name, options in OTHER_RULES
        for target in ("eager", "cpu", "inductor")
    ],
    ids=label,
)
def test_equal_to_torch_under_a_schedule_with_missing_gradients(name, options, target):
    twins = Twins(name, target=target, **options).schedule(CosineAnnealingLR, T_max=50)
    compilations = twins.step(2, missing={1}).report.compilations
    report = twins.step(20).step(3, missing={0, 2}).step(15).check().report
    assert report.compilations == compilations and {bucket.target for bucket in report.buckets} == {target}


@pytest.mark.parametrize(("name", "options"), OTHER_RULES, ids=label)
def test_fp64_and_complex_beside_fp32_with_a_tensor_lr(name, options):
    torch.set_default_dtype(torch.float64)  # Or torch keeps `mu_product` and `eta` in fp32.
    try:
        dtypes = [torch.float32, torch.float64, *([] if name == "Lion" else [torch.complex64])]
        params = [param for dtype in dtypes for param in parameters([(4, 3), ()], dtype)]
        Twins(name, params, lr=torch.tensor(0.01), **options).step(10).check()
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("name", "options"), OTHER_RULES, ids=label)
def test_nan_and_inf_spread_as_in_torch(name, options):
    special = torch.tensor([float("nan"), float("inf"), -float("inf"), 0.0, 1e-30, 1.0] * 5)
    twins = Twins(name, parameters([special.shape]), **options).step()
    twins.step(gradient=lambda _: special.clone()).check()


@pytest.mark.parametrize(
    ("name", "options", "inside_a_function"),
    # Inside a function all rules are one op. These differ in their counts and their first state.
    [
        slow_if(inside and name not in ("ASGD", "NAdam", "Rprop"), name, options, inside)
        for name, options in OTHER_RULES
        for inside in (False, True)
    ],
    ids=label,
)
def test_under_torch_compile(name, options, inside_a_function):
    twins = Twins(name, parameters([(4, 3), ()]), target=None, **options).schedule(
        CosineAnnealingLR, T_max=30
    )
    step = mid_graph(twins.optimizer) if inside_a_function else twins.optimizer.step
    twins.run = torch.compile(
        step, backend="compiled_optim" if inside_a_function else "aot_eager", fullgraph=True
    )
    twins.step(12).check()


@eager_and_compiled
@every_class
def test_closures_hooks_and_names(name, target):
    model, events = torch.nn.Linear(3, 2), []
    optimizer = build(name, model.named_parameters(), target)

    def note(event, result=None):
        return lambda *_: events.append(event) or result

    optimizer.register_step_pre_hook(note("pre"))
    optimizer.register_step_post_hook(note("post"))
    optimizer.register_state_dict_pre_hook(note("saving"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {**saved, "extra": 1})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: events.append(saved.pop("extra")))
    optimizer.register_load_state_dict_post_hook(lambda own: events.append(len(own.state)))

    def closure():
        model(torch.ones(3)).sum().backward()
        return note("closure", 7)()

    with register_optimizer_step_pre_hook(note("first")), register_optimizer_step_post_hook(note("last")):
        assert optimizer.step(closure) == 7
    optimizer.load_state_dict(optimizer.state_dict())
    assert events == ["first", "pre", "closure", "post", "last", "saving", 1, 2]
    assert optimizer.param_groups[0]["param_names"] == ["weight", "bias"] and name in repr(optimizer)


@eager_and_compiled
@every_class
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))], ids=["copy", "pickle"]
)
def test_a_copy_continues_alike_on_its_own_weights(name, target, duplicate):
    original = train(build(name, parameters(), target), range(2))
    other, before = duplicate(original), snapshot(original)
    train(other, range(2, 4))
    assert_unchanged(original, before)
    assert_unchanged(other, snapshot(train(original, range(2, 4))))
    assert {bucket.target for bucket in co.explain(other).buckets} == {target or "eager"}


@eager_and_compiled
@every_class
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_resumed_run_is_bit_equal(name, target, dtype):
    unbroken = train(build(name, parameters(dtype=dtype), target), range(4))
    resumed = build(name, clones(unbroken.param_groups[0]["params"]), target)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    assert_unchanged(train(resumed, range(4, 8)), snapshot(train(unbroken, range(4, 8))))


def aged(checkpoint):
    """As torch 1.x saved it."""
    for group in checkpoint["param_groups"]:
        for flag in ("foreach", "capturable", "differentiable", "fused"):
            group.pop(flag, None)
    for state in checkpoint["state"].values():
        state.update({key: state[key].item() for key in ("step", "mu_product", "eta", "mu") if key in state})
    return checkpoint


@every_rule
@pytest.mark.parametrize("library", [co, torch.optim], ids=["ours", "stock"])
@pytest.mark.parametrize("prepare", [dict, aged], ids=["current", "old"])
def test_checkpoints_cross_both_ways(name, options, library, prepare):
    twins = Twins(name, library=library if name != "Lion" else co, **options).step(3).step(missing={1})
    ours, theirs = (prepare(through_a_file(optimizer.state_dict())) for optimizer in twins.both)
    twins.optimizer.load_state_dict(theirs)
    twins.reference.load_state_dict(ours)
    twins.step(4).check()


@every_class
@pytest.mark.parametrize("capturable", [False, True])
def test_a_checkpoint_of_another_model_is_refused_by_name(name, capturable):
    def named(shapes):
        params = zip(("first", "it's {0}"), parameters(shapes), strict=True)
        options = {"capturable": capturable} if name != "FusedSGD" else {}
        return train(build(name, params, "cpu", **options), range(2))

    optimizer, other = named([(3,), (4, 2)]), named([(3,), (2, 4)])
    other.param_groups[0]["lr"] = 0.5
    before, groups = snapshot(optimizer), copy.deepcopy(optimizer.state_dict()["param_groups"])
    with pytest.raises(
        ValueError, match=r"parameter 1 \(\"it's \{0\}\"\) of group 0: .* has shape \(2, [14]\)"
    ):
        optimizer.load_state_dict(other.state_dict())
    assert_unchanged(optimizer, before)
    assert optimizer.state_dict()["param_groups"] == groups


@pytest.mark.parametrize("library", [co, torch.optim], ids=["ours", "stock"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda saved: saved["state"][1].pop("exp_avg_sq"),
            "parameter 1 of group 0: state 'exp_avg_sq' is missing",
        ),
        (lambda saved: saved["state"][0].pop("step"), "state 'step' is missing"),
        (lambda saved: saved["state"][0].update(step="3"), "'step' is a str"),
        (
            lambda saved: saved["state"].update({0: {"sum": torch.ones(7, 5)}}),
            "has state 'sum', but no 'exp_avg'",
        ),
        (lambda saved: saved["state"].update({0: [1]}), "is a list"),
        (lambda saved: saved["param_groups"][0].pop("betas"), "group 0 has no 'betas'"),
        (lambda saved: saved["param_groups"][0].update(lr="0.1"), "lr must be one real number"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "doesn't match the size"),
        (lambda saved: saved.pop("param_groups"), "has no 'param_groups'"),
    ],
)
def test_a_damaged_checkpoint_is_refused(damage, message, library):
    twins = Twins(library=library).step(2)
    saved = through_a_file(twins.optimizer.state_dict())
    damage(saved)
    with pytest.raises(ValueError, match=message):
        twins.step().optimizer.load_state_dict(saved)
    twins.step(2).check()


@every_rule
def test_replaced_tensors_and_a_model_cast(name, options):
    twins = Twins(name, **options).step(2)
    for state in twins.optimizer.state.values():
        state.update({key: value.clone() for key, value in state.items()})
    twins.step(2).check()
    for optimizer, params in zip(twins.both, (twins.params, twins.expected), strict=True):
        optimizer.zero_grad()
        for param in params:
            param.data = param.data.double()
    twins.reference.load_state_dict(twins.reference.state_dict())  # torch's needs this to survive.
    twins.step(2)
    torch.testing.assert_close(twins.params, twins.expected, rtol=1e-5, atol=1e-5)


@every_class
def test_sparse_gradients_go_to_torch_or_are_refused(name):
    if name in ("SGD", "Adagrad"):
        twins = Twins(name, parameters([(4, 3), (5,)]), strict=False)
        with pytest.warns(co.FallbackWarning, match="sparse"):
            twins.step(
                3, gradient=lambda p: torch.randn_like(p).to_sparse() if p.dim() == 2 else torch.ones(5)
            )
        assert "sparse" in str(twins.check().report)
        return
    optimizer = train(build(name, parameters([(4, 3), (5,)]), "cpu"), range(1))
    last = optimizer.param_groups[0]["params"][1]
    last.grad, before = last.grad.to_sparse(), snapshot(optimizer)
    with pytest.raises(RuntimeError, match="does not support sparse gradients"):
        optimizer.step()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize(
    "name", [n for n in WITH_A_RULE if "differentiable" in inspect.signature(getattr(co, n)).parameters]
)
def test_a_differentiable_step_has_torchs_gradients(name):
    def gradient(library, prepare):
        torch.manual_seed(0)
        start, grad = (torch.rand(5, dtype=torch.float64, requires_grad=True) for _ in range(2))
        param = start.clone()
        param.grad = grad
        prepare(getattr(library, name)([param], lr=0.5, differentiable=True)).step()
        return torch.autograd.grad(param.square().sum(), [start, grad], allow_unused=True)

    with pytest.warns(co.FallbackWarning, match="differentiable"):
        torch.testing.assert_close(
            gradient(co, co.compile_step), gradient(torch.optim, lambda o: o), rtol=0, atol=0
        )
