"""A step can be planned before its gradients exist, and committed once its skip flag is known."""

import pytest
import torch

import compiled_optim as co
from compiled_optim.step.begin import begin
from compiled_optim.step.execute import Executor
from compiled_optim.step.scaling import GradScaling
from tests.support.twins import assert_unchanged, clones, parameters, snapshot, train


def plan_ahead(optimizer, grad_of=lambda param: param):
    return begin(optimizer).plan(GradScaling(skip=torch.zeros(())), Executor("eager"), grad_of)


def commit(plan, skip):
    plan.scaling = GradScaling(skip=torch.tensor(float(skip)))
    plan.commit()


@pytest.mark.parametrize("name", ["NAdam", "ASGD"])
@pytest.mark.parametrize("capturable", [False, True])
def test_scalar_state_follows_the_skip_flag_of_the_commit(name, capturable):
    params = parameters([(3,), (4,)])
    optimizer = train(getattr(co, name)(params, capturable=capturable), range(2))
    reference = train(getattr(torch.optim, name)(clones(params), foreach=False), range(3))
    before = snapshot(optimizer)
    commit(plan_ahead(optimizer), skip=True)
    assert_unchanged(optimizer, before)
    commit(plan_ahead(optimizer), skip=False)
    numbers = [
        [{key: value for key, value in state.items() if not value.dim()} for state in one.state.values()]
        for one in (optimizer, reference)
    ]
    torch.testing.assert_close(*numbers)


@pytest.mark.parametrize(("capturable", "skip"), [(False, False), (False, True), (True, False), (True, True)])
def test_stand_ins_decide_what_is_idle_and_never_make_a_step_for_state(capturable, skip):
    used, idle = (torch.nn.Parameter(torch.zeros(3)) for _ in range(2))
    idle.grad = torch.zeros(3)
    optimizer = co.FusedAdam([used, idle], lr=0.0, capturable=capturable)
    plan = plan_ahead(optimizer, lambda param: param if param is used else None)
    (bucket,) = plan.buckets
    assert bucket.columns[0] == [used] and not plan.leftovers and not optimizer.state
    commit(plan, skip)
    assert len(optimizer.state) == (2 if capturable or not skip else 0)
    assert optimizer.param_groups[0].get("step", 0) == (not skip)


def test_weights_that_share_memory_are_still_found_behind_stand_ins():
    memory = torch.zeros(6)
    optimizer = co.SGD([torch.nn.Parameter(memory[:4]), torch.nn.Parameter(memory[2:])])
    assert [reason for _, reason in plan_ahead(optimizer).leftovers] == ["tensors share memory"] * 2
