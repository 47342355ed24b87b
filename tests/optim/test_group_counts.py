"""FusedAdam's count per group, under frameworks that step it more often than they train."""

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import compiled_optim as co
from tests.support.twins import clones, give_gradients, parameters, through_a_file, train

ADAM = {"lr": 0.125, "weight_decay": 0.1}


def in_turns(optimizer, params, homes, steps, hides_groups):
    """Step one parameter at a time. ZeRO-2 hides the other groups, and ZeRO-3 leaves them empty."""
    groups = optimizer.param_groups
    for step in steps:
        torch.manual_seed(step)
        give_gradients(params)
        for param, home in zip(params, homes, strict=True):
            for index, group in enumerate(groups):
                group["params"] = [param] if index == home else []
            optimizer.param_groups = [groups[home]] if hides_groups else groups
            optimizer.step()
    optimizer.param_groups = groups
    for group, own in zip(groups, grouped(params, homes), strict=True):
        group.update(own)
    return optimizer


def grouped(params, homes):
    pairs = list(zip(params, homes, strict=True))
    return [{"params": [p for p, home in pairs if home == index]} for index in range(max(homes) + 1)]


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize(
    ("homes", "hides_groups"),
    [((0, 1, 2), True), ((0, 1, 2), False), ((0, 0, 1), False), ((0, 0, 0), False)],
    ids=["ZeRO-2", "ZeRO-3", "sub-groups", "sub-groups of one group"],
)
def test_parameters_that_take_turns_are_counted_once(homes, hides_groups, capturable):
    params = parameters([(4,), (5,), (6,)])
    expected = clones(params)
    first, resumed = (co.FusedAdam(grouped(params, homes), **ADAM, capturable=capturable) for _ in range(2))
    in_turns(first, params, homes, range(3), hides_groups)
    resumed.load_state_dict(through_a_file(first.state_dict()))
    in_turns(resumed, params, homes, range(3, 5), hides_groups)
    reference = in_turns(
        torch.optim.AdamW(grouped(expected, homes), **ADAM), expected, homes, range(5), False
    )
    torch.testing.assert_close(params, expected)
    assert {int(group["step"]) for group in resumed.param_groups} == {5}

    # Their own counts must not outlast steps that they take together.
    for optimizer, own in ((resumed, params), (reference, expected)):
        in_turns(train(optimizer, range(5, 7)), own, homes, range(7, 9), hides_groups)
    torch.testing.assert_close(params, expected)


def test_hidden_groups_may_step_at_different_rates():
    params = parameters([(4,), (5,)])
    give_gradients(params)
    optimizer = co.FusedAdam([{"params": [param]} for param in params])
    groups = optimizer.param_groups
    for index in (0, 0, 0, 1, 0, 0, 0, 1):
        optimizer.param_groups = [groups[index]]
        optimizer.step()
    assert [group["step"] for group in groups] == [6, 2]


@pytest.mark.parametrize("options", [{}, {"capturable": True}, {"adam_w_mode": False}], ids=str)
def test_a_state_dict_before_the_first_step_changes_nothing(options):
    def build():
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 2)
        return model, co.FusedAdam(model.parameters(), **ADAM, **options)

    (model, optimizer), (untouched, reference), (resumed_model, resumed) = build(), build(), build()
    assert get_optimizer_state_dict(model, optimizer)["param_groups"][0]["step"] == 0
    saved = through_a_file(get_optimizer_state_dict(model, train(optimizer, range(2))))
    resumed_model.load_state_dict(model.state_dict())
    set_optimizer_state_dict(resumed_model, resumed, saved)
    train(resumed, range(2, 4)), train(reference, range(4))
    torch.testing.assert_close(resumed_model.state_dict(), untouched.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("lr", "grad", "make"),
    [(0.0, 1.0, torch.nn.Parameter), (0.1, 0.0, torch.nn.Parameter), (0.0, 0.0, torch.clone)],
    ids=["a warm-up", "zero gradients", "a slice of a flat buffer"],
)
def test_other_first_steps_count(lr, grad, make):
    param = make(torch.ones(3))
    param.grad = torch.full((3,), grad)
    optimizer = co.FusedAdam([param], lr)
    optimizer.step()
    assert optimizer.param_groups[0]["step"] == 1
