import contextlib
import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import compiled_optim as co
from tests.support.twins import assert_unchanged, snapshot


def tied_model():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(6)), nn.LayerNorm(16))
    model[4].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {"state_dtype": "int8"}), ("FusedAdam", {}), ("Lamb", {}), ("NAdam", {"capturable": True})],
    ids=str,
)
@pytest.mark.parametrize("bucket_bytes", [0, 2000, 1 << 25])
def test_bit_equal_with_tied_weights_accumulation_and_a_schedule(name, options, bucket_bytes):
    start, runs = tied_model(), []
    for in_backward in (False, True):
        torch.manual_seed(1)
        params = list((model := copy.deepcopy(start)).parameters())
        groups = [{"params": params[::2]}, {"params": params[1::2], "lr": 0.1}]
        runs.append(optimizer := co.compile_step(getattr(co, name)(groups, **options), strict=True))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        handle = co.step_in_backward(optimizer, bucket_bytes)
        if not in_backward:
            handle.remove()
        for _ in range(3):
            with handle.accumulating():
                model(torch.randn(4, 16)).pow(3).sum().backward()
            model[:5](torch.randn(4, 16)).pow(3).sum().backward()
            assert (params[0].grad is None) == in_backward and params[-1].grad is not None
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    assert_unchanged(runs[1], snapshot(runs[0]))
    assert runs[0].state_dict()["param_groups"] == runs[1].state_dict()["param_groups"]


def test_live_gradients_are_at_most_a_bucket_and_the_largest():
    model, live = tied_model(), []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: live.append(sum(p.grad.nbytes for p in model.parameters() if p.grad is not None))
        )
    co.step_in_backward(co.AdamW(model.parameters()), 1500)
    model(torch.randn(4, 16)).sum().backward()
    assert 1500 <= max(live) <= 1500 + model[0].weight.nbytes


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda params: co.AdamW(params, max_grad_norm=1.0), "max_grad_norm"),
        (lambda params: co.AdamW(params, skip_nonfinite=True), "skip_nonfinite"),
        (torch.optim.LBFGS, "LBFGS, which has a step of its own"),
    ],
)
def test_what_needs_all_gradients_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        co.step_in_backward(make(tied_model().parameters()))


def test_later_clipping_and_scalers_are_refused():
    model = tied_model()
    co.step_in_backward(optimizer := co.AdamW(model.parameters()))
    with pytest.raises(RuntimeError, match="GradScaler"):
        co.GradScaler().step(optimizer)
    before = snapshot(co.compile_step(optimizer, max_grad_norm=1.0))
    with pytest.raises(ValueError, match="max_grad_norm"):
        model(torch.randn(4, 16)).sum().backward()
    assert_unchanged(optimizer, before)


def test_no_weight_is_stepped_twice():
    layer = nn.Linear(4, 4)
    co.step_in_backward(co.SGD(layer.parameters()))
    x = torch.randn(4, requires_grad=True)
    for _ in range(2):
        x = checkpoint(layer, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="has a second gradient"):
        x.sum().backward()


@pytest.mark.parametrize("way", ["a loop", "compile_train_step", "accumulation"])
def test_our_scaler_and_accumulation_are_refused_before_any_update(way):
    layer, scaler = nn.Linear(4, 4), co.GradScaler()
    co.step_in_backward(optimizer := co.SGD(layer.parameters()), 0)
    before, options = snapshot(optimizer), {"accumulate": 2} if way == "accumulation" else {"scaler": scaler}
    with pytest.raises((RuntimeError, ValueError), match="step_in_backward cannot serve"):
        if way == "a loop":
            scaler.scale(layer(torch.ones(4)).sum()).backward()
        else:
            co.compile_train_step(lambda: layer(torch.ones(4)).sum(), optimizer, **options)()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize("enabled", [True, False])
def test_torchs_scaler_is_refused_before_any_update(enabled):
    layer, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu", enabled=enabled)
    co.step_in_backward(optimizer := co.SGD([layer.weight], lr=0.5), 0)
    optimizer.add_param_group({"params": [layer.bias]})  # Its gradient would satisfy the scaler's own check.
    before = layer.weight.detach().clone()
    with pytest.raises(RuntimeError, match="GradScaler") if enabled else contextlib.nullcontext():
        scaler.scale(layer(torch.ones(4)).sum()).backward()
    assert torch.equal(layer.weight, before if enabled else before - 0.5)


def test_the_users_clipping_raises_only_for_weights_that_have_stepped():
    gc.unfreeze()
    gc.collect()  # Other tests' handles.
    layer, other, original = nn.Linear(4, 4), nn.Linear(4, 4), nn.utils.clip_grads_with_norm_
    handle = co.step_in_backward(co.SGD(layer.parameters()))
    other(layer(torch.ones(4))).sum().backward()
    clip_grad_norm_(other.parameters(), 0.5)
    assert nn.utils.get_total_norm([param.grad for param in other.parameters()]) == pytest.approx(0.5)
    with pytest.raises(RuntimeError, match="cannot serve clip_grad_norm_"):
        clip_grad_norm_(layer.parameters(), 1.0)
    handle.remove()
    clip_grad_norm_(layer.parameters(), 1.0)
    assert nn.utils.clip_grads_with_norm_ is original


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("lr", lambda group: group.update(lr=0.5)),
        ("lr", lambda group: group["lr"].mul_(0.5)),
        ("betas", lambda group: group.update(betas=(0.5, 0.999))),
    ],
)
def test_an_option_that_is_set_after_backward_raises_in_that_iteration(name, change):
    layer = nn.Linear(4, 4)
    co.step_in_backward(optimizer := co.AdamW(layer.parameters(), lr=torch.tensor(0.1)))
    layer(torch.ones(4)).sum().backward()
    change(optimizer.param_groups[0])
    with pytest.raises(RuntimeError, match=f"{name} of group 0 was changed after backward"):
        optimizer.step()
    layer(torch.ones(4)).sum().backward()
    optimizer.step()
    assert optimizer.state[layer.weight]["step"] == 2
