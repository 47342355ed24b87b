"""Steering, weighting and saving an accumulation of `compile_train_step`, in one process."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import compiled_optim as co
from tests.checkpoints.make import FOLDER
from tests.support.accumulating import follows_a_shared_scale, summing
from tests.support.twins import through_a_file


def accumulating(scale=1.0):
    weight = nn.Parameter(torch.zeros(2))
    optimizer = co.compile_step(co.SGD([weight], lr=1.0, skip_nonfinite=True), "eager")
    train = co.compile_train_step(lambda x: (weight * x).sum(), optimizer, accumulate=3)
    train(torch.full((2,), 3.0 * scale))
    return weight, optimizer, train


@pytest.mark.parametrize("set_to_none", [True, False])
def test_sums_that_are_cleared_in_an_accumulation_raise(set_to_none):
    weight, optimizer, train = accumulating()
    optimizer.zero_grad(set_to_none)
    with pytest.raises(RuntimeError, match="Remove zero_grad"):
        train(torch.ones(2))
    assert not weight.any()


@pytest.mark.parametrize(("scale", "start"), [(1.0, -1.0), (torch.inf, 0.0)])
def test_a_step_by_hand_ends_an_accumulation(scale, start):
    weight, optimizer, train = accumulating(scale)
    optimizer.step()
    optimizer.zero_grad()
    for expected in (start, start, start - 3):
        train(torch.full((2,), 3.0))
        assert weight.tolist() == [expected] * 2


def test_a_run_resumes_in_the_middle_of_an_accumulation():
    saved = through_a_file(accumulating(2.0)[2].state_dict())
    weight, _, train = accumulating(100.0)
    train(torch.ones(2))
    for misfit in ({"accumulate": 2}, {"sums": {0: torch.ones(5)}}, {"state": {}}):
        before = weight.grad
        with pytest.raises(ValueError, match=r"accumulate=2|parameter 0|not the state_dict"):
            train.load_state_dict({**saved, **misfit})
        assert weight.grad is before
    with pytest.raises(ValueError, match="not the state_dict"):
        train.load_state_dict(None)
    train.load_state_dict(saved)
    for expected in (0.0, -4.0):
        train(torch.full((2,), 3.0))
        assert weight.tolist() == [expected] * 2
    assert train.state_dict() == {"accumulate": 3, "calls": 0, "sums": {}}


def test_a_step_by_hand_without_clearing_or_after_every_call_raises():
    weight, optimizer, train = accumulating()
    optimizer.step()
    with pytest.raises(RuntimeError, match=r"still summed. Remove step\(\)"):
        train(torch.ones(2))
    optimizer.zero_grad()
    train(torch.zeros(2))
    optimizer.step()
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="follows every call"):
        train(torch.ones(2))
    assert weight.tolist() == [-1, -1]


def test_a_function_that_clears_the_sums_raises():
    def loss(x):
        optimizer.zero_grad()
        return (weight * x).sum()

    optimizer = co.compile_step(co.SGD([weight := nn.Parameter(torch.zeros(2))]), "eager")
    (train := co.compile_train_step(loss, optimizer, accumulate=2))(torch.ones(2))
    with pytest.raises(RuntimeError, match="The function has cleared"):
        train(torch.ones(2))
    assert not weight.any()


def squares(model, x):
    return (model(x) - 1).square().mean()


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def follow(actions, target, accumulate, is_weighted):
    """A number is a batch of so many rows, and 0 one that overflows. The reference is in fp64."""

    def started(model):
        optimizer = co.SGD(model.parameters(), lr=0.1, momentum=0.9, skip_nonfinite=True, max_grad_norm=1.0)
        schedule, weight = (
            halving(co.compile_step(optimizer, target, strict=True)),
            len if is_weighted else None,
        )
        options = {"accumulate": accumulate, "scheduler": schedule, "weight": weight}
        return (
            model,
            optimizer,
            schedule,
            co.compile_train_step(lambda x: squares(model, x), optimizer, **options),
        )

    torch.manual_seed(0)
    run, pending = started(nn.Linear(3, 2)), []
    reference = copy.deepcopy(run[0]).double()
    stock_schedule = halving(stock := torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9))
    for action in actions:
        if action == "resume":
            saved, run = through_a_file([part.state_dict() for part in run]), started(nn.Linear(3, 2))
            for part, state in zip(run, saved, strict=True):
                part.load_state_dict(state)
            continue
        if action == "flush":
            run[3].flush()
        else:
            pending.append(torch.randn(action, 3) if action else torch.full((2, 3), torch.inf))
            run[3](pending[-1])
        assert run[3].has_updated == (bool(pending) if action == "flush" else len(pending) == accumulate)
        if run[3].has_updated:
            shares = [len(x) if is_weighted else 1 for x in pending]
            losses = [
                share * squares(reference, x.double()) for share, x in zip(shares, pending, strict=True)
            ]
            (sum(losses) / sum(shares)).backward()
            if nn.utils.clip_grad_norm_(reference.parameters(), 1.0).isfinite():
                stock.step()
                stock_schedule.step()
            stock.zero_grad()
            pending = []
        found, expected = (list(model.parameters()) for model in (run[0], reference))
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6, check_dtype=False)
        assert run[2].last_epoch == stock_schedule.last_epoch


@given(
    st.lists(st.sampled_from([0, 1, 2, 5, 7, "flush", "resume"]), max_size=12),
    st.integers(1, 4),
    st.booleans(),
)
def test_any_order_of_calls_flushes_and_resumes(actions, accumulate, is_weighted):
    follow(actions, "eager", accumulate, is_weighted)


def test_weights_and_flushes_through_inductor():
    follow([2, 5, 3, 4, "flush", "flush", 2, 0, 3, 5, 2, "flush"], "auto", 3, is_weighted=True)


@pytest.mark.parametrize("tokens", [(30000, 50000, 20000), (1, 0, 200000), (0, 200000, 3), (1e-9, 3e-9)])
@pytest.mark.parametrize("kind", ["weights", "autocast", "scaler"])
def test_the_size_of_the_weights_does_not_matter_in_fp16(tokens, kind):
    def loss(value, _):
        with torch.autocast("cpu", torch.float16):
            return (torch.full((1, 2), value) @ weight).float().sum()

    weight = nn.Parameter(torch.zeros(2, 1, dtype=torch.float16 if kind == "weights" else torch.float32))
    optimizer = co.compile_step(co.SGD([weight], lr=1.0), "eager")
    scaler = co.GradScaler(init_scale=1024.0, enabled=kind == "scaler")
    train = co.compile_train_step(loss, optimizer, scaler=scaler, accumulate=3, weight=lambda _, n: n)
    batches = list(zip((8.0, 16.0, 24.0), tokens, strict=False))
    for batch in batches:
        train(*batch)
    train.flush()
    mean = sum(value * count for value, count in batches) / sum(tokens)
    assert weight.flatten().tolist() == pytest.approx([-mean] * 2, rel=2e-3)


def test_sums_follow_a_scale_that_another_training_step_changes():
    follows_a_shared_scale("eager")


def test_sums_that_were_saved_without_a_scaler_take_its_scale():
    (_, stopped), (weight, train) = summing(), summing(scaler=co.GradScaler())
    stopped(torch.tensor([6.0]))
    train.load_state_dict(through_a_file(stopped.state_dict()))
    train(torch.tensor([2.0]))
    train.flush()
    assert weight.tolist() == [-4, -4]


@pytest.mark.parametrize("calls", [0, 1])
def test_a_gradient_without_a_weight_is_refused(calls):
    weight, train = summing(weight=len)
    weight.grad = torch.zeros(2)  # As zero_grad(set_to_none=False) leaves it.
    for _ in range(calls):
        train(torch.ones(99))
    weight.sum().backward()
    before = weight.grad.clone()
    with pytest.raises(RuntimeError, match="every gradient needs a weight"):
        train(torch.ones(1))
    assert not weight.any() and torch.equal(weight.grad, before)


def test_weighted_sums_refuse_a_step_by_hand_and_can_still_be_flushed():
    optimizer = co.compile_step(co.SGD([weight := nn.Parameter(torch.zeros(1))], lr=1.0), "eager")
    train = co.compile_train_step(lambda x: weight.sum() * x.mean(), optimizer, accumulate=3, weight=len)
    train(torch.ones(70))
    with pytest.raises(RuntimeError, match=r"not a mean yet.*flush"):
        optimizer.step()
    train.flush()
    assert weight.item() == pytest.approx(-1)


@pytest.mark.parametrize("loads_scaler", [False, True])
def test_saved_sums_are_right_with_or_without_the_scalers_checkpoint(loads_scaler):
    first, second = co.GradScaler(init_scale=8.0), co.GradScaler(init_scale=1024.0)
    (_, stopped), (weight, train) = summing(scaler=first), summing(scaler=second)
    stopped(torch.tensor([6.0]))
    train.load_state_dict(through_a_file(stopped.state_dict()))
    if loads_scaler:
        second.load_state_dict(first.state_dict())
    train.flush()
    assert weight.tolist() == [-6, -6]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("weighted", {}, "with weight="),
        ("weighted-unit", {}, "with weight="),
        ("mean", {"weight": len}, "without weight="),
        ("scaled", {}, "a scaler"),
    ],
)
def test_sums_of_another_kind_are_refused(name, options, cause):
    weight, train = summing(**options)
    with pytest.raises(ValueError, match=cause):
        train.load_state_dict(torch.load(FOLDER / f"accumulation-{name}.state", weights_only=True))
    assert weight.grad is None


@pytest.mark.parametrize("name", ["mean", "weighted", "weighted-unit", "scaled"])
def test_a_released_checkpoint_resumes(name):
    """Each was saved after one call of three, with a gradient of 6. The weight was 2, and the scale 8."""
    kind = name.removesuffix("-unit")
    options = {"weighted": {"weight": len}, "scaled": {"scaler": co.GradScaler()}}.get(kind, {})
    weight, train = summing(**options)
    train.load_state_dict(torch.load(FOLDER / f"accumulation-{name}.state", weights_only=True))
    train(torch.zeros(1))
    train(torch.zeros(1))
    assert weight.tolist() == pytest.approx([-3 if kind == "weighted" else -2] * 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda _: {"weight": 3}, "weight must be a function"),
        (lambda _: {"weight": lambda x: -1}, "one number that is not negative"),
        (lambda _: {"weight": lambda x: -x[0]}, "one number that is not negative"),
        (lambda _: {"weight": lambda x: x[0] * torch.nan}, "one number that is not negative"),
        (lambda _: {"weight": lambda x: None}, "one number that is not negative"),
        (lambda _: {"weight": lambda x: x}, "one number that is not negative"),
        (lambda _: {"sync_each_batch": "no"}, "must be False or True"),
        (lambda _: {"scheduler": "cosine"}, "Expected a learning-rate scheduler"),
        (lambda _: {"scheduler": halving(co.SGD([torch.zeros(1)]))}, "another optimizer"),
        (lambda ours: {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(ours)}, "needs a metric"),
    ],
)
def test_bad_options_are_refused(options, cause):
    optimizer = co.compile_step(co.SGD([weight := nn.Parameter(torch.zeros(2))]), "eager")
    with pytest.raises((TypeError, ValueError), match=cause):
        co.compile_train_step(lambda x: (weight * x).sum(), optimizer, **options(optimizer))(torch.ones(2))
    assert not weight.any() and weight.grad is None
