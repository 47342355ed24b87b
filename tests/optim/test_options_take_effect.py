"""Every option is used, or refused by name: in a constructor, in a group, and in a checkpoint."""

import copy
import functools
import io
import math
import pickle
from collections import UserList

import numpy
import pytest
import torch

import compiled_optim as co
from tests.support.configurations import MUONS, WITH_A_RULE, build

CLASSES = [*WITH_A_RULE, *MUONS]
KEYWORDS = {
    "max_grad_norm": 1e-3,
    "skip_nonfinite": True,
    "cautious": True,
    "ema_decay": 0.9,
    "track_norms": True,
    "master_weights": True,
    "state_dtype": "float16",
    "stochastic_rounding": True,
    "maximize": True,
}


def matrix(dtype=torch.float32):
    return torch.randn(8, 8, generator=torch.Generator().manual_seed(0)).to(dtype).requires_grad_()


def step(optimizer, param, seed, spoiled=False):
    param.grad = torch.randn(param.shape, generator=torch.Generator().manual_seed(seed)).to(param.dtype)
    param.grad[0, 0] = math.nan if spoiled else 1.0
    optimizer.step()


def outcome(name, keyword, in_group=None, **options):
    param = matrix(torch.float32 if keyword == "maximize" else torch.bfloat16)
    optimizer = build(name, [{"params": [param], **(in_group or {})}], None, **options)
    for seed in range(3):
        step(optimizer, param, seed, spoiled=keyword == "skip_nonfinite")
    state = {key: getattr(value, "dtype", None) for key, value in optimizer.state[param].items()}
    return param.nan_to_num(7.0).tolist(), state, hasattr(optimizer, "grad_norm")


@pytest.mark.parametrize("name", CLASSES)
def test_every_keyword_is_used_or_refused_by_name(name):
    for keyword, value in KEYWORDS.items():
        for given in ({keyword: value}, {"in_group": {keyword: value}}):
            try:
                found = outcome(name, keyword, **given)
            except (TypeError, ValueError) as error:
                assert keyword in str(error) or "cautious form" in str(error)
            else:
                assert found != outcome(name, keyword), (keyword, given)


def test_a_later_group_may_only_repeat_the_guards():
    optimizer = co.SGD([{"params": [matrix()], "max_grad_norm": 2.0}], max_grad_norm=2.0)
    optimizer.add_param_group({"params": [matrix()], "max_grad_norm": 2.0})
    with pytest.raises(ValueError, match="max_grad_norm holds for all groups"):
        optimizer.add_param_group({"params": [matrix()], "max_grad_norm": 1.0})
    assert len(optimizer.param_groups) == 2


@pytest.mark.parametrize("cls", [co.SGD, torch.optim.SGD])
def test_compiling_again_keeps_the_guards_until_they_are_switched_off(cls):
    param = torch.zeros(1, 1, requires_grad=True)
    optimizer = co.compile_step(cls([param], lr=1.0), "eager", 0.5, skip_nonfinite=True)
    co.compile_step(optimizer, "eager")
    step(optimizer, param, 0, spoiled=True)
    step(optimizer, param, 0)
    assert param.item() == pytest.approx(-0.5)
    co.compile_step(optimizer, "eager", 0, skip_nonfinite=False)
    step(optimizer, param, 0)
    assert param.item() == pytest.approx(-1.5)
    step(optimizer, param, 0, spoiled=True)
    assert param.isnan()


def test_a_copy_has_its_counters_before_its_first_step():
    twin = pickle.loads(pickle.dumps(co.AdamW([matrix()], skip_nonfinite=True, max_grad_norm=1.0)))
    assert (twin.skipped_steps, twin.grad_norm) == (0, 0)


@pytest.mark.parametrize(
    ("timms", "ours"),
    [({"max_grad_norm": 1.0}, {"max_grad_norm": 1.0}), ({"caution": True}, {"cautious": True})],
)
def test_timms_options_survive_two_resumes(timms, ours):
    original = co.Lamb([first := matrix()], **ours)
    step(original, first, 0)
    saved = copy.deepcopy(original.state_dict())
    saved["param_groups"][0].pop("cautious", None)
    saved["param_groups"][0].update(timms)
    for seed in (1, 2):
        resumed = co.Lamb([second := copy.deepcopy(first)])
        resumed.load_state_dict(saved)
        step(original, first, seed)
        step(resumed, second, seed)
        assert torch.equal(first, second)
        saved = copy.deepcopy(resumed.state_dict())


