"""Whatever layout torch accepts gives torch's result, also when it changes between steps."""

import pytest
import torch

import compiled_optim as co
from tests.support.twins import Twins, give_gradients, parameters

SHAPE = (4, 6, 3, 5)
LAYOUTS = {
    "contiguous": lambda: torch.randn(SHAPE),
    "channels_last": lambda: torch.randn(SHAPE).to(memory_format=torch.channels_last),
    "permuted": lambda: torch.randn(SHAPE[::-1]).permute(3, 2, 1, 0),
    "gaps": lambda: torch.randn(4, 12, 3, 7)[:, ::2, :, 1:6],
    "offset": lambda: torch.randn(361)[1:].view(SHAPE),
}
GRADIENTS = {
    **LAYOUTS,
    "expanded": lambda: torch.randn(5).expand(SHAPE),
    "lazily_negated": lambda: torch._neg_view(torch.randn(SHAPE)),
}


@pytest.mark.usefixtures("few_slots")
@pytest.mark.parametrize("target", ["eager", "cpu", "inductor"])
@pytest.mark.parametrize("weight", LAYOUTS)
def test_every_weight_layout_with_every_gradient_layout(weight, target):
    param = torch.nn.Parameter(LAYOUTS[weight]())
    placement = param.data_ptr(), param.stride()
    twins = Twins(params=[param], target=target)
    for make in GRADIENTS.values():
        twins.step(2, gradient=lambda _, make=make: make()).check()
    assert (param.data_ptr(), param.stride()) == placement


def test_channels_last_needs_no_copy_and_explain_shows_when_one_is_made():
    twins = Twins(params=[torch.nn.Parameter(LAYOUTS["channels_last"]())]).step()
    assert not twins.report.buckets[0].staged
    assert twins.step(gradient=lambda p: torch.randn(p.shape)).report.buckets[0].staged


def test_memory_between_a_views_elements_is_untouched():
    base = torch.zeros(6, 8)
    Twins(params=[torch.nn.Parameter(base[:, ::2])]).step(3).check()
    assert not base[:, 1::2].any()


def test_views_of_one_flat_buffer_and_a_shared_gradient():
    shared = torch.randn(10)
    twins = Twins(params=[torch.nn.Parameter(view) for view in torch.randn(40).split(10)])
    twins.step(3, gradient=lambda _: shared).check()


def test_data_transposed_in_place_keeps_identity_and_pointer():
    twins = Twins(params=parameters([(5, 5)])).step(2)
    for param in twins.params + twins.expected:
        param.data = param.data.t()
    twins.step(2, gradient=lambda p: torch.randn(p.shape)).check()


def test_replaced_data_state_counts_and_parameters():
    twins = Twins().step(2)
    for optimizer, params in zip(twins.both, (twins.params, twins.expected), strict=True):
        params[0].data = params[0].data + 1
        optimizer.state[params[0]]["exp_avg"] = torch.ones(5, 7).t()
        optimizer.state[params[1]]["step"].fill_(40)
        optimizer.state[params[2]]["step"] = torch.tensor(7)
        del optimizer.state[params[3]]
        params[5] = optimizer.param_groups[0]["params"][5] = torch.nn.Parameter(torch.ones(9))
    twins.step(3).check()


def test_a_model_cast_between_steps():
    twins = Twins().step(2)
    for optimizer, params in zip(twins.both, (twins.params, twins.expected), strict=True):
        optimizer.zero_grad()
        for param in params:
            param.data = param.data.double()
        optimizer.load_state_dict(optimizer.state_dict())
    twins.step(2).check(tolerance=1e-6)
    assert twins.report.buckets[0].kind.endswith("float64")


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("how", ["listed twice", "tied data", "overlapping", "gradient is the weight"])
def test_shared_memory_is_updated_in_torchs_order(how):
    def run(build):
        torch.manual_seed(0)
        base = torch.randn(100_000)
        first, alone = torch.nn.Parameter(base), torch.nn.Parameter(torch.randn(5))
        second = {
            "listed twice": first,
            "tied data": torch.nn.Parameter(base),
            "overlapping": torch.nn.Parameter(base[10:]),
            "gradient is the weight": torch.nn.Parameter(torch.randn(100_000)),
        }[how]
        optimizer = build([first, second, alone])
        for _ in range(3):
            give_gradients([first, second, alone])
            if how == "gradient is the weight":
                second.grad = base
            optimizer.step()
        return optimizer, [first, second, alone]

    with pytest.warns(co.FallbackWarning, match="share memory") as caught:
        optimizer, actual = run(lambda params: co.compile_step(co.AdamW(params, lr=0.1)))
    torch.testing.assert_close(actual, run(lambda params: torch.optim.AdamW(params, lr=0.1))[1])
    assert sum(w.category is co.FallbackWarning for w in caught) == 1
    assert [bucket.tensors for bucket in co.explain(optimizer).buckets] == [1]


def test_autograd_notices_the_update():
    twins = Twins().step()
    loss = twins.params[0].square().sum()
    twins.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
