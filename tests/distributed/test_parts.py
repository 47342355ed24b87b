"""Optimizers that see only a part of the model: under FSDP1, in ZeroRedundancyOptimizer, in a pipeline."""

import copy
import gc
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import compiled_optim as co
from tests.distributed.ranks import in_both, on_two_ranks
from tests.distributed.training import (
    Descent,
    assert_close,
    assert_equal,
    assert_step_is_skipped,
    flattened,
    loss,
    mesh,
    network,
    sharded,
    train,
    train_alone,
)
from tests.support.slow import slowly

LIMIT = 0.1
# Each makes an optimizer that clips, and otherwise is SGD with a rate of 0.1.
CLIPPING = {
    "ours": lambda params, **more: co.SGD(params, lr=0.1, max_grad_norm=LIMIT, **more),
    "FusedSGD": lambda params, **more: co.FusedSGD(params, lr=0.1, max_grad_norm=LIMIT, **more),
    "stock": lambda params, **more: co.compile_step(torch.optim.SGD(params, lr=0.1), "eager", LIMIT, **more),
    "foreign": lambda params, **more: co.compile_step(Descent(params), "eager", LIMIT, **more),
}


def clipped_alone():
    model = network()
    return model, train_alone(model, torch.optim.SGD(model.parameters(), lr=0.1), range(3), LIMIT)


def gathered(model):
    with FullyShardedDataParallel.summon_full_params(model):
        return [param.detach().clone() for param in model.parameters()]


def snapshot(params):
    return [param.detach().clone() for param in params]


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("strategy", ["FULL_SHARD", slowly("NO_SHARD")])
@on_two_ranks
def test_fsdp1_is_clipped_by_the_global_norm(strategy, use_orig_params):
    alone, norm = clipped_alone()
    for make in CLIPPING.values():
        model = flattened(use_orig_params, sharding_strategy=ShardingStrategy[strategy])
        train(model, optimizer := make(model.parameters()), range(3))
        assert_close([*gathered(model), optimizer.grad_norm], [*alone.parameters(), norm])


@on_two_ranks
def test_hybrid_sharding_is_clipped_by_the_global_norm():
    alone, norm = clipped_alone()
    model = flattened(True, sharding_strategy=ShardingStrategy.HYBRID_SHARD, device_mesh=mesh(1, 2))
    train(model, optimizer := CLIPPING["ours"](model.parameters()), range(3))
    assert_close([*gathered(model), optimizer.grad_norm], [*alone.parameters(), norm])


@pytest.mark.parametrize("way", ["skip_nonfinite", "foreign", "scaler", "unscale_"])
@on_two_ranks
def test_fsdp1_skips_on_all_ranks(way):
    model, scaler = flattened(False), co.GradScaler(enabled="scale" in way)
    optimizer = Descent(model.parameters()) if way == "foreign" else co.SGD(model.parameters(), lr=0.1)
    co.compile_step(optimizer, "eager", skip_nonfinite=not scaler.is_enabled())
    before = snapshot(params := list(model.parameters()))
    scaler.scale(loss(model, 0)).backward()
    if dist.get_rank() == 0:
        params[0].grad[0] = math.nan
    assert_step_is_skipped(way, scaler, optimizer, params, before)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Lamb", {"max_grad_norm": LIMIT}),
        slowly("Lars", {"weight_decay": 0.1, "momentum": 0.9}),
        slowly("AdamW", {"cautious": True}),
        slowly("Lamb", {"fused": True}),
    ],
    ids=str,
)
@on_two_ranks
def test_per_tensor_norms_span_fsdp1s_shards(name, options):
    """The first weight is cut between the ranks, and the others are empty on the first rank."""
    alone, model = network(), flattened(True)
    train_alone(alone, getattr(co, name)(alone.parameters(), lr=0.1, **options), range(3))
    train(model, getattr(co, name)(model.parameters(), lr=0.1, **options), range(3))
    assert_close(gathered(model), alone.parameters())


@on_two_ranks
def test_what_fsdp1s_shards_cannot_give_is_refused():
    for use_orig_params, make, message in (
        (False, co.Lamb, "use_orig_params=True"),
        (True, co.Adafactor, "FullyShardedDataParallel flattens"),
        (True, lambda ps: co.compile_step(torch.optim.Adafactor(ps), "eager"), "Parallel flattens"),
        (True, lambda params: co.Lamb([p for p in params if p.numel()]), "the same parameters"),
    ):
        model = flattened(use_orig_params)
        optimizer, before = make(list(model.parameters())), snapshot(model.parameters())
        with pytest.raises(RuntimeError, match=message):
            train(model, optimizer, range(1))
        assert_equal(model.parameters(), before)
        assert not optimizer.state


@pytest.mark.parametrize("fsdp", [1, 2])
@on_two_ranks
def test_an_optimizer_from_before_sharding_is_refused(fsdp):
    model, idle = network(), network()
    early, waiting = (co.SGD(module.parameters(), lr=0.1) for module in (model, idle))
    model = sharded(model) if fsdp == 2 else FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    with pytest.raises(RuntimeError, match="Make the optimizer after sharding"):
        train(model, early, range(1))
    waiting.step()


@on_two_ranks
def test_a_hidden_fsdp1_needs_its_group_named():
    (alone, _), model = clipped_alone(), flattened(True)
    gc.freeze()
    with pytest.raises(RuntimeError, match="give norm_group"):
        train(model, optimizer := CLIPPING["ours"](model.parameters()), range(1))
    optimizer.zero_grad()
    train(model, co.compile_step(optimizer, "eager", norm_group=dist.group.WORLD), range(3))
    assert_close(gathered(model), alone.parameters())


