"""Ranks that disagree on which gradients exist, as experts' do. A missing part counts as zeros."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import compiled_optim as co
from tests.distributed.ranks import on_two_ranks
from tests.distributed.training import Descent, assert_close, assert_step_is_skipped, mesh
from tests.support.slow import slowly

# For each step and expert, the ranks that have its gradient.
ROUTES = [[(0,), (1,), ()], [(0, 1), (0,), (0,)], [(), (), ()], [(1,), (), (0, 1)]]


def experts():
    """Sharded parameters, and the same whole."""
    wholes = [torch.nn.Parameter(torch.randn(8, 4) * scale) for scale in (1, 100, 1)]
    return [
        torch.nn.Parameter(distribute_tensor(p.detach().clone(), mesh(), [Shard(0)])) for p in wholes
    ], wholes


def give_gradients(params, wholes, route):
    for param, whole, ranks in zip(params, wholes, route, strict=True):
        grad = torch.cat([torch.randn(4, 4) * (rank in ranks) for rank in range(2)])
        part = distribute_tensor(grad.clone(), mesh(), [Shard(0)])
        whole.grad, param.grad = grad if ranks else None, part if dist.get_rank() in ranks else None


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Lamb", {"max_grad_norm": 1.0}),
        slowly("Adafactor", {}),
        slowly("Muon", {}),
        ("SGD", {"max_grad_norm": 1.0, "skip_nonfinite": True}),
        slowly("Lamb", {"fused": True}),
        slowly("Lars", {"weight_decay": 0.1}),
        slowly("AdamW", {"cautious": True, "track_norms": True}),
    ],
    ids=str,
)
@on_two_ranks
def test_a_run_equals_one_process(name, options):
    params, wholes = experts()
    ours, alone = (getattr(co, name)(listed, lr=0.01, **options) for listed in (params, wholes))
    for route in ROUTES:
        give_gradients(params, wholes, route)
        ours.step()
        alone.step()
        assert_close(params, wholes)
        assert [param.grad is not None for param in params] == [dist.get_rank() in ranks for ranks in route]


@pytest.mark.parametrize("way", ["foreign", slowly("traced")])
@on_two_ranks
def test_other_ways_in_clip_by_the_global_norm(way):
    params, wholes = experts()
    ours = co.compile_step(Descent(params) if way == "foreign" else co.SGD(params, lr=0.1), "eager", 1.0)
    step = (
        ours.step if way == "foreign" else torch.compile(lambda: ours.step(), backend="eager", fullgraph=True)
    )
    for route in ROUTES[:2]:
        give_gradients(params, wholes, [ranks if place else () for place, ranks in enumerate(route)])
        step()
        norm = torch.nn.utils.clip_grad_norm_(wholes, 1.0)
        Descent(wholes).step()
        assert_close([*params, ours.grad_norm], [*wholes, norm])


@pytest.mark.parametrize("way", ["skip_nonfinite", "scaler", "unscale_"])
@on_two_ranks
def test_a_rank_without_gradients_hears_of_an_overflow(way):
    (params, wholes), scaler = experts(), co.GradScaler(enabled=way != "skip_nonfinite")
    optimizer = co.AdamW(params, skip_nonfinite=way == "skip_nonfinite")
    scaler.scale(torch.ones(()))
    give_gradients(params, wholes, [(0,), (), ()])
    if dist.get_rank() == 0:
        params[0].grad.to_local()[0, 0] = math.inf
    assert_step_is_skipped(way, scaler, optimizer, params, wholes)


@pytest.mark.parametrize("foreign", [False, True])
@on_two_ranks
def test_a_missing_term_of_a_sum_is_zero(foreign):
    param = torch.nn.Parameter(distribute_tensor(torch.zeros(4), mesh(), [Replicate()]))
    if dist.get_rank() == 0:
        param.grad = DTensor.from_local(torch.ones(4), mesh(), [Partial()])
    co.compile_step(Descent([param]) if foreign else co.SGD([param], lr=0.1), "eager", 1.0).step()
    assert_close([param], [torch.full((4,), -0.05)])


@on_two_ranks
def test_fused_adam_counts_a_warm_up_step_on_all_ranks():
    params, wholes = experts()
    give_gradients(params, wholes, [(0,), (), ()])
    (optimizer := co.FusedAdam(params, lr=0.0)).step()
    assert optimizer.param_groups[0]["step"] == 1