def test_a_limit_that_torch_did_not_read_stays_unread():
    original = torch.optim.SGD([{"params": [first := matrix()], "max_grad_norm": 1e-3}], lr=0.1)
    resumed = co.SGD([second := copy.deepcopy(first)])
    with pytest.warns(UserWarning, match="ignores max_grad_norm"):
        resumed.load_state_dict(original.state_dict())
    step(original, first, 0)
    step(resumed, second, 0)
    torch.testing.assert_close(second, first)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "NAdam", "Adadelta"])
def test_keys_of_timms_that_torch_did_not_read_stay_unread(name):
    group = {"params": [first := matrix()], "caution": True, "corrected_weight_decay": True, "momentum": 0.9}
    original = getattr(torch.optim, name)([group], lr=0.1)
    resumed = getattr(co, name)([second := copy.deepcopy(first)])
    resumed.load_state_dict(original.state_dict())
    for seed in range(3):
        step(original, first, seed)
        step(resumed, second, seed)
    torch.testing.assert_close(second, first)


@pytest.mark.parametrize(("key", "value"), [("max_grad_norm", 1.0), ("skip_nonfinite", True)])
def test_a_norm_option_that_is_written_into_a_live_group_is_refused(key, value):
    optimizer = co.SGD([param := matrix()], max_grad_norm=2.0)
    optimizer.param_groups[0][key], before = value, param.clone()
    with pytest.raises(ValueError, match=f"{key} holds for all groups"):
        step(optimizer, param, 0)
    assert torch.equal(param, before)
    co.compile_step(optimizer, "eager", **{key: value})
    step(optimizer, param, 0)
    assert not torch.equal(param, before)


@pytest.mark.parametrize("off", [0, None, False])
@pytest.mark.parametrize(("key", "value"), [("max_grad_norm", 1.0), ("skip_nonfinite", True)])
def test_a_group_cannot_opt_out_of_a_norm_option(key, value, off):
    optimizer = co.SGD([param := matrix()], **{key: value})
    refused = functools.partial(pytest.raises, ValueError, match=f"{key} holds for all groups")
    with refused():
        co.SGD([{"params": [matrix()], key: off}], **{key: value})
    with refused():
        optimizer.add_param_group({"params": [matrix()], key: off})
    optimizer.param_groups[0][key] = off
    with refused():
        step(optimizer, param, 0)
    step(co.SGD([{"params": [param], key: off}]), param, 0)


@pytest.mark.parametrize("way", ["training step", "compiled function"])
def test_a_graph_follows_a_later_change_of_clipping(way):
    optimizer = co.compile_step(co.SGD([param := torch.zeros(1, requires_grad=True)], lr=1.0), "cpu")
    if way == "training step":
        run = co.compile_train_step(lambda: 10 * param.sum(), optimizer)
    else:
        run, param.grad = torch.compile(lambda: optimizer.step(), backend="eager"), torch.full((1,), 10.0)
    for max_grad_norm, moved in ((1.0, 1.0), (0.25, 0.25), (0, 10.0)):
        co.compile_step(optimizer, "cpu", max_grad_norm)
        before = param.item()
        run()
        assert before - param.item() == pytest.approx(moved)


@pytest.mark.parametrize(
    ("name", "key"), [("Lamb", "corrected_weight_decay"), ("Lars", "caution"), ("RMSprop", "lr_in_momentum")]
)
def test_an_option_of_timms_that_we_lack_is_refused(name, key):
    optimizer = build(name, [matrix()], None)
    saved = optimizer.state_dict()
    saved["param_groups"][0].update({key: True, "lr": 5.0})
    saved["param_groups"][0].pop("differentiable", None)  # timm's groups lack it.
    with pytest.raises(ValueError, match=key):
        optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == 0.01


@pytest.mark.parametrize("name", CLASSES)
def test_saved_groups_are_plain_and_loading_leaves_them_as_they_are(name):
    first, second = (build(name, [param], None) for param in (matrix(), matrix()))
    group = first.param_groups[0]
    group.update({key: UserList(value) for key, value in group.items() if isinstance(value, tuple)})
    group.update(lr=numpy.float64(0.5), notes={"layers": UserList([numpy.int64(1)])})
    step(first, group["params"][0], 0)
    torch.save(first.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.load_state_dict(copy.deepcopy(saved))
    assert second.state_dict()["param_groups"] == saved["param_groups"]
