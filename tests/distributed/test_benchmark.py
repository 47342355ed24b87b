"""`co.benchmark` on two ranks, which must decide alike."""

import contextlib
import os
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import compiled_optim as co
from compiled_optim.measure import memory, timing
from tests.distributed.ranks import on_two_ranks
from tests.distributed.training import (
    ADAM,
    assert_equal,
    batch,
    flattened,
    loss,
    network,
    sharded,
    state_tensors,
    train,
    whole,
)
from tests.support.slow import slowly


def assert_same_figures(result):
    results = [None, None]
    dist.all_gather_object(results, [(row.name, row.timing, row.difference) for row in result.rows])
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("cls", "dtype", "options"),
    [
        (co.AdamW, torch.float32, {"max_grad_norm": 0.1, "skip_nonfinite": True, "ema_decay": 0.9}),
        (co.AdamW, torch.bfloat16, {"master_weights": True}),
        (co.SGD, torch.float32, {"max_grad_norm": 0.1, "track_norms": True}),
        slowly(co.Lamb, torch.float32, {}),
        slowly(co.Prodigy, torch.float32, {"d0": 0.1}),
    ],
)
@on_two_ranks
def test_a_sharded_step(cls, dtype, options):
    model = sharded(network(dtype))
    train(model, optimizer := cls(model.parameters(), **ADAM, **options), range(2))
    loss(model, 2).backward()
    model[0].bias.grad = None
    before = list(map(whole, [*model.parameters(), *state_tensors(optimizer)]))
    result = co.benchmark(optimizer, 3, False)
    assert_equal([*model.parameters(), *state_tensors(optimizer)], before)
    assert_same_figures(result)
    assert "57 elements" in result.title and "torch" in result.rows[2].name
    assert cls not in (co.AdamW, co.SGD) or result.rows[2].difference < 0.03


@on_two_ranks
def test_plain_and_sharded_weights_together_and_muon():
    model, extra = sharded(network()), torch.ones(3, requires_grad=True)
    mixed = co.SGD([*model.parameters(), extra], 0.1, max_grad_norm=0.01)
    assert co.benchmark(mixed, 2, False).rows[2].difference < 1e-3
    assert "torch" in co.benchmark(co.Muon([model[0].weight]), 2, False).rows[2].name


@on_two_ranks
def test_stages_of_a_pipeline():
    params = list(network()[2 * dist.get_rank()].parameters())
    result = co.benchmark(co.SGD(params, 0.1, max_grad_norm=0.01, norm_group=dist.group.WORLD), 2, False)
    assert_same_figures(result)
    assert result.rows[2].difference < 1e-3


@on_two_ranks
def test_ranks_whose_clocks_differ_stop_in_the_same_round():
    optimizer, clock = co.AdamW(sharded(network()).parameters(), max_grad_norm=0.1), time.perf_counter
    with mock.patch.object(timing, "time", mock.Mock(perf_counter=lambda: clock() * 1000 ** dist.get_rank())):
        result = co.benchmark(optimizer, progress=False)
    assert_same_figures(result)
    assert timing.MIN_ROUNDS <= len(result.rows[0].timing.samples_s) < timing.MAX_ROUNDS


@on_two_ranks
def test_one_ranks_refusal_is_every_ranks():
    model, rank = sharded(network()), dist.get_rank()
    optimizer = co.AdamW(model.parameters(), max_grad_norm=0.1)
    with (
        mock.patch.object(memory, "free_bytes", lambda _: 2**40 * rank),
        pytest.raises((MemoryError, RuntimeError)[rank], match=("no room", "on another rank")[rank]),
    ):
        co.benchmark(optimizer, 2, False)
    with pytest.raises(ValueError, match="same on all ranks"):
        co.benchmark(optimizer, 2 + rank, False)
    loss(model, 0).backward()
    model[0].bias.grad.to_local().mul_(float("nan") if rank else 1)
    with pytest.raises(RuntimeError, match="Are all gradients finite"):
        co.benchmark(co.AdamW(model.parameters()), 2, False)


@on_two_ranks
def test_what_cannot_be_copied_is_refused():
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        co.benchmark(ZeroRedundancyOptimizer(network().parameters(), co.AdamW))
    model = flattened(True)
    with pytest.raises(ValueError, match="Use fully_shard"):
        co.benchmark(co.AdamW(model.parameters()), fn=lambda: loss(model, 0))


@contextlib.contextmanager
def without_compilers():
    with (
        mock.patch.dict(os.environ, COMPILED_OPTIM_DISABLE="1"),
        mock.patch.object(torch, "compile", lambda function, **_: function),
    ):
        yield


@pytest.mark.parametrize(
    ("wrapper", "compiles"), [slowly("ddp", True), ("ddp", False), ("fsdp", False), slowly("fsdp", True)]
)
@on_two_ranks
def test_training_goes_on_as_if_it_had_not_been_timed(wrapper, compiles):
    warnings.simplefilter("ignore", co.FallbackWarning)
    outcomes = []
    for measures in (False, True):
        net = network()
        net[1] = torch.nn.BatchNorm1d(7)
        model = (
            sharded(net) if wrapper == "fsdp" else DistributedDataParallel(net, gradient_as_bucket_view=True)
        )
        optimizer = co.AdamW(model.parameters(), **ADAM, max_grad_norm=0.1)
        loss(model, 0).backward()
        if measures:
            data, fn = batch(5, dist.get_rank()), lambda x, model=model: (model(x) - 1).square().mean()
            with contextlib.nullcontext() if compiles else without_compilers():
                assert_same_figures(co.benchmark(optimizer, 2, False, fn=fn, batch=data))
            with pytest.raises(ZeroDivisionError):
                co.benchmark(optimizer, 2, False, fn=lambda x, fn=fn: fn(x) + 1 / 0, batch=data)
        train(model, optimizer, range(1, 3))
        outcomes.append([*model.parameters(), *model.buffers()])
    assert_equal(*outcomes)
