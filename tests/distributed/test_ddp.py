import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import compiled_optim as co
from tests.distributed.ranks import on_two_ranks
from tests.distributed.training import (
    ADAM,
    STORAGE,
    assert_close,
    assert_ran_on,
    assert_same_on_all_ranks,
    loss,
    network,
    state_tensors,
    train,
    train_alone,
)


def reference_after(steps, max_norm=None):
    model = network()
    norm = train_alone(model, torch.optim.AdamW(model.parameters(), **ADAM), steps, max_norm)
    return list(model.parameters()), norm


@pytest.mark.parametrize("bucket_view", [False, True])
@on_two_ranks
def test_training_equals_one_process(bucket_view):
    model = DistributedDataParallel(network(), gradient_as_bucket_view=bucket_view)
    opt = co.compile_step(co.AdamW(model.parameters(), **ADAM), max_grad_norm=0.1, strict=True)
    train(model, opt, range(4))  # DDP rebuilds its buckets after the first step.

    weights, norm = reference_after(range(4), 0.1)
    assert_ran_on(opt)
    assert_close([*model.parameters(), opt.grad_norm], [*weights, norm])
    assert_same_on_all_ranks([*model.parameters(), *state_tensors(opt)])


@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize("storage", ["stochastic", "remainder_fp8"])
@on_two_ranks
def test_replicas_round_alike(storage, bucket_view):
    cls, options = STORAGE[storage]
    model = DistributedDataParallel(network(torch.bfloat16), gradient_as_bucket_view=bucket_view)
    opt = co.compile_step(cls(model.parameters(), **ADAM, **options), strict=True)
    torch.manual_seed(dist.get_rank())  # The noise must not come from torch's generator.
    train(model, opt, range(6))

    assert_ran_on(opt)
    assert not torch.equal(model.module[0].weight, network(torch.bfloat16)[0].weight)
    assert_same_on_all_ranks([*model.parameters(), *state_tensors(opt)])


@on_two_ranks
def test_an_overflow_on_one_rank_skips_on_all():
    model = DistributedDataParallel(network())
    opt = co.compile_step(co.AdamW(model.parameters(), **ADAM), max_grad_norm=0.1, strict=True)
    scaler = co.GradScaler(init_scale=1024.0)
    for step in range(3):
        blow_up = torch.inf if (step, dist.get_rank()) == (1, 1) else 1.0
        scaler.scale(loss(model, step) * blow_up).backward()
        scaler.minimize(opt)
        opt.zero_grad()

    assert_ran_on(opt)
    assert scaler.get_scale() == 512
    assert_close(model.parameters(), reference_after([0, 2], 0.1)[0])


@on_two_ranks
def test_capture_follows_rebuilt_buckets():
    model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    opt = co.compile_step(co.AdamW(model.parameters(), capturable=True, **ADAM), strict=True)
    replay = None
    for step in range(4):
        opt.zero_grad(set_to_none=False)
        loss(model, step).backward()
        replay = replay or co.capture(opt)
        replay()

    assert_ran_on(opt)
    assert_close(model.parameters(), reference_after(range(4))[0])
    assert_same_on_all_ranks([*model.parameters(), *state_tensors(opt)])
