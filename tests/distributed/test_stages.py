"""Rules with reductions on DTensors and on replicas, beside one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import compiled_optim as co
from compiled_optim.rules import newton_schulz
from compiled_optim.targets.cpu.stage import StageProgram
from tests.distributed.ranks import on_two_ranks
from tests.distributed.test_dtensor import LAYOUTS, spread
from tests.distributed.training import whole
from tests.support.slow import slow_if
from tests.support.staged import STAGED
from tests.support.twins import give_gradients, parameters
from tests.support.wider_rules import CASES, PlainSteps, Total, make

MATRICES = [layout for name, layout in LAYOUTS.items() if name != "scalar"]


def pair(case, layouts, **more):
    """The optimizer on spread tensors, the same on whole ones, and a function that steps both."""
    name, options = STAGED[case]
    options = {key: value for key, value in options.items() if value != "int8"}  # A shard has its own blocks.
    starts = [torch.randn(shape) for shape, *_ in layouts]
    params = [
        torch.nn.Parameter(spread(own, *layout[1:3])) for own, layout in zip(starts, layouts, strict=True)
    ]
    ours = getattr(co, name)(params, lr=0.05, fused=True, **options, **more)
    alone = getattr(co, name)([own.requires_grad_() for own in starts], lr=0.05, **options)

    def step(only_ours=False):
        for param, start, (shape, mesh, _, placements) in zip(params, starts, layouts, strict=True):
            start.grad = torch.randn(shape)
            param.grad = spread(start.grad, mesh, placements)
        ours.step()
        if not only_ours:
            alone.step()
            torch.testing.assert_close([whole(param) for param in params], starts, rtol=1e-4, atol=1e-5)

    return ours, alone, step


@pytest.mark.parametrize("case", STAGED)
@on_two_ranks
def test_every_placement_equals_one_process(case):
    ours, alone, step = pair(case, MATRICES)
    for _ in range(3):
        step()
    for found, expected in zip(
        ours.state_dict()["state"].values(), alone.state_dict()["state"].values(), strict=True
    ):
        torch.testing.assert_close(
            {key: whole(value) for key, value in found.items()}, expected, rtol=1e-4, atol=1e-5
        )


@pytest.mark.parametrize(("case", "collectives"), [("lamb", 2), ("adafactor", 2), ("lars_int8", 1)])
@on_two_ranks
def test_one_collective_per_stage(case, collectives):
    _, _, step = pair(case, [LAYOUTS[name] for name in ("even", "uneven", "empty", "columns")] * 3)
    step()
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as counted:
        step(only_ours=True)
    assert counted.call_count == collectives


@pytest.mark.parametrize("case", ["lamb", "adafactor", "muon"])
@on_two_ranks
def test_more_shapes_take_no_more_launches(case):
    def launches(sizes):
        _, _, step = pair(case, [((size, size + 1), *LAYOUTS["uneven"][1:]) for size in sizes])
        step()
        with mock.patch.object(StageProgram, "run", autospec=True, side_effect=StageProgram.run) as calls:
            step(only_ours=True)
        return calls.call_count

    assert launches([4, 5, 7, 9]) == launches([4]) > 0


@pytest.mark.parametrize("layout", ["uneven", "plain"])
@pytest.mark.parametrize("case", ["muon", "normuon"])
@on_two_ranks
def test_muon_orthogonalises_each_matrix_on_one_rank(case, layout):
    _, _, step = pair(case, [LAYOUTS[layout]] * 3, process_group=dist.group.WORLD)
    step()
    with mock.patch.object(newton_schulz, "_apply_rounds", wraps=newton_schulz._apply_rounds) as counted:
        step(only_ours=True)
    assert {len(call.args[0]) for call in counted.call_args_list} == {(2, 1)[dist.get_rank()]}


@pytest.mark.parametrize(("cls", "split"), [(co.Muon, 3), (co.NorMuon, [5, 2, 2])])
@on_two_ranks
def test_blocks_may_straddle_the_shards_of_fsdp2(cls, split):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Linear(9, 9), torch.nn.Linear(9, 2)).double()
    models = fully_shard(copy.deepcopy(plain)), plain
    inputs = torch.randn(3, 16, 6).double()
    for model in models:
        optimizer = cls(
            co.muon_groups(model, split={"0": split, "1": split}), lr=0.05, fused=model is not plain
        )
        for batch in inputs:
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(*([whole(param) for param in model.parameters()] for model in models))


@pytest.mark.parametrize(
    ("name", "options"),
    [("Adafactor", {}), ("NorMuon", {}), ("AdamW", {"state_dtype": "int8", "ema_decay": 0.9})],
    ids=str,
)
@on_two_ranks
def test_a_distributed_checkpoint_resumes_bit_for_bit(name, options, tmp_path):
    def build(weight):
        model = torch.nn.ParameterList([spread(weight, *LAYOUTS["uneven"][1:3])])
        return model, getattr(co, name)(model.parameters(), fused=True, **options)

    def step(model, optimizer, seed):
        torch.manual_seed(seed)
        model[0].grad = spread(torch.randn(5, 20), *LAYOUTS["uneven"][1:3])
        optimizer.step()
        return whole(model[0].detach()).clone()

    first = build(torch.randn(5, 20))
    second = build(step(*first, 0))
    dcp.save(get_optimizer_state_dict(*first), checkpoint_id=tmp_path)
    dcp.load(loaded := get_optimizer_state_dict(*second), checkpoint_id=tmp_path)
    set_optimizer_state_dict(*second, loaded)
    assert torch.equal(step(*first, 1), step(*second, 1))
    torch.testing.assert_close(*(own.state_dict()["state"] for _, own in (first, second)), rtol=0, atol=0)


@on_two_ranks
def test_a_bad_shard_skips_the_step_on_all_ranks_and_stepping_in_backward_is_refused():
    ours, _, _ = pair("lamb", [LAYOUTS["even"]], skip_nonfinite=True)
    (param,) = ours.param_groups[0]["params"]
    before, grad = whole(param.detach()).clone(), torch.ones(4, 3)
    grad[0, 0] = float("nan")
    param.grad = spread(grad, *LAYOUTS["even"][1:3])
    ours.step()
    assert ours.skipped_steps == 1 and torch.equal(whole(param.detach()), before)
    with pytest.raises(ValueError, match="DistributedDataParallel or FSDP"):
        co.step_in_backward(co.SGD([before.requires_grad_()]))


@pytest.mark.parametrize("case", [slow_if(case == "total", case) for case in CASES])
@on_two_ranks
def test_totals_and_state_of_any_shape_are_those_of_one_process(case):
    layouts = [LAYOUTS[name] for name in ("even", "uneven", "empty", "columns", "plain")]
    starts = [torch.randn(shape, dtype=torch.float64) for shape, *_ in layouts]
    params = [
        torch.nn.Parameter(spread(start.clone(), *layout[1:3]))
        for start, layout in zip(starts, layouts, strict=True)
    ]
    ours, plain = make(case, params, fused=True), PlainSteps(make(case, starts))
    for _ in range(4):
        for param, start, (_, mesh, _, placements) in zip(params, starts, layouts, strict=True):
            start.grad = torch.randn_like(start)
            param.grad = spread(start.grad, mesh, placements)
        ours.step()
        plain.step()
    torch.testing.assert_close([whole(param) for param in params], starts, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("sharing", ["zero", "norm_group"])
@on_two_ranks
def test_a_total_is_refused_where_other_ranks_step_other_parameters(sharing):
    give_gradients(params := parameters([(3,), (3,)]))
    before = [param.detach().clone() for param in params]
    if sharing == "zero":
        optimizer = ZeroRedundancyOptimizer(params, lambda groups, lr: Total(groups, {"lr": lr}), lr=0.1)
    else:
        optimizer = co.compile_step(Total(params, {"lr": 0.1}), norm_group=dist.group.WORLD)
    with pytest.raises(RuntimeError, match="other ranks may step some of them"):
        optimizer.step()
    torch.testing.assert_close(params, before, rtol=0, atol=0)
