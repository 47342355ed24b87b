"""`compile_train_step` under DDP and FSDP2, on the CPU."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import compiled_optim as co
from tests.distributed.graph_mode import SCENARIOS, SETTINGS, Beside, counting, normed, rows, squares
from tests.distributed.ranks import on_two_ranks
from tests.distributed.training import assert_close, assert_equal, network, sharded
from tests.support.slow import slow_if

MIXED = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
WRAPS = {
    "ddp": DistributedDataParallel,
    "fsdp": sharded,
    "mixed": functools.partial(sharded, mp_policy=MIXED),
}
QUICK = "accumulates_and_flushes", "has_ranks_on_different_rungs"


@pytest.mark.parametrize(
    ("name", "target"),
    [slow_if(name not in QUICK, name, "cpu") for name in SCENARIOS]
    + [(name, "eager") for name in SCENARIOS if name not in QUICK],
)
@on_two_ranks
def test_ddp(name, target):
    SCENARIOS[name](target)


@on_two_ranks
def test_a_communication_hook_keeps_the_reducer_and_runs_once_per_update():
    beside, calls = Beside(network(), "cpu", strict=False, ddp={}, accumulate=3), []

    def hook(state, bucket):
        calls.append(bucket.index())
        return allreduce_hook(None, bucket)

    beside.model.register_comm_hook(None, hook)
    with pytest.warns(
        co.FallbackWarning, match="separate graphs: DistributedDataParallel with a communication"
    ):
        for step, count in enumerate((3, 2, 3)):
            beside.update(*[(rows(3 * step + i),) for i in range(count)])
    beside.check()
    assert len(calls) == 3


@on_two_ranks
def test_join_serves_ranks_with_unequal_numbers_of_batches():
    beside, batches = Beside(network(), "cpu", strict=False, ddp={}), range(2 + dist.get_rank())
    with pytest.warns(co.FallbackWarning, match="with join"), beside.model.join():
        for step in batches:
            beside.train(rows(step))
    with beside.reference.join():
        for step in batches:
            beside.follow([(rows(step),)])
    assert_close(beside.model.parameters(), beside.reference.parameters())


@on_two_ranks
def test_the_wrapper_is_itself_again_between_calls_and_its_no_sync_holds():
    beside = Beside(normed(), "eager")
    beside.update((rows(0),))
    squares(beside.model, rows(1)).backward()
    beside.optimizer.step()
    beside.optimizer.zero_grad()
    beside.follow([(rows(1),)])
    beside.check()
    with beside.model.no_sync(), beside.reference.no_sync():
        assert beside.update((rows(2),)) == 0
    beside.check(replicas=False)


@on_two_ranks
def test_fsdp_reduces_once_per_update_without_a_warning():
    beside, sent = Beside(network(), "cpu", wrap=sharded, accumulate=3), []
    for step, count in enumerate((3, 2, 3)):
        with counting("reduce_scatter_tensor", "reduce_scatter_single") as calls:
            beside.update(*[(rows(3 * step + i),) for i in range(count)])
        sent.append(len(calls))
    beside.check(replicas=False)
    assert sent == [2, 2, 2] and not co.explain(beside.optimizer).fallbacks


class Checkpointed(torch.nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


@on_two_ranks
def test_fsdp_blocks_inside_checkpoints():
    beside = Beside(Checkpointed(*network()), "cpu", wrap=sharded)
    for step in range(2):
        beside.update((rows(step),))
    beside.check(replicas=False)


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
@pytest.mark.parametrize("each_batch", [False, True])
@on_two_ranks
def test_a_step_by_hand_is_right_or_refused(wrap, each_batch):
    beside = Beside(network(), "eager", wrap=WRAPS[wrap], accumulate=4, sync_each_batch=each_batch)
    batches = [(rows(0),), (rows(1),)]
    for batch in batches:
        beside.train(*batch)
    if each_batch:
        beside.optimizer.step()
        beside.follow(batches, [0.25, 0.25])
    else:
        with pytest.raises(RuntimeError, match=r"Call train\.flush\(\)"):
            beside.optimizer.step()
        beside.train.flush()
        beside.follow(batches)
    beside.check(replicas=False)


@on_two_ranks
def test_a_flush_after_unequal_numbers_of_calls_takes_the_mean_of_all():
    beside = Beside(network(), "eager", accumulate=4)
    batches = [(rows(step),) for step in range(1 + dist.get_rank())]
    beside.update(*batches, shares=[2 / 3] * len(batches))
    beside.check()
    beside.train.flush()
    if dist.get_rank() == 0:
        beside.train(rows(2))
    with pytest.raises(RuntimeError, match=r"on every rank or on none.*\[1, 0\]"):
        beside.train.flush()
    beside.check()


@pytest.mark.parametrize(
    ("wrap", "model", "made", "options"),
    [
        (DistributedDataParallel, network, 2, {}),
        (DistributedDataParallel, network, 2, {"weight": len}),
        (DistributedDataParallel, network, 1, {"sync_each_batch": True}),
        (DistributedDataParallel, normed, 0, {}),
        (sharded, network, 1, {}),
        (sharded, network, 2, {}),
        (replicate, network, 1, {}),
    ],
    ids=["update", "weighted", "each_batch", "buffers", "fsdp_gathers", "fsdp_update", "replicate"],
)
@on_two_ranks
def test_a_flush_beside_another_ranks_call_raises_on_both_and_loses_nothing(wrap, model, made, options):
    beside = Beside(model(), "eager", wrap=wrap, accumulate=3, **options)
    batches = [(rows(step),) for step in range(3)]
    for batch in batches[:made]:
        beside.train(*batch)
    with pytest.raises(RuntimeError, match=r"1 of 2 ranks called flush\(\)"):
        beside.train(rows(9)) if dist.get_rank() else beside.train.flush()
    for batch in batches[made:]:
        beside.train(*batch)
    beside.follow(batches)
    beside.check(replicas=wrap is not sharded)


@on_two_ranks
def test_without_accumulation_a_flush_waits_for_no_rank():
    beside = Beside(network(), "eager")
    if dist.get_rank():
        beside.train.flush()
    beside.update((rows(0),))
    beside.check()


@pytest.mark.parametrize("wrap", [DistributedDataParallel, sharded, replicate])
@pytest.mark.parametrize("each_batch", [False, True])
@on_two_ranks
def test_ranks_may_have_weights_of_any_size(wrap, each_batch):
    options = {"accumulate": 3, "weight": lambda x: 10 ** len(x), "sync_each_batch": each_batch}
    beside, sizes = Beside(network(), "eager", wrap=wrap, **options), [[2, 4, 3], [3, 2, 5]]
    for count in (3, 2):
        mine, total = sizes[dist.get_rank()][:count], sum(10**n for each in sizes for n in each[:count])
        batches = [(rows(step, size),) for step, size in enumerate(mine)]
        beside.update(*batches, shares=[2 * 10**size / total for size in mine])
        beside.check(replicas=wrap is not sharded)


@on_two_ranks
def test_fsdps_sums_follow_the_loss_scale():
    scaler = co.GradScaler(init_scale=8.0)
    beside = Beside(network(), "eager", wrap=sharded, accumulate=2, scaler=scaler)
    batches = [(rows(0),), (rows(1),)]
    for batch in batches:
        beside.train(*batch)
        scaler.update(64.0)
    beside.follow(batches)
    beside.check(replicas=False)


@on_two_ranks
def test_fsdps_sums_go_with_those_of_a_parameter_outside_it():
    model, outside = sharded(network()), torch.nn.Parameter(torch.zeros(1))
    optimizer = co.compile_step(co.SGD([*model.parameters(), outside], lr=1.0), "eager")
    train = co.compile_train_step(lambda x, k: k * squares(model, x) + outside.sum(), optimizer, accumulate=2)
    train(rows(0), 1.0)
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="Remove zero_grad"):
        train(rows(0), 0.0)
    for step in range(2):
        train(rows(step), 0.0)
    assert_equal([*model.parameters(), outside], [*network().parameters(), -torch.ones(1)])


def run_of(wrap, seed, **options):
    model = WRAPS[wrap](network(seed=seed))
    optimizer = co.compile_step(co.AdamW(model.parameters(), **SETTINGS), "eager")
    train = co.compile_train_step(lambda x: squares(model, x), optimizer, accumulate=3, **options)
    return model, optimizer, train


def everything(model, optimizer, train):
    return {"both": list(get_state_dict(model, optimizer)), "train": train.state_dict()}


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize(
    ("end", "options"), [(7, {}), (5, {"weight": len}), (7, {"sync_each_batch": True, "weight": len})]
)
@on_two_ranks
def test_a_distributed_checkpoint_in_mid_accumulation_resumes_bit_equal(wrap, end, options, tmp_path):
    """With `end` 5, the resumed run's first act is to flush."""
    whole, first, second = (run_of(wrap, seed, **options) for seed in (0, 0, 1))
    for run, steps in ((whole, range(end)), (first, range(5)), (second, range(5, end))):
        if run is second:
            dcp.save(everything(*first), checkpoint_id=tmp_path)
            dcp.load(saved := everything(*second), checkpoint_id=tmp_path)
            set_state_dict(*second[:2], model_state_dict=saved["both"][0], optim_state_dict=saved["both"][1])
            second[2].load_state_dict(saved["train"])
        for step in steps:
            run[2](rows(step, 2 + step % 3))
    whole[2].flush()
    second[2].flush()
    assert_equal(second[0].parameters(), whole[0].parameters())


@on_two_ranks
def test_another_ranks_sums_are_refused_but_not_a_checkpoint_between_updates():
    model, _, train = run_of("ddp", 0)
    for step in range(3):
        train(rows(step))
        torch.save(train.state_dict(), file := io.BytesIO())
        dist.broadcast_object_list(sent := [file.getvalue()])
        saved, grads = torch.load(io.BytesIO(sent[0])), copy.deepcopy([p.grad for p in model.parameters()])
        if dist.get_rank() == 1 and not train.has_updated:
            with pytest.raises(ValueError, match="holds the sums of rank 0 of 2"):
                train.load_state_dict(saved)
        else:
            train.load_state_dict(saved)
        torch.testing.assert_close([p.grad for p in model.parameters()], grads, rtol=0, atol=0)
    assert train.has_updated
