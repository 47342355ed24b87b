"""Prodigy and schedule-free AdamW on two ranks, beside their authors' packages in one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import compiled_optim as co
from tests.distributed.ranks import on_two_ranks
from tests.distributed.test_averages import MODELS
from tests.distributed.test_checkpoint import load, save
from tests.distributed.training import (
    assert_close,
    assert_equal,
    flattened,
    loss,
    network,
    sharded,
    train,
    train_alone,
)
from tests.support.authors import USUAL, ours, ready, theirs
from tests.support.twins import give_gradients

FREE = "AdamWScheduleFree"


@pytest.mark.parametrize("wrapping", ["fsdp2", "fsdp1, original", "ddp"])
@on_two_ranks
def test_prodigys_estimate_is_that_of_the_whole_model(wrapping):
    alone, model = network(), MODELS["zero" if wrapping == "ddp" else wrapping]()
    train_alone(alone, reference := theirs("Prodigy", alone.parameters()), range(8))
    train(model, optimizer := ours("Prodigy", model.parameters(), fused=True), range(8))
    assert reference.param_groups[0]["d"] > 2 * reference.d0
    assert optimizer.param_groups[0]["d"] == pytest.approx(reference.param_groups[0]["d"], rel=1e-5)
    assert_close([loss(model, 9)], [loss(alone, 9)])


@on_two_ranks
def test_prodigys_collectives_do_not_grow_with_the_tensors():
    def collectives(params):
        give_gradients(params)
        (optimizer := ours("Prodigy", params, fused=True)).step()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as counted:
            optimizer.step()
        return counted.call_count

    params = list(sharded(network()).parameters())
    assert 0 < collectives(params[:1]) == collectives(params) <= 2


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("zero", "other ranks may step some"),
        ("flat", "use_orig_params=True"),
        ("slice_p", "slice_p would gather"),
        ("fsdp_in_use", "finds no shards"),
    ],
)
@on_two_ranks
def test_prodigy_refuses_what_would_give_each_rank_another_estimate(case, message):
    model = {"flat": lambda: flattened(False), "slice_p": MODELS["fsdp2"]}.get(case, MODELS["zero"])()
    options = {"slice_p": {"slice_p": 3}, "fsdp_in_use": {"fsdp_in_use": True}}.get(case, {})
    if case == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), co.Prodigy)
    else:
        optimizer = co.Prodigy(model.parameters(), **options)
    with pytest.raises(RuntimeError, match=message):
        train(model, optimizer, range(1))
    assert not getattr(optimizer, "optim", optimizer).state


@pytest.mark.parametrize("wrapping", MODELS)
@on_two_ranks
def test_the_forward_pass_sees_the_weights_of_the_mode(wrapping):
    alone, model = network(), MODELS[wrapping]()
    reference = theirs(FREE, alone.parameters())
    if isinstance(model, DistributedDataParallel):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), co.AdamWScheduleFree, **USUAL[FREE])
        inner = ready(optimizer.optim)
    else:
        inner = optimizer = ours(FREE, model.parameters())
    for steps in (range(4), range(4, 7)):
        train_alone(alone, reference, steps)
        train(model, optimizer, steps)
        for mode in ("train", "eval", "train"):
            getattr(reference, mode)()
            getattr(inner, mode)()
            with torch.no_grad():
                assert_close([loss(model, 9)], [loss(alone, 9)])


@pytest.mark.parametrize(("name", "mode"), [("Prodigy", None), (FREE, "train"), (FREE, "eval")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@on_two_ranks
def test_a_distributed_checkpoint_resumes(name, mode, dtype, tmp_path):
    first, second = sharded(network(dtype)), sharded(network(dtype, seed=9))
    train(first, optimizer := ours(name, first.parameters(), fused=True), range(5))
    if mode == "eval":
        optimizer.eval()
    save(first, optimizer, tmp_path)
    load(second, resumed := getattr(co, name)(second.parameters(), fused=True), tmp_path)
    train(second, ready(resumed), range(5, 8))
    train(first, ready(optimizer), range(5, 8))
    if mode == "eval":  # The training weights are worked out again from their average, which rounds.
        assert_close(second.parameters(), first.parameters())
    else:
        assert_equal(second.parameters(), first.parameters())
    # In fp32, Prodigy's growing step size amplifies the order of the sums.
    if (name, dtype) != ("Prodigy", torch.float32):
        train_alone(alone := network(dtype), theirs(name, alone.parameters()), range(8))
        assert_close(second.parameters(), alone.parameters())
