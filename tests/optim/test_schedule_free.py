"""Schedule-free AdamW beside `schedulefree`, and its two modes."""

import pytest
import schedulefree
import torch

import compiled_optim as co
from tests.support.authors import assert_agree, descend, ours, pair, params_of, ready, theirs
from tests.support.configurations import FORMATS, label
from tests.support.slow import slow_if, slowly
from tests.support.twins import assert_unchanged, clones, parameters, snapshot, through_a_file
from tests.support.ways_in import WAYS, enter

NAME, SHAPES = "AdamWScheduleFree", [(7, 5), (33,), (), (2, 3, 4)]
OPTIONS = [{}, {"warmup_steps": 0, "r": 0.5, "weight_lr_power": 1.0, "betas": (0.7, 0.9), "eps": 1e-2}]


@pytest.mark.parametrize("options", OPTIONS, ids=label)
@pytest.mark.parametrize(
    ("target", "dtype"), [("eager", torch.float64), ("cpu", torch.float32), slowly("inductor", torch.float32)]
)
def test_equal_to_schedulefree_in_both_modes_with_missing_gradients(target, dtype, options):
    both = pair(NAME, parameters(SHAPES, dtype), **options)
    co.compile_step(both[0], target, strict=True)
    for index in range(16):
        for optimizer in both:
            optimizer.param_groups[1]["lr"] = 0.02 * (index % 4)
            descend(optimizer, [index], missing={0: {1}, 1: {1}, 6: {0}, 7: range(4)}.get(index, ()))
        for mode in ("eval", "eval", "train", "train") if index % 5 == 0 else ():
            for optimizer in both:
                getattr(optimizer, mode)()
            assert_agree(*both, 1e-12 if dtype == torch.float64 else 2e-5)


@pytest.mark.parametrize(
    "way",
    [
        slow_if(WAYS[way].traces and way not in ("inside aot_eager", "compile_train_step"), way)
        for way in WAYS
    ],
)
def test_no_way_in_steps_in_eval_mode(way):
    optimizer, reference = pair(NAME, parameters(SHAPES[:2]), WAYS[way].options)
    step = enter(WAYS[way], optimizer)
    descend(optimizer, range(2), step).eval()
    before = snapshot(optimizer)
    with pytest.raises(Exception, match=r"cannot step in eval mode\. Call optimizer.train"):
        descend(optimizer, [9], step)
    assert_unchanged(optimizer, before)
    assert_agree(descend(ready(optimizer), range(2, 4), step), descend(reference, range(4)))


def test_a_call_that_would_only_accumulate_is_refused_in_eval_mode():
    optimizer = ours(NAME, [param := torch.ones(3, requires_grad=True)])
    co.compile_step(optimizer, "eager")
    train = co.compile_train_step(lambda: param.square().sum(), optimizer, accumulate=3)
    train()
    optimizer.eval()
    with pytest.raises(RuntimeError, match="eval mode"):
        train()
    optimizer.train()
    train()
    assert param.tolist() == [1] * 3
    train()
    assert optimizer.param_groups[0]["k"] == 1


def test_a_new_optimizer_is_in_eval_mode():
    with pytest.raises(RuntimeError, match="eval mode"):
        descend(co.AdamWScheduleFree(parameters()), range(1))


@pytest.mark.parametrize("form", ["fp32", "bf16", *FORMATS])
def test_swapping_modes_changes_no_bit(form):
    dtype, keywords = FORMATS.get(form, (torch.float32 if form == "fp32" else torch.bfloat16, {}))
    optimizer = descend(ours(NAME, parameters([(40, 32), (64,)], dtype), **keywords), range(6))
    before = snapshot(optimizer)
    for _ in range(3):
        optimizer.eval()
        assert not torch.equal(params_of(optimizer)[0], before[0][0])
        optimizer.train()
    assert_unchanged(optimizer, before)


def test_weights_that_are_written_in_eval_mode_are_kept():
    both = pair(NAME, parameters(SHAPES))
    for optimizer in both:
        descend(optimizer, range(4)).eval()
        params_of(optimizer)[0].data[:3] = 0.5
        optimizer.train()
    assert_agree(*both)


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("form", ["fp32", "master", "remainder"])
def test_a_checkpoint_from_either_mode_resumes(form, mode):
    dtype, keywords = FORMATS.get(form, (torch.float32, {}))
    keywords = {**keywords, "state_dtype": torch.float32}
    unbroken = descend(ours(NAME, parameters(SHAPES, dtype), **keywords), range(5))
    getattr(unbroken, mode)()
    resumed = co.AdamWScheduleFree(clones(params_of(unbroken)), **keywords)
    getattr(resumed, "train" if mode == "eval" else "eval")()
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    assert resumed.param_groups[0]["train_mode"] == (mode == "train")
    # `z` takes the decay of the weights, so it shows their bits below bf16's.
    for optimizer in (unbroken, resumed):
        optimizer.param_groups[0]["weight_decay"] = 4.0
    found, expected = (
        [state["z"] for state in descend(ready(own), range(5, 8)).state.values()]
        for own in (resumed, unbroken)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0 if mode == "train" else 1e-6)


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("capturable", [False, True])
def test_checkpoints_cross_both_ways(mode, capturable):
    both = pair(NAME, parameters(SHAPES), {"capturable": capturable})
    for optimizer in both:
        getattr(descend(optimizer, range(5)), mode)()
    for optimizer, saved in zip(both, [through_a_file(own.state_dict()) for own in both[::-1]], strict=True):
        optimizer.load_state_dict(saved)
        descend(ready(optimizer), range(5, 9))
    assert_agree(*both)


@pytest.mark.parametrize(
    "other",
    ["AdamWScheduleFreeReference", "AdamWScheduleFreeClosure", "RAdamScheduleFree", "SGDScheduleFree"],
)
def test_checkpoints_of_the_packages_other_classes_are_refused(other):
    optimizer = descend(ours(NAME, parameters(SHAPES)), range(2))
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="does not fit AdamWScheduleFree"):
        optimizer.load_state_dict(getattr(schedulefree, other)(parameters(SHAPES)).state_dict())
    assert_unchanged(optimizer, before)


def test_a_new_group_joins_in_the_present_mode():
    optimizer, late = descend(ours(NAME, parameters(SHAPES[:1])), range(2)), parameters([(6,)])
    reference = theirs(NAME, clones(late))
    optimizer.add_param_group({"params": late})
    late[0].grad, params_of(reference)[0].grad = torch.ones(6), torch.ones(6)
    optimizer.step()
    reference.step()
    torch.testing.assert_close(late, params_of(reference))


def test_the_mode_cannot_change_inside_ema_weights():
    optimizer = descend(ours(NAME, parameters(SHAPES), ema_decay=0.5), range(3))
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="inside ema_weights"), optimizer.ema_weights():
        optimizer.eval()
    assert_unchanged(optimizer, before)
