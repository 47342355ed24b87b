"""What frameworks put into groups and state: we read what torch reads, and take what it takes."""

import copy
import json

import numpy as np
import pytest
import torch

import compiled_optim as co
from compiled_optim.state.stock import RULES
from tests.support.twins import Twins, give_gradients, parameters, through_a_file
from tests.support.ways_in import WAYS, enter

STOCK = sorted([cls.__name__ for cls in RULES] + ["AdamW"])
both_libraries = pytest.mark.parametrize("library", [co, torch.optim], ids=["ours", "stock"])
# Other optimizers' options, each with a value that would show.
STRAYS = {
    **{"decoupled_weight_decay": True, "bias_correction": False, "amsgrad": True, "centered": True},
    **{"beta1": 0.1, "beta2": 0.2, "betas": (0.3, 0.4), "momentum": 0.5, "dampening": 0.5, "nesterov": True},
    **{"l2_decay": False, "has_momentum": True, "dampened": True, "step": 40, "weight_decay": 0.2},
}


@both_libraries
@pytest.mark.parametrize("name", STOCK)
def test_keys_that_torch_ignores(name, library):
    decay = {} if name == "Rprop" else {"weight_decay": 0.3}
    twins = Twins(name, parameters([(7, 5), (3,)]), library=library, target="eager", **decay)
    for optimizer in twins.both:
        optimizer.param_groups[0].update({**STRAYS, **optimizer.param_groups[0]})
    twins.step(3).check()


@pytest.mark.parametrize("way", ["compile_step", "inside aot_eager", "unknown"])
def test_keys_that_torch_ignores_on_each_path(way):
    twins = Twins("SGD", parameters([(5,)]), target=None, weight_decay=0.3, momentum=0.9)
    twins.optimizer.param_groups[0]["decoupled_weight_decay"] = True
    twins.run = enter(WAYS[way], twins.optimizer)
    twins.step(4).check()


@pytest.mark.parametrize("way", ["eager", "compile_step", "capture", "inside aot_eager", "unknown"])
@pytest.mark.parametrize("make", [np.array, np.float32], ids=["array", "float32"])
def test_hyperparameters_from_numpy(make, way):
    twins = Twins(params=parameters([(5,)]), target=None, **WAYS[way].options)
    twins.run = enter(WAYS[way], twins.optimizer)
    for lr in (0.5, 0.25, 0.125):
        twins.optimizer.param_groups[0].update(lr=make(lr), betas=(make(0.75), make(1 - lr)))
        twins.reference.param_groups[0].update(lr=lr, betas=(0.75, 1 - lr))
        twins.step().check()


@pytest.mark.parametrize("name", ["ASGD", "Rprop"])
def test_state_that_starts_from_a_numpy_lr(name):
    twins = Twins(name, target="eager", lr=0.25)
    twins.optimizer.param_groups[0]["lr"] = np.array(0.25)
    twins.step(2).check()


def seeded_in_bf16(library, **options):
    (param,) = parameters([(33,)])
    optimizer = co.compile_step(library.AdamW([param], **options), strict=True)
    moments = {key: torch.zeros(33, dtype=torch.bfloat16) for key in ("exp_avg", "exp_avg_sq")}
    optimizer.state[param].update(step=torch.zeros(()), **moments)
    return param, optimizer


@both_libraries
def test_fused_keeps_moments_that_were_seeded_in_bf16(library):
    param, optimizer = seeded_in_bf16(library, fused=True)
    seeded, expected = optimizer.state[param]["exp_avg"], torch.nn.Parameter(param.detach().clone())
    reference = torch.optim.AdamW([expected], foreach=False)
    for _ in range(4):
        give_gradients([param])
        expected.grad = param.grad
        optimizer.step()
        reference.step()
        for key in ("exp_avg", "exp_avg_sq"):
            reference.state[expected][key].copy_(reference.state[expected][key].bfloat16())
    assert optimizer.state[param]["exp_avg"] is seeded
    torch.testing.assert_close(param, expected)

    saved = through_a_file(optimizer.state_dict())
    resumed_param, resumed = seeded_in_bf16(library, fused=True)
    resumed.load_state_dict(saved)
    torch.testing.assert_close(resumed.state[resumed_param], optimizer.state[param], rtol=0, atol=0)
    # Where nothing was seeded, a load widens, as torch's does.
    plain = co.compile_step(library.AdamW([resumed_param], fused=True))
    plain.load_state_dict(saved)
    assert plain.state[resumed_param]["exp_avg"].dtype == torch.float32


