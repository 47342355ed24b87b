"""The scaler's arguments, accessors, schedule and checkpoints."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import compiled_optim as co

CUSTOM = (512.0, 4.0, 0.125, 30)


def settings_of(scaler):
    return scaler._init_loss_scaling, scaler._incr_ratio, scaler._decr_ratio, scaler._incr_every_n_steps


def test_defaults():
    assert settings_of(co.GradScaler()) == settings_of(co.GradScaler("cuda")) == (2.0**16, 2.0, 0.5, 2000)
    assert settings_of(co.AmpScaler()) == (2.0**15, 2.0, 0.5, 1000)
    assert issubclass(co.GradScaler, co.AmpScaler) and isinstance(co.GradScaler(), torch.amp.GradScaler)
    assert co.GradScaler(device="cuda").is_enabled()


@pytest.mark.parametrize(
    "make",
    [
        lambda: co.GradScaler(*CUSTOM, True),
        lambda: co.GradScaler("npu", *CUSTOM, True),
        lambda: co.GradScaler(True, *CUSTOM, 1, True),
        lambda: co.GradScaler(init_scale=512, growth_factor=4.0, backoff_factor=0.125, growth_interval=30),
        lambda: co.AmpScaler(
            init_loss_scaling=512.0, incr_ratio=4.0, decr_ratio=0.125, incr_every_n_steps=30
        ),
        lambda: co.GradScaler(True, 512.0, growth_factor=4.0, decr_ratio=0.125, growth_interval=30),
    ],
)
def test_every_order_and_naming(make):
    assert settings_of(make()) == CUSTOM and make()._enable


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((), {"enable": True, "enabled": True}, ValueError, "same setting"),
        ((), {"incr_ratio": 2.0, "growth_factor": 3.0}, ValueError, "'incr_ratio' and 'growth_factor'"),
        ((8.0,), {"init_loss_scaling": 8.0}, ValueError, "same setting"),
        ((), {"scale": 8.0}, TypeError, "'scale'"),
        ((8.0, 2.0, 0.5, 1, True, 2), {}, TypeError, "at most 5"),
        ((), {"growth_factor": 1.0}, ValueError, "above 1"),
        ((), {"decr_every_n_nan_or_inf": 0}, ValueError, "at least 1"),
    ],
)
def test_bad_arguments(args, kwargs, error, message):
    with pytest.raises(error, match=message):
        co.GradScaler(*args, **kwargs)


def test_disabled():
    scaler, loss = co.GradScaler(8.0, enabled=False), torch.ones(())
    assert (scaler.get_scale(), scaler._init_loss_scaling, scaler.state_dict()) == (1.0, 1.0, {})
    assert scaler.scale(loss) is loss and not scaler.is_enable()


def test_both_sets_of_accessors_share_one_setting():
    scaler = co.GradScaler()
    scaler.set_growth_factor(3.0), scaler.set_decr_ratio(0.2), scaler.set_incr_every_n_steps(7)
    scaler.set_decr_every_n_nan_or_inf(4), scaler.scale(torch.ones(())), scaler.set_init_loss_scaling(32)
    assert (scaler.get_incr_ratio(), scaler.get_backoff_factor(), scaler.get_growth_interval()) == (
        3.0,
        0.2,
        7,
    )
    assert (scaler.get_decr_every_n_nan_or_inf(), scaler.get_scale()) == (4, 32.0)


def scales(scaler, overflows):
    param, seen = torch.zeros(1, requires_grad=True), []
    optimizer = co.SGD([param])
    for overflow in overflows:
        optimizer.zero_grad()
        scaler.scale(param.sum() * (float("inf") if overflow else 1e-30)).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append(scaler.get_scale())
    return seen


@settings(max_examples=25)
@given(st.lists(st.booleans(), max_size=12), st.integers(1, 3), st.sampled_from([8.0, 2.0**126]))
def test_schedule_and_checkpoint_equal_torchs(overflows, interval, first):
    ours, theirs = (cls("cpu", first, 4.0, 0.25, interval) for cls in (co.GradScaler, torch.amp.GradScaler))
    assert scales(ours, overflows) == scales(theirs, overflows)
    assert ours.state_dict() == theirs.state_dict()
    resumed = co.GradScaler()
    resumed.load_state_dict(theirs.state_dict())
    assert scales(resumed, [0, 0, 1]) == scales(theirs, [0, 0, 1])


def test_backing_off_only_after_several_overflows_survives_a_checkpoint():
    scaler = co.GradScaler(8.0, decr_every_n_nan_or_inf=2)
    assert scales(scaler, [1, 0, 1, 1, 1]) == [8, 8, 8, 4, 4]
    resumed = co.GradScaler()
    resumed.load_state_dict(scaler.state_dict())
    assert scales(resumed, [1, 1]) == scales(copy.deepcopy(scaler), [1, 1]) == [2, 2]
    torch.amp.GradScaler("cpu").load_state_dict(scaler.state_dict())


def test_a_static_scale():
    assert scales(co.GradScaler(8.0, growth_interval=1, use_dynamic_loss_scaling=False), [0, 1]) == [8, 8]


def test_a_partial_checkpoint_changes_nothing():
    scaler = co.GradScaler(8.0)
    with pytest.raises(ValueError, match="lacks _growth_tracker"):
        scaler.load_state_dict({"scale": 2.0})
    assert scaler.get_scale() == 8
