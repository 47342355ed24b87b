"""FusedAdam's counts and idle state are the same on every way in, and a refused step leaves no trace."""

import copy

import pytest
import torch

import compiled_optim as co
from tests.support.slow import slow_if, slowly
from tests.support.twins import clones, give_gradients, parameters
from tests.support.ways_in import WAYS, enter

ADAM = {"lr": 0.125, "weight_decay": 0.125}


def ways(with_op, with_plain_ops):
    """Each way with both values. Of those that Dynamo traces, the two that differ most take one each."""
    quick = {"capturable inside inductor": with_op, "inside unknown": with_plain_ops}
    values = with_op, with_plain_ops
    return [
        slow_if(WAYS[way].traces and quick.get(way) != value, way, value) for way in WAYS for value in values
    ]


def counts(optimizer):
    return [int(group["step"]) for group in optimizer.param_groups]


def give_both(params, expected):
    give_gradients(params)
    for param, twin in zip(params, expected, strict=True):
        twin.grad = param.grad.clone()


@pytest.mark.parametrize(("way", "hides_groups"), ways(False, True))
def test_parameters_that_take_turns(way, hides_groups):
    """ZeRO-3 cuts a group into several, and ZeRO-2 hides the other groups."""
    expected = clones(params := parameters([(4,), (5,)]))
    listed = [{"params": [param]} for param in params] if hides_groups else params
    optimizer, reference = co.FusedAdam(listed, **ADAM, capturable=True), torch.optim.AdamW(expected, **ADAM)
    groups = optimizer.param_groups
    # A recording serves one parameter.
    steps = (
        [enter(WAYS[way], optimizer) for _ in params]
        if way == "capture"
        else [enter(WAYS[way], optimizer)] * 2
    )
    for _ in range(3):
        give_both(params, expected)
        for index, (param, step) in enumerate(zip(params, steps, strict=True)):
            optimizer.param_groups = [groups[index * hides_groups]]
            optimizer.param_groups[0]["params"] = [param]
            step()
        reference.step()
    assert [int(group["step"]) for group in groups] == [3] * len(groups)
    torch.testing.assert_close(params, expected)


@pytest.mark.parametrize(("way", "grad"), ways(0.0, 1.0))
def test_a_first_step_at_a_rate_of_zero_beside_an_idle_parameter(way, grad):
    """With zero gradients it only makes state. A real step would put the decay into the moments."""
    *params, idle = parameters([(4,), (5,), (3,)])
    expected = clones(params)
    optimizer = co.FusedAdam([*params, idle], **ADAM, adam_w_mode=False, capturable=True)
    reference, step = torch.optim.Adam(expected, **ADAM), enter(WAYS[way], optimizer)
    for param, twin, value in zip(params, expected, (0.0, grad), strict=True):
        param.grad, twin.grad = torch.full_like(param, value), torch.full_like(param, value)
    optimizer.param_groups[0]["lr"].zero_()
    step()
    assert counts(optimizer) == [grad] and len(optimizer.state) == 3
    if grad:
        reference.param_groups[0]["lr"] = 0.0
        reference.step()

    reference.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"].fill_(ADAM["lr"]).item()
    give_both(params, expected)
    step(), reference.step()
    assert counts(optimizer) == [grad + 1]
    torch.testing.assert_close(params, expected)
    moments = optimizer.state[idle]
    torch.testing.assert_close(moments, {"exp_avg": torch.zeros(3), "exp_avg_sq": torch.zeros(3)})
    assert moments["exp_avg"].data_ptr() != moments["exp_avg_sq"].data_ptr()


def test_an_idle_parameter_that_joins_a_steady_run_gets_state():
    give_gradients(params := parameters([(4,), (5,)]))
    optimizer = co.FusedAdam(params, fused=True)
    for _ in range(3):
        optimizer.step()
    optimizer.add_param_group({"params": (idle := parameters([(3,)]))})
    optimizer.step()
    assert set(optimizer.state) == {*params, *idle}


@pytest.mark.parametrize(
    "way", ["eager", "compile_step", "capture", "step_in_backward", slowly("inside aot_eager")]
)
@pytest.mark.parametrize("turns_before", [False, True], ids=["a first turn", "the end of turns"])
def test_a_refused_step_changes_no_key_and_no_count(way, turns_before):
    give_gradients(params := parameters([(4,), (5,)]))
    optimizer = co.FusedAdam(params, capturable=True)
    (group,) = optimizer.param_groups
    for group["params"] in ([params[0]], [params[1]], [params[0]]) if turns_before else (params,):
        optimizer.step()
    group["params"] = params if turns_before else params[:1]
    for param in params:
        optimizer.state[param]["exp_avg"] = torch.zeros(9)

    def everything():
        return copy.deepcopy([params, [optimizer.state[param] for param in params], group["step"]])

    before = everything()
    # With fullgraph=True, torch 2.7 reports that something was raised, but not what.
    with pytest.raises(RuntimeError, match=r"has shape|Observed exception"):
        enter(WAYS[way], optimizer)()
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
