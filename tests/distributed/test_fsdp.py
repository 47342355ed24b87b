import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy

import compiled_optim as co
from tests.distributed.ranks import on_two_ranks
from tests.distributed.training import (
    ADAM,
    assert_close,
    assert_ran_on,
    loss,
    mesh,
    network,
    sharded,
    train,
    train_alone,
    whole,
)


@pytest.mark.parametrize("shape", [(2,), (1, 2), (2, 1)], ids=["sharded", "hybrid", "replicated"])
@pytest.mark.parametrize("cls", [co.AdamW, torch.optim.AdamW, co.FusedAdam], ids=["ours", "torch", "fused"])
@on_two_ranks
def test_training_equals_one_process(cls, shape):
    try:
        loss(sharded(network(), mesh=mesh(*shape)), 0).backward()
    except AssertionError:
        pytest.skip("this torch's FSDP2 cannot run backward on such a mesh of CPUs")
    model, reference = sharded(network(), mesh=mesh(*shape)), network()
    opt = co.compile_step(cls(model.parameters(), **ADAM), max_grad_norm=0.1, strict=True)
    train(model, opt, range(4))
    norm = train_alone(reference, torch.optim.AdamW(reference.parameters(), **ADAM), range(4), 0.1)

    assert_ran_on(opt)
    assert_close([*model.parameters(), opt.grad_norm], [*reference.parameters(), norm])


@on_two_ranks
def test_a_mixed_precision_policy():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model, masters = sharded(network(), mp_policy=policy), list(network().parameters())
    opt = co.compile_step(co.AdamW(model.parameters(), **ADAM), strict=True)
    stock = torch.optim.AdamW(masters, **ADAM)
    for step in range(4):
        loss(model, step).backward()
        for master, param in zip(masters, model.parameters(), strict=True):
            master.grad = whole(param.grad)
        opt.step()
        opt.zero_grad()
        stock.step()

    assert_ran_on(opt)
    assert_close(model.parameters(), masters)


@pytest.mark.parametrize("unscale_first", [False, True], ids=["folded", "unscaled"])
@on_two_ranks
def test_an_overflow_in_one_shard_skips_on_all_ranks(unscale_first):
    model, reference = sharded(network()), network()
    opt = co.compile_step(co.AdamW(model.parameters(), **ADAM), max_grad_norm=0.1, strict=True)
    scaler = co.GradScaler(init_scale=1024.0)
    for step in range(3):
        scaler.scale(loss(model, step)).backward()
        if (step, dist.get_rank()) == (1, 1):
            model[0].weight.grad.to_local()[0, 0] = torch.inf
        if unscale_first:
            scaler.unscale_(opt)
        scaler.minimize(opt)
        opt.zero_grad()
    norm = train_alone(reference, torch.optim.AdamW(reference.parameters(), **ADAM), [0, 2], 0.1)

    assert_ran_on(opt)
    assert scaler.get_scale() == 512
    assert_close([*model.parameters(), opt.grad_norm], [*reference.parameters(), norm])
