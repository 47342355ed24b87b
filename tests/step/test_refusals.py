"""A step that raises names the cause and has changed nothing."""

import pytest
import torch

import compiled_optim as co
from tests.support.twins import Twins, assert_unchanged, give_gradients, parameters, snapshot


def two_groups(library, name="AdamW", target="cpu", **options):
    params = parameters([(4, 3)] * 3)
    groups = [{"params": [("a", params[0])]}, {"params": [("b", params[1]), ("it's {c}", params[2])]}]
    give_gradients(params)
    return co.compile_step(getattr(library, name)(groups, **options), target), params


@pytest.mark.parametrize("library", [co, torch.optim], ids=["ours", "stock"])
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(("name", "options"), [("Adam", {}), ("AdamW", {}), ("SGD", {"weight_decay": 0.1})])
def test_sparse_gradient(name, options, steps_before, library):
    optimizer, params = two_groups(library, name, **options)
    for _ in range(steps_before):
        optimizer.step()
    params[2].grad = params[2].grad.to_sparse()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="does not support sparse gradients"):
        optimizer.step()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize("target", ["eager", "cpu"])
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("exp_avg", torch.zeros(3, 4), r"'exp_avg' has shape \(3, 4\), but the parameter has \(4, 3\)"),
        ("exp_avg_sq", torch.zeros(3), r"'exp_avg_sq' has shape \(3,\)"),
        ("exp_avg", torch.zeros(3).expand(4, 3), "expanded"),
        ("exp_avg", torch.zeros(4, 3, dtype=torch.complex64), "complex64"),
        ("exp_avg", torch.zeros(4, 3, dtype=torch.int32), "int32"),
        ("exp_avg_sq", 0.0, "a float, not a tensor"),
        ("step", torch.zeros(2), "must be one number"),
    ],
)
def test_state_that_does_not_fit(key, value, message, target):
    optimizer, params = two_groups(co, target=target)
    optimizer.step()
    good, optimizer.state[params[2]][key] = optimizer.state[params[2]][key], value
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=message) as caught:
        optimizer.step()
    assert 'parameter 1 ("it\'s {c}") of group 1' in str(caught.value)
    assert_unchanged(optimizer, before)
    optimizer.state[params[2]][key] = good
    optimizer.step()
    assert [state["step"] for state in optimizer.state.values()] == [2, 2, 2]


def test_state_on_another_device_or_missing():
    optimizer, params = two_groups(co)
    optimizer.step()
    optimizer.param_groups[1]["amsgrad"] = True
    with pytest.raises(RuntimeError, match="'max_exp_avg_sq' is missing"):
        optimizer.step()
    optimizer.state[params[1]]["max_exp_avg_sq"] = torch.zeros(4, 3, device="meta")
    with pytest.raises(RuntimeError, match="is on meta, but the parameter is on cpu"):
        optimizer.step()


@pytest.mark.parametrize("offset", [0, 100_000])
def test_freed_storage_never_reaches_native_code(offset):
    twins = Twins(params=[torch.nn.Parameter(torch.randn(offset + 5)[offset:])]).step()
    twins.params[0].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        twins.optimizer.step()


@pytest.mark.parametrize("value", [None, "0.1", torch.ones(2)])
def test_hyperparameter_that_is_not_a_number(value):
    optimizer, _ = two_groups(co)
    optimizer.param_groups[1]["lr"] = value
    before = snapshot(optimizer)
    with pytest.raises(TypeError, match="lr must be one real number"):
        optimizer.step()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"lr": -1}),
        ("AdamW", {"betas": (1.0, 0.9)}),
        ("AdamW", {"fused": True, "foreach": True}),
        ("SGD", {"nesterov": True}),
    ],
)
def test_constructor_errors_are_torchs(name, options):
    errors = []
    for library in (co, torch.optim):
        with pytest.raises((ValueError, RuntimeError)) as caught:
            getattr(library, name)(parameters(), **options)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_bad_arguments_to_compile_step():
    with pytest.raises(ValueError, match="Unknown target 'gpu'; choose one of auto, cpu"):
        co.compile_step(co.SGD(parameters()), target="gpu")
    with pytest.raises(TypeError, match="but got Linear"):
        co.compile_step(torch.nn.Linear(1, 1))
