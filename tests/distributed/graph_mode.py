"""Scenarios of `compile_train_step` on two ranks, beside eager DDP. torchair's tests share them."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import compiled_optim as co
from tests.distributed.training import assert_close, assert_same_on_all_ranks, state_tensors

# With the usual eps, rounding would decide the sign of an update wherever a gradient is nearly 0.
SETTINGS = {"lr": 1e-2, "weight_decay": 0.1, "eps": 1e-3}
MAX_NORM = 0.1
# Cuts the network into three buckets.
SMALL_BUCKETS = {"bucket_cap_mb": 30 / 2**20}


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 7, bias=False), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 1))


def rows(step, count=4):
    return torch.randn(count, 6, generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))


def squares(model, x):
    return (model(x) - 1).square().mean()


class Beside:
    """A wrapped model in graph mode, and a copy under DDP's own reducer with torch's clipping and AdamW."""

    def __init__(self, model, target, loss=squares, wrap=None, strict=True, ddp=SMALL_BUCKETS, **options):
        self.reference = DistributedDataParallel(copy.deepcopy(model), **ddp)
        self.model = wrap(model) if wrap else DistributedDataParallel(model, **ddp)
        self.stock = torch.optim.AdamW(self.reference.parameters(), foreach=False, **SETTINGS)
        self.optimizer = co.AdamW(self.model.parameters(), **SETTINGS)
        co.compile_step(self.optimizer, target, MAX_NORM, strict)
        self.loss, wrapped = loss, self.model
        self.train = co.compile_train_step(lambda *batch: loss(wrapped, *batch), self.optimizer, **options)

    def update(self, *batches, shares=None):
        """One update of both, flushed if the batches are too few. Returns how many all-reduces we sent."""
        with counting("all_reduce") as sent:
            for batch in batches:
                self.train(*batch)
            if not self.train.has_updated:
                self.train.flush()
        self.follow(batches, shares)
        return len(sent)

    def follow(self, batches, shares=None):
        for batch, share in zip(batches, shares or [1 / len(batches)] * len(batches), strict=True):
            with contextlib.nullcontext() if batch is batches[-1] else self.reference.no_sync():
                (self.loss(self.reference, *batch) * share).backward()
        self.norm = nn.utils.clip_grad_norm_(self.reference.parameters(), MAX_NORM)
        self.stock.step()
        self.stock.zero_grad()

    def check(self, replicas=True):
        found, expected = ([*m.parameters(), *m.buffers()] for m in (self.model, self.reference))
        assert_close([*found, self.optimizer.grad_norm], [*expected, self.norm])
        if replicas:
            assert_same_on_all_ranks([*self.model.parameters(), *state_tensors(self.optimizer)])


@contextlib.contextmanager
def counting(*names):
    calls = []

    def counted(collective):
        return lambda *args, **kwargs: calls.append(collective) or collective(*args, **kwargs)

    with mock.patch.multiple(dist, **{n: counted(getattr(dist, n)) for n in names if hasattr(dist, n)}):
        yield calls


def accumulates_and_flushes(target):
    single, beside = Beside(normed(), target), Beside(normed(), target, accumulate=3)
    once = single.update((rows(0),))
    sent = [
        beside.update(*[(rows(3 * step + i),) for i in range(count)]) for step, count in enumerate((3, 2, 3))
    ]
    single.check()
    beside.check()
    assert sent[0] == sent[2] == once >= sent[1] == 3


def weights_batches_by_their_rows(target):
    beside = Beside(normed(), target, accumulate=2, weight=len)
    sizes = [[2, 5], [4, 4]]
    for step, count in enumerate((2, 1)):
        mine, total = sizes[dist.get_rank()][:count], sum(sum(each[:count]) for each in sizes)
        batches = [(rows(2 * step + i, size),) for i, size in enumerate(mine)]
        beside.update(*batches, shares=[2 * size / total for size in mine])
        beside.check()


def has_ranks_on_different_rungs(target):
    """Rank 1's second batch breaks the graph."""

    def loss(model, x):
        if len(x) == 5:
            torch._dynamo.graph_break()
        return squares(model, x)

    beside = Beside(normed(), target, loss, strict=False)
    beside.update((rows(0),))
    expected = ["another rank" if target == "ascend" else None, "separate graphs"][dist.get_rank()]
    with pytest.warns(co.FallbackWarning, match=expected) if expected else contextlib.nullcontext():
        beside.update((rows(1, 4 + dist.get_rank()),))
    beside.update((rows(2),))
    beside.check()
    return beside


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.heads = nn.ModuleList(nn.Linear(6, 1) for _ in range(3))

    def forward(self, x):
        return self.heads[len(x) % 3](x)


def has_unused_parameters(target):
    """No rank uses the third head, which must not decay. In the second step each rank uses another."""
    beside = Beside(Heads(), target, strict=False, ddp={"find_unused_parameters": True})
    beside.update((rows(0, 3),))
    with (
        pytest.warns(co.FallbackWarning, match="other parameters")
        if target == "ascend"
        else contextlib.nullcontext()
    ):
        beside.update((rows(1, 3 + dist.get_rank()),))
    beside.check()


def skips_an_overflow_of_one_rank(target):
    model = DistributedDataParallel(normed()[3:].to(torch.float32))
    optimizer = co.compile_step(co.AdamW(model.parameters(), **SETTINGS), target, MAX_NORM, True)
    scaler, schedule = (
        co.GradScaler(init_scale=1024.0),
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    )
    train = co.compile_train_step(lambda x: squares(model, x), optimizer, scaler=scaler, scheduler=schedule)
    moved = []
    for step in range(3):
        before = model.module[0].weight.clone()
        train(torch.full((2, 7), torch.inf if (step, dist.get_rank()) == (1, 1) else 1.0 + dist.get_rank()))
        moved.append(not torch.equal(before, model.module[0].weight))
    assert (moved, scaler.get_scale(), schedule.last_epoch) == ([True, False, True], 512, 2)
    assert_same_on_all_ranks([*model.parameters(), *state_tensors(optimizer)])


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        accumulates_and_flushes,
        weights_batches_by_their_rows,
        has_ranks_on_different_rungs,
        has_unused_parameters,
        skips_an_overflow_of_one_rank,
    )
}