@pytest.mark.parametrize("way", ["plain", "compiled", slowly("torch.compile")])
@on_two_ranks
def test_zero_redundancys_keywords_are_global(way):
    (alone, norm), model = clipped_alone(), DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), co.SGD, lr=0.1, max_grad_norm=LIMIT, skip_nonfinite=True
    )
    if way == "compiled":
        co.compile_step(optimizer, "eager")
    elif way == "torch.compile":
        optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(model, optimizer, range(3))
    assert_close([*model.parameters(), optimizer.optim.grad_norm], [*alone.parameters(), norm])
    loss(model, 0).backward()
    model.module[0].weight.grad[0, 0] = math.nan
    optimizer.step()
    assert_close(model.parameters(), alone.parameters())
    assert optimizer.optim.skipped_steps == 1


@on_two_ranks
def test_zero_redundancy_saves_no_process_group():
    (alone, _), model = clipped_alone(), DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), co.SGD, lr=0.1, max_grad_norm=LIMIT, norm_group=dist.group.WORLD
    )
    train(model, optimizer, range(3))
    assert_close(model.parameters(), alone.parameters())
    optimizer.consolidate_state_dict(to=0)
    if dist.get_rank() == 0:
        assert pickle.loads(pickle.dumps(optimizer.state_dict()))["param_groups"][0]["lr"] == 0.1


@on_two_ranks
def test_a_rank_that_zero_redundancy_gave_nothing_joins_the_norm():
    param = torch.nn.Parameter(torch.zeros(4))
    param.grad = torch.ones(4)
    ZeroRedundancyOptimizer([param], co.SGD, lr=1.0, max_grad_norm=1.0).step()
    assert_close([param], [torch.full((4,), -0.5)])


def stage():
    """A parameter of this rank's alone. The norm of both ranks' gradients is 5."""
    param = torch.nn.Parameter(torch.zeros(1 + dist.get_rank()))
    param.grad = torch.tensor([[3.0], [0.0, 4.0]][dist.get_rank()])
    return param


@pytest.mark.parametrize("way", ["step", "copy", "pickle", slowly("traced")])
@on_two_ranks
def test_norm_group_spans_pipeline_stages(way):
    for name, make in CLIPPING.items():
        optimizer = make([stage()], norm_group=dist.group.WORLD)
        if way in ("copy", "pickle"):
            optimizer = copy.deepcopy(optimizer) if way == "copy" else pickle.loads(pickle.dumps(optimizer))
        (param,) = optimizer.param_groups[0]["params"]
        param.grad = stage().grad
        if way != "traced":
            optimizer.step()
        elif name in ("ours", "foreign"):
            torch.compile(lambda optimizer: optimizer.step(), backend="eager")(optimizer)
        else:
            continue
        assert_close([param, optimizer.grad_norm], [stage().grad * -0.1 * LIMIT / 5, torch.tensor(5.0)])


@on_two_ranks
def test_norm_group_counts_a_dtensor_once():
    params = [
        torch.nn.Parameter(distribute_tensor(torch.ones(6), mesh(), [p])) for p in (Shard(0), Replicate())
    ]
    for param in params:
        param.grad = torch.ones_like(param)
    (optimizer := CLIPPING["ours"]([*params, stage()], norm_group=dist.group.WORLD)).step()
    assert_close([optimizer.grad_norm], [torch.tensor(6 + 6 + 25.0).sqrt()])


@pytest.mark.parametrize("unscales", [False, True])
@on_two_ranks
def test_an_overflow_reaches_a_stage_without_gradients(unscales):
    param, scaler = stage(), co.GradScaler()
    optimizer = co.AdamW([param], norm_group=dist.group.WORLD)
    scaler.scale(torch.ones(()))
    param.grad = None if dist.get_rank() else torch.tensor([math.inf])
    if unscales:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**15


@on_two_ranks
def test_a_graph_does_not_bypass_norm_group():
    param = stage()
    optimizer = co.Adam([param], capturable=True, max_grad_norm=1.0, norm_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="captured: norm_group"):
        co.capture(optimizer)
    step = co.compile_train_step(lambda: param.sum(), co.compile_step(optimizer, strict=True))
    with pytest.raises(RuntimeError, match="one graph: norm_group"):
        step()


def test_norm_group_must_be_a_group():
    for make in CLIPPING.values():
        with pytest.raises(TypeError, match="norm_group must be a process group"):
            make([torch.zeros(1, requires_grad=True)], norm_group=[0, 1])


@pytest.mark.parametrize(
    ("guard", "moved"), [({"skip_nonfinite": True}, 1e3), ({"max_grad_norm": 0.01}, 1e-5)]
)
def test_a_foreign_steps_norm_does_not_overflow_in_fp16(guard, moved):
    param = torch.nn.Parameter(torch.zeros(10_000, dtype=torch.float16))
    param.grad = torch.full_like(param, 10_000)
    co.compile_step(Descent([param]), "eager", **guard).step()
    assert_equal([param], [torch.full_like(param, -moved)])


def pickled_with_group():
    return pickle.dumps(CLIPPING["ours"]([stage()], norm_group=dist.group.WORLD))


def test_a_pickle_does_not_step_without_its_group(ranks):
    optimizer = pickle.loads(in_both(ranks, pickled_with_group)[0])
    with pytest.raises(RuntimeError, match=r"ranks \[0, 1\], does not exist"):
        optimizer.step()
