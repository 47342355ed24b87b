"""`refresh_masters`: masters follow written weights at once, and the others keep their low bits."""

import pytest
import torch

import compiled_optim as co
from tests.support.twins import assert_unchanged, parameters, snapshot, train

OPTIMIZERS = {
    "fp32": lambda params: co.AdamW(params, master_weights=True),
    "fp16": lambda params: co.AdamW(params, master_weights=torch.float16),
    "FusedAdam": lambda params: co.FusedAdam(params, master_weights=True),
    "FusedAdam fp16": lambda params: co.FusedAdam(params, master_weights=True, master_weight_dtype="float16"),
}


def trained(make):
    torch.manual_seed(0)
    (param,) = parameters([(64,)], torch.bfloat16)
    return param, train(make([param]), range(3))


def saved_master(optimizer):
    return optimizer.state_dict()["state"][0]["master_param"].clone()


@pytest.mark.parametrize("written", [0.0, 0.375, 512.0])  # The last is beyond a scaled master's range.
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_written_weights_reach_their_masters(name, written):
    param, optimizer = trained(OPTIMIZERS[name])
    expected, tensors = saved_master(optimizer), list(optimizer.state[param].values())
    assert not torch.equal(expected[1::2], param[1::2].float())
    param.data[::2] = expected[::2] = written
    optimizer.refresh_masters()
    assert torch.equal(saved_master(optimizer), expected)
    assert all(old is new for old, new in zip(tensors, optimizer.state[param].values(), strict=True))


def test_a_remainder_is_dropped_only_where_it_would_make_a_nan():
    param, optimizer = trained(lambda params: co.AdamW(params, master_weights="remainder"))
    expected = saved_master(optimizer)
    assert (expected[::2] < 0).any()
    param.data[::2] = 0
    expected[::2].clamp_(min=0)
    optimizer.refresh_masters()
    assert torch.equal(saved_master(optimizer), expected)


def test_weights_without_masters_are_left_alone():
    _, optimizer = trained(co.AdamW)
    optimizer.add_param_group({"params": parameters([(3,)], torch.bfloat16), "master_weights": True})
    before = snapshot(optimizer)
    optimizer.refresh_masters()
    assert_unchanged(optimizer, before)


def test_the_averages_never_become_masters():
    _, optimizer = trained(lambda params: co.AdamW(params, lr=0.1, master_weights=True, ema_decay=0.9))
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="inside ema_weights"), optimizer.ema_weights():
        optimizer.refresh_masters()
    assert_unchanged(optimizer, before)
