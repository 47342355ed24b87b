"""`cautious_weight_decay`, on every class whose decay is decoupled."""

import pytest
import torch

import compiled_optim as co
from tests.support.configurations import FORMATS, MUONS, WITH_A_RULE, build
from tests.support.slow import slow_if, slowly
from tests.support.twins import clones, give_gradients, parameters, through_a_file, train
from tests.support.ways_in import WAYS, enter

LR, DECAY = 0.05, 2.0
ON = {"weight_decay": DECAY, "cautious_weight_decay": True}
# What each class needs for its decay to be decoupled.
DECOUPLED = {
    **{name: {} for name in ("AdamW", "Adafactor", "AdEMAMix", "Lion", "FusedAdam", *MUONS)},
    **{name: {"decoupled_weight_decay": True} for name in ("Adam", "NAdam", "RAdam")},
    "FusedSGD": {"wd_after_momentum": True},
}
TESTED_APART = ("AdamWScheduleFree", "Lamb", "Prodigy")


def check_beside_no_decay(optimizer, step, undecayed, steps=3):
    """The paper's formula, with the update that the same optimizer takes from these weights without decay."""
    (param,), (twin,) = (each.param_groups[0]["params"] for each in (optimizer, undecayed))
    for _ in range(steps):
        before = twin.data.copy_(param.detach()).clone()
        give_gradients([param])
        twin.grad = param.grad.clone()
        step(), undecayed.step()
        decays = (before - twin.detach()) * before >= 0
        assert 0 < decays.sum() < decays.numel()
        torch.testing.assert_close(param, twin - LR * DECAY * before * decays)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        slow_if(target and name not in ("AdamW", "Lion", "Muon"), name, target)
        for name in DECOUPLED
        for target in (None, "cpu")
    ],
)
def test_only_weights_that_the_update_shrinks_decay(name, target, multiply_in):
    multiply_in(torch.float32)
    params, options = parameters([(6, 10)]), {"lr": LR, **DECOUPLED[name]}
    optimizer = build(name, params, target, **options, **ON)
    undecayed = build(name, clones(params), None, **options, weight_decay=0.0)
    check_beside_no_decay(optimizer, optimizer.step, undecayed)


def test_prodigy_decays_by_its_step_size():
    """With no room to grow, that stays `d0`."""
    params, options = parameters([(6, 10)]), {"d0": LR, "growth_rate": 1.0, "d_coef": 1e-9}
    optimizer = co.Prodigy(params, fused=True, **options, **ON)
    check_beside_no_decay(optimizer, optimizer.step, co.Prodigy(clones(params), **options))
    with pytest.raises(ValueError, match="cautious_weight_decay needs decoupled"):
        co.Prodigy(params, decouple=False, **ON)


@pytest.mark.parametrize("fused", [False, True])
def test_schedule_free_decays_at_the_weights_that_train(fused):
    """The paper's three sequences, in which this schedule gives all steps the same share of the average."""
    (param,) = params = parameters([(6, 10)], torch.float64)
    (optimizer := co.AdamWScheduleFree(params, LR, fused=fused, **ON)).train()
    x = y = z = param.detach().clone()
    square = 0.0
    for step in range(1, 5):
        give_gradients(params)
        square = 0.999 * square + 0.001 * param.grad**2
        update = param.grad / ((square / (1 - 0.999**step)).sqrt() + 1e-8)
        z = z - LR * (update + DECAY * y * (update * y >= 0))
        x = x.lerp(z, 1 / step)
        y = z.lerp(x, 0.9)
        optimizer.step()
        torch.testing.assert_close(param, y)
    optimizer.eval()
    torch.testing.assert_close(param, x)


@pytest.mark.parametrize("decoupled_decay", [False, True])
def test_lamb_decays_by_either_route(decoupled_decay):
    def stepped(weight_decay, **options):
        param = start.clone().requires_grad_()
        param.grad = grad
        co.Lamb([param], LR, weight_decay=weight_decay, decoupled_decay=decoupled_decay, **options).step()
        return param.detach()

    start, grad = torch.randn(2, 40, dtype=torch.float64)
    decay, update = DECAY * start * (start * grad >= 0), grad / (grad.abs() + 1e-6)
    weight, update = (start - LR * decay, update) if decoupled_decay else (start, update + decay)
    expected = weight - LR * update * weight.norm() / update.norm()
    torch.testing.assert_close(stepped(DECAY, cautious_weight_decay=True, fused=True), expected)


@pytest.mark.parametrize("way", [slow_if(WAYS[way].traces, way) for way in WAYS])
def test_every_way_in(way):
    params = parameters([(6, 10)])
    optimizer, undecayed = (
        co.AdamW(params, LR, **ON, **WAYS[way].options),
        co.AdamW(clones(params), LR, weight_decay=0),
    )
    check_beside_no_decay(optimizer, enter(WAYS[way], optimizer), undecayed)


@pytest.mark.parametrize("form", [slow_if(form != "remainder", form) for form in FORMATS])
def test_every_storage_format(form):
    dtype, options = FORMATS[form]
    (param,) = params = parameters([(8, 32)], dtype)
    give_gradients(params)
    before = param.detach().float()
    co.AdamW(params, LR, fused=True, **ON, **options).step()
    expected = before - LR * (param.grad.sign() + DECAY * before * (before * param.grad >= 0))
    torch.testing.assert_close(param.float(), expected, rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize("name", ["AdamW", slowly("Adafactor"), "Lamb"])
def test_it_takes_no_more_passes(name):
    runs = (build(name, parameters([(6, 10)]), "cpu", **options) for options in (ON, {"weight_decay": DECAY}))
    cautious, plain = (
        [(b.target, b.route) for b in co.explain(train(run, range(1))).buckets] for run in runs
    )
    assert cautious == plain


def test_weights_that_share_memory_are_not_left_to_torch():
    start, grad = torch.randn(2, 40)
    shared, expected = start.clone(), start.clone()
    params = [shared.detach().requires_grad_() for _ in range(2)]
    params[0].grad = params[1].grad = grad
    co.AdamW(params, LR, **ON).step()
    for _ in range(2):
        expected -= LR * (grad.sign() + DECAY * expected * (expected * grad >= 0))
    torch.testing.assert_close(shared, expected)


def test_it_is_saved_and_outlasts_a_checkpoint_from_before_it():
    cautious, plain = (co.AdamW(parameters([(3,)]), **options) for options in (ON, {}))
    saved = [through_a_file(train(optimizer, range(1)).state_dict()) for optimizer in (plain, cautious)]
    assert "cautious_weight_decay" not in saved[0]["param_groups"][0]
    for optimizer, checkpoint in zip((cautious, plain), saved, strict=True):
        optimizer.load_state_dict(checkpoint)
        assert optimizer.param_groups[0]["cautious_weight_decay"]


@pytest.mark.parametrize(
    "name", [name for name in WITH_A_RULE if name not in TESTED_APART and DECOUPLED.get(name) != {}]
)
def test_a_class_without_decoupled_decay_refuses_it(name):
    decay = {} if name == "Rprop" else {"weight_decay": DECAY}
    with pytest.raises((TypeError, ValueError), match="cautious_weight_decay"):
        build(name, parameters([(3,)]), None, **decay, cautious_weight_decay=True)
    optimizer = build(name, parameters([(3,)]), None, **decay)
    with pytest.raises(ValueError, match="cautious_weight_decay"):
        optimizer.add_param_group({"params": parameters([(3,)]), "cautious_weight_decay": True})
    assert len(optimizer.param_groups) == 1