@pytest.mark.parametrize("fused", [None, True])
def test_state_is_widened_with_a_model_that_is_cast(fused):
    (param,) = parameters([(33,)], torch.bfloat16)
    optimizer = co.compile_step(co.AdamW([param], fused=fused), "eager")
    for dtype in (torch.bfloat16, torch.float32):
        param.grad, param.data = None, param.data.to(dtype)
        give_gradients([param])
        optimizer.step()
        assert optimizer.state[param]["exp_avg"].dtype == dtype


@pytest.mark.parametrize("way", ["op", "plain ops", "train step"])
@pytest.mark.parametrize("stepped_before", ["inside", "outside"])
def test_state_is_widened_by_a_step_inside_a_graph(way, stepped_before):
    torch._dynamo.reset()
    params = parameters([(33,), (5,)], torch.bfloat16)
    optimizer = co.compile_step(co.AdamW(params, fused=True), "eager")

    def step_and_go_on():
        optimizer.step()
        return params[0].detach() + 1

    if way == "train step":
        step = co.compile_train_step(lambda: sum(param.square().sum() for param in params), optimizer)
    else:
        backend = "eager" if way == "op" else lambda graph, _: graph
        step = torch.compile(step_and_go_on, backend=backend, fullgraph=True)
    for dtype in (torch.bfloat16, torch.float32):
        for param in params:
            param.grad, param.data = None, param.data.to(dtype)
        give_gradients(params)
        (optimizer.step if stepped_before == "outside" and dtype == torch.bfloat16 else step)()
        assert [optimizer.state[param]["exp_avg_sq"].dtype for param in params] == [dtype] * 2


@pytest.mark.parametrize(
    ("device", "options"),
    [("cpu", {}), ("cpu", {"state_dtype": torch.bfloat16}), ("meta", {"capturable": True})],
)
def test_adagrad_whose_parameters_were_swapped(device, options):
    optimizer = co.Adagrad(parameters([(8,)], device=device), initial_accumulator_value=0.5, **options)
    optimizer.param_groups[0]["params"] = parameters([(4,)])
    saved = optimizer.state_dict()
    assert saved["state"][0]["sum"].tolist() == [0.5] * 4 and len(optimizer.state) == 1

    give_gradients(trained := optimizer.param_groups[0]["params"])
    optimizer.step()
    optimizer.param_groups[0]["params"] = []
    with pytest.raises(KeyError):  # As in torch: state that has been trained is never dropped.
        optimizer.state_dict()
    assert optimizer.state[trained[0]]["step"] == 1


@pytest.mark.parametrize("make", [co.AdamW, co.Lion, co.FusedAdam, torch.optim.AdamW, torch.optim.SGD])
def test_an_empty_group_that_was_saved_without_its_options(make):
    first, later = parameters([(3,), (3,)])
    optimizer = co.compile_step(make([{"params": [first]}, {"params": [], "weight_decay": 0.5}]), "eager")
    expected = {**optimizer.param_groups[1], "lr": 0.25}
    saved = optimizer.state_dict()
    saved["param_groups"][1] = {"params": [], "lr": 0.25}
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[1].items() >= expected.items()
    optimizer.param_groups[1]["params"].append(later)
    later.grad, before = torch.zeros(3), later.detach().clone()
    optimizer.step()
    torch.testing.assert_close(later, before * (1 - 0.25 * 0.5))


def test_saved_groups_hold_only_plain_values():
    options = {"state_dtype": torch.float8_e4m3fn, "master_weights": torch.float16}
    params = parameters([(9,)], torch.bfloat16)
    optimizer = co.AdamW(params, **options)
    give_gradients(params)
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"] = json.loads(json.dumps(saved["param_groups"]))
    assert optimizer.param_groups[0].items() >= options.items()

    resumed = co.AdamW(params)
    resumed.load_state_dict(saved)
    assert resumed.param_groups[0].items() >= options.items()
    assert resumed.state[params[0]]["exp_avg"].dtype == torch.float8_e4m3fn
    # Some wrappers copy a checkpoint's options straight into the groups.
    resumed.param_groups[0].update(saved["param_groups"][0], params=params)
    resumed.step()
    assert resumed.state[params[0]]["master_param"].dtype == torch.float16


def test_a_norm_that_is_no_longer_taken_is_removed():
    twins = Twins(target="eager", max_grad_norm=1e9).step()
    assert twins.optimizer.grad_norm > 0
    assert not hasattr(co.compile_step(twins.optimizer, "eager", max_grad_norm=0), "grad_norm")
