import io

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import compiled_optim as co
from tests.distributed.ranks import WORLD, on_two_ranks
from tests.distributed.training import (
    ADAM,
    STORAGE,
    assert_close,
    assert_equal,
    assert_ran_on,
    assert_same_on_all_ranks,
    loss,
    network,
    state_tensors,
    train,
    train_alone,
)


def zero(cls, dtype=torch.float32, max_norm=None, **options):
    model = DistributedDataParallel(network(dtype))
    opt = ZeroRedundancyOptimizer(model.parameters(), cls, **ADAM, **options)
    return model, co.compile_step(opt, max_grad_norm=max_norm, strict=True)


@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize("cls", [co.AdamW, torch.optim.AdamW, co.FusedAdam], ids=["ours", "torch", "fused"])
@on_two_ranks
def test_a_clipped_and_scheduled_run_equals_one_process(cls, bucket_view):
    model, opt = zero(cls, max_norm=0.1, parameters_as_bucket_view=bucket_view)
    reference = network()
    stock = torch.optim.AdamW(reference.parameters(), **ADAM)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(own, 0.5) for own in (opt, stock)]
    for step in range(4):
        train(model, opt, [step])
        norm = train_alone(reference, stock, [step], 0.1)
        for schedule in schedules:
            schedule.step()

    assert_ran_on(opt)
    assert 0 < len(opt.optim.state) < len(stock.state)
    assert_close([*model.parameters(), opt.grad_norm], [*reference.parameters(), norm])
    assert_same_on_all_ranks(model.parameters())


@on_two_ranks
def test_a_closure_runs_before_the_clipping():
    model, opt = zero(co.AdamW, max_norm=0.1)
    opt.step(lambda: loss(model, 0).backward())

    reference = network()
    norm = train_alone(reference, torch.optim.AdamW(reference.parameters(), **ADAM), [0], 0.1)
    assert_close([*model.parameters(), opt.grad_norm], [*reference.parameters(), norm])


@pytest.mark.parametrize("cls", [co.AdamW, co.FusedAdam])
@on_two_ranks
def test_an_overflow_on_one_rank_skips_on_all(cls):
    model, opt = zero(cls, max_norm=0.1)
    scaler = co.GradScaler(init_scale=1024.0)
    for step in range(3):
        blow_up = torch.inf if (step, dist.get_rank()) == (1, 1) else 1.0
        scaler.scale(loss(model, step) * blow_up).backward()
        scaler.minimize(opt)
        opt.zero_grad()

    reference = network()
    norm = train_alone(reference, torch.optim.AdamW(reference.parameters(), **ADAM), [0, 2], 0.1)
    assert_ran_on(opt)
    assert scaler.get_scale() == 512
    assert_close([*model.parameters(), opt.grad_norm], [*reference.parameters(), norm])


@on_two_ranks
def test_fp16_weights_with_masters_can_be_scaled():
    model, opt = zero(co.AdamW, torch.float16)
    masters = [param.detach().float() for param in model.parameters()]
    stock, scaler = torch.optim.AdamW(masters, **ADAM), co.GradScaler(init_scale=16.0)
    for step in range(3):
        scaler.scale(loss(model, step)).backward()
        for master, param in zip(masters, model.parameters(), strict=True):
            master.grad = (param.grad / 16).float()
        scaler.minimize(opt)
        opt.zero_grad()
        stock.step()

    assert_ran_on(opt)
    assert_equal(model.parameters(), [master.half() for master in masters])


@pytest.mark.parametrize("storage", STORAGE)
@on_two_ranks
def test_a_resumed_run_equals_an_unbroken_one(storage):
    cls, options = STORAGE[storage]
    model, opt = zero(cls, torch.bfloat16, **options)
    train(model, opt, range(3))
    file = io.BytesIO()
    for rank in range(WORLD):
        opt.consolidate_state_dict(to=rank)
        if rank == dist.get_rank():
            torch.save({"model": model.state_dict(), "opt": opt.state_dict()}, file)
    train(model, opt, range(3, 6))

    resumed_model, resumed = zero(cls, torch.bfloat16, **options)
    checkpoint = torch.load(io.BytesIO(file.getvalue()))
    resumed_model.load_state_dict(checkpoint["model"])
    resumed.load_state_dict(checkpoint["opt"])
    train(resumed_model, resumed, range(3, 6))

    assert_ran_on(resumed)
    assert_equal(resumed_model.parameters(), model.parameters())
    assert_equal(state_tensors(resumed.optim), state_tensors(opt.optim))


@on_two_ranks
def test_torch_resumes_from_a_consolidated_checkpoint():
    model, opt = zero(co.AdamW)
    train(model, opt, range(2))
    opt.consolidate_state_dict()
    if dist.get_rank() == 0:
        resumed, reference = network(), network()
        resumed.load_state_dict(model.module.state_dict())
        stock = torch.optim.AdamW(resumed.parameters())
        stock.load_state_dict(opt.state_dict())
        train_alone(resumed, stock, range(2, 4))
        train_alone(reference, torch.optim.AdamW(reference.parameters(), **ADAM), range(4))
        assert_close(resumed.parameters(), reference.parameters())


@on_two_ranks
def test_overlap_with_ddp_is_refused():
    opt = ZeroRedundancyOptimizer(network().parameters(), torch.optim.AdamW, overlap_with_ddp=True)
    with pytest.raises(ValueError, match="overlap_with_ddp"):
        co.compile_step(opt)
