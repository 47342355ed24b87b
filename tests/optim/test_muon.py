from collections import UserList
from unittest import mock

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import compiled_optim as co
from compiled_optim._torch.features import MUON
from compiled_optim.rules import newton_schulz
from compiled_optim.step import stages
from tests.support.configurations import FORMATS
from tests.support.features import needs
from tests.support.plain_muon import POLAR_EXPRESS, QUINTIC, PlainNorMuon, iterated
from tests.support.slow import slow_if, slowly
from tests.support.twins import (
    assert_unchanged,
    clones,
    give_gradients,
    parameters,
    snapshot,
    through_a_file,
    train,
)
from tests.support.ways_in import WAYS, enter


def first_update(cls, grad, **options):
    param = torch.zeros_like(grad, requires_grad=True)
    param.grad = grad
    cls([param], lr=1.0, **options).step()
    return -param.detach().double()


@needs(MUON)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(48, 48), (32, 128), (160, 40)])
@pytest.mark.parametrize("condition", [1, 1e3, 1e6, 1e60])
def test_no_farther_from_fp64_than_torchs(condition, shape, dtype, multiply_in):
    multiply_in(dtype)
    left, values, right = torch.linalg.svd(torch.randn(shape, dtype=torch.float64), full_matrices=False)
    grad = (left * values * condition ** -torch.linspace(0, 1, len(values)).double() @ right).float()
    exact = iterated(grad) * max(1, shape[0] / shape[1]) ** 0.5
    ours, torchs = ((first_update(cls, grad) - exact).norm() for cls in (co.Muon, torch.optim.Muon))
    assert ours <= torchs


@pytest.mark.parametrize("shape", [(400, 410), (400, 900), (900, 400), slowly((800, 810))])
def test_symmetric_products_in_strips(shape):
    grad = torch.randn(shape, dtype=torch.float64)
    update = first_update(co.Muon, grad, adjust_lr_fn="match_rms_adamw")
    torch.testing.assert_close(update, iterated(grad) * 0.2 * max(shape) ** 0.5)


def test_a_stack_goes_in_pieces(monkeypatch):
    monkeypatch.setattr(newton_schulz, "_CPU_PIECE", 80)
    experts = torch.randn(5, 4, 9).double()
    torch.testing.assert_close(first_update(co.Muon, experts), torch.stack(list(map(iterated, experts))))


def test_convolutions_are_flattened_and_experts_are_not():
    experts, kernels = torch.randn(3, 4, 9).double(), torch.randn(4, 2, 3, 3).double()
    torch.testing.assert_close(first_update(co.Muon, experts), torch.stack(list(map(iterated, experts))))
    for grad, options in ((kernels, {}), (experts, {"flatten": True})):
        torch.testing.assert_close(
            first_update(co.Muon, grad, **options).flatten(1), iterated(grad.flatten(1))
        )


@needs(MUON)
@pytest.mark.parametrize("nesterov", [True, False])
def test_it_follows_torchs_and_their_checkpoints_cross(nesterov):
    start = parameters([(8, 12), (12, 8)])
    runs = [
        cls(clones(start), lr=0.1, momentum=0.5, nesterov=nesterov) for cls in (co.Muon, torch.optim.Muon)
    ]
    assert isinstance(runs[0], torch.optim.Muon)
    saved = [through_a_file(train(own, range(3)).state_dict()) for own in runs]
    torch.testing.assert_close(saved[0]["state"], saved[1]["state"])
    for own, checkpoint in zip(runs, saved[::-1], strict=True):
        own.load_state_dict(checkpoint)
    # torch's products are in bf16. The decay alone moves a weight by 6%.
    torch.testing.assert_close(*(snapshot(train(own, range(3, 6)))[0] for own in runs), rtol=0, atol=0.01)


def test_a_group_can_ask_for_adamw_and_resumes():
    def build(params):
        groups = [{"params": params[:1]}, {"params": params[1:], "algorithm": "adamw", "betas": (0.8, 0.9)}]
        return co.compile_step(co.Muon(groups, lr=0.05), strict=True)

    params = parameters([(4, 6), (5,), (3, 3)])
    reference = torch.optim.AdamW(expected := clones(params), 0.05, (0.8, 0.9), weight_decay=0.1)
    saved = through_a_file(train(build(params), range(2)).state_dict())
    (resumed := build(params)).load_state_dict(saved)
    train(resumed, range(2, 4)), train(reference, range(4))
    torch.testing.assert_close(params[1:], expected[1:])


def test_batches_are_bounded_and_layers_compile_nothing(monkeypatch):
    def iterate(x, *args):
        batches.append(len(x))
        return real(x, *args)

    expected = train(co.Muon(clones(params := parameters([(4, 20)] * 7))), range(2))
    train(co.Muon(parameters([(4, 20)]), fused=True), range(1))
    batches, real = [], newton_schulz._apply_rounds
    monkeypatch.setattr(newton_schulz, "_apply_rounds", iterate)
    monkeypatch.setattr(stages, "CPU_BATCH_ELEMENTS", 250)
    found = train(co.Muon(params, fused=True), range(2))
    torch.testing.assert_close(snapshot(found), snapshot(expected))
    assert set(batches) == {3, 1}
    assert co.explain(found).compilations == 0


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({}, r"parameter 0 \('bias'\) of group 1 has shape \(3,\).*adamw"),
        ({"algorithm": "sgd"}, "algorithm must"),
        ({"ns_coefficients": "polar"}, "polar_express"),
        ({"ns_coefficients": [(1, 2, 3), (1, 2)]}, "3 for each round"),
        ({"ns_coefficients": (1, 2, float("nan"))}, "must be 3 numbers"),
        ({"ns_coefficients": QUINTIC[:2], "ns_steps": 3}, "lists 2 rounds"),
        ({"ns_steps": 2.5}, "ns_steps must"),
        *(({"split": split}, "split must") for split in (0, True, [], [2, 0], 1.5, "qkv")),
        ({"num_heads": 4}, "Use split"),
    ],
)
def test_an_unfit_group_is_refused_and_not_added(group, message):
    optimizer = co.Muon([("weight", *parameters([(2, 2)]))])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [("bias", *parameters([(3,)]))], **group})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("split", [4, [2, 3]], ids=str)
def test_a_split_that_does_not_fit_is_refused(split):
    with pytest.raises(ValueError, match="does not fit the 6 rows of parameter 0"):
        co.Muon([{"params": parameters([(6, 4)]), "split": split}])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({"split": split}, "does not fit the 6 rows") for split in (0, 4, [2, 3])),
        *(({"ns_coefficients": rounds}, "3 numbers") for rounds in ("abc", (1, 2), [(1, 2)] * 3)),
        ({"adjust_lr_fn": "rms_norm"}, "rms_norm is not supported"),
    ],
)
@pytest.mark.parametrize("fused", [False, True])
def test_an_option_that_is_set_later_is_checked_before_a_write(change, message, fused):
    optimizer = train(co.Muon(parameters([(6, 4)]), fused=fused), range(1))
    before = snapshot(optimizer)
    with mock.patch.dict(optimizer.param_groups[0], change), pytest.raises(ValueError, match=message):
        optimizer.step()
    assert_unchanged(optimizer, before)


GAINS = {
    None: lambda rows, columns: max(1, rows / columns) ** 0.5,
    "spectral_unclamped": lambda rows, columns: (rows / columns) ** 0.5,
    "match_rms_adamw": lambda rows, columns: 0.2 * max(rows, columns) ** 0.5,
}
SCHEDULES = [
    ({}, QUINTIC, 1.0),
    ({"ns_coefficients": "polar_express"}, POLAR_EXPRESS, 1.02),
    ({"ns_coefficients": "polar_express", "ns_steps": 3}, POLAR_EXPRESS[:3], 1.02),
    ({"ns_coefficients": (rounds := [*QUINTIC, *QUINTIC[:3], (2, -1.5, 0.5), (2, -1.5, 0.5)])}, rounds, 1.0),
]


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from([(1,), (5,), (20,), (2, 3, 3)]),
    st.sampled_from(list(GAINS)),
    st.sampled_from(SCHEDULES),
)
def test_each_block_is_a_matrix_with_these_rounds(sizes, are_equal, columns, adjust_lr_fn, schedule):
    options, rounds, margin = schedule
    sizes = sizes[:1] * len(sizes) if are_equal else sizes
    grad = torch.randn(sum(sizes), *columns, dtype=torch.float64)
    split = len(sizes) if are_equal else sizes
    found = first_update(co.Muon, grad, split=split, adjust_lr_fn=adjust_lr_fn, **options)
    blocks = grad.flatten(1).split(sizes)
    expected = [iterated(block, rounds, margin) * GAINS[adjust_lr_fn](*block.shape) for block in blocks]
    torch.testing.assert_close(found.flatten(1), torch.cat(expected))


@pytest.mark.parametrize("split", [2, [4, 2]], ids=str)
def test_each_expert_is_split(split):
    experts = torch.randn(3, 6, 5, dtype=torch.float64)
    expected = torch.stack([first_update(co.Muon, expert, split=split) for expert in experts])
    torch.testing.assert_close(first_update(co.Muon, experts, split=split), expected)


def test_more_rounds_of_polar_express_reach_the_polar_factor():
    left, _, right = torch.linalg.svd(grad := torch.randn(8, 20).double(), full_matrices=False)
    update = first_update(co.Muon, grad, ns_coefficients="polar_express", ns_steps=8)
    torch.testing.assert_close(update, left @ right)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rank", [1, 2, 32])
def test_rounding_does_not_make_steep_rounds_diverge(rank, dtype, multiply_in):
    """In fp32, rounds that multiply small values by 4^8 must not all use one Gram matrix."""
    multiply_in(dtype)
    grads = torch.randn(8, 32, rank) @ torch.randn(8, rank, 96)
    steep = [[(8.0, -21.0, 14.0), *[(4.0, -2.8, 0.5)] * 7]] if dtype == torch.float32 else []
    for rounds, most in (("polar_express", 1.3), *((rounds, 2.1) for rounds in steep)):
        update = first_update(co.Muon, grads, ns_coefficients=rounds)
        assert torch.linalg.matrix_norm(update, 2).max() < most


def test_values_from_a_config_file_work_and_are_saved():
    grad = torch.randn(6, 4)
    expected = first_update(co.Muon, grad, ns_coefficients=POLAR_EXPRESS[1:], split=(4, 2))
    for rounds in (
        numpy.array(POLAR_EXPRESS[1:]),
        UserList(UserList(map(str, r)) for r in POLAR_EXPRESS[1:]),
    ):
        options = {"ns_coefficients": rounds, "split": UserList([numpy.int64(4), "2"])}
        assert torch.equal(first_update(co.Muon, grad, **options), expected)
    saved = through_a_file(co.Muon(parameters([(6, 4)]), lr=1.0, **options).state_dict())
    (resumed := co.Muon([param := torch.zeros(6, 4, requires_grad=True)])).load_state_dict(saved)
    param.grad = grad
    resumed.step()
    assert torch.equal(-param.double(), expected)


@pytest.mark.parametrize(
    ("shape", "ours", "plain"),
    [
        ((8, 20), {}, {}),
        ((12, 5), {"cautious_weight_decay": True, "split": 3}, {"cautious": True, "sizes": 4}),
        ((12, 5), {"nesterov": True, "split": [8, 2, 2]}, {"nesterov": True, "sizes": [8, 2, 2]}),
        ((6, 2, 3, 3), {}, {}),
    ],
)
@pytest.mark.parametrize("target", ["eager", "cpu"])
def test_normuon_equals_dions_formula(shape, ours, plain, target):
    params = parameters([shape] * 2, torch.float64)
    expected = train(PlainNorMuon(clones(params), weight_decay=0.5, **plain), range(4))
    found = train(
        co.compile_step(co.NorMuon(params, weight_decay=0.5, **ours), target, strict=True), range(4)
    )
    torch.testing.assert_close(params, expected.param_groups[0]["params"])
    for state, plain_state in zip(found.state.values(), expected.state.values(), strict=True):
        torch.testing.assert_close(state["variance_neuron"].flatten(1), plain_state["variance_neuron"])


def test_normuon_takes_a_zero_gradient_and_refuses_other_checkpoints():
    assert not first_update(co.NorMuon, torch.zeros(4, 6)).any()
    params = parameters([(4, 6)], torch.float64)
    for other, key in ((co.Muon, "variance_neuron"), (PlainNorMuon, "momentum_buffer")):
        with pytest.raises(ValueError, match=f"{key}' is missing"):
            co.NorMuon(params).load_state_dict(train(other(params), range(1)).state_dict())


def test_muon_refuses_normuons_checkpoint():
    params = parameters([(4, 6)])
    saved, optimizer = train(co.NorMuon(params), range(1)).state_dict(), train(co.Muon(params), range(1))
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="does not fit Muon: it has NorMuon's state"):
        optimizer.load_state_dict(saved)
    assert_unchanged(optimizer, before)
    assert "muon_beta2" not in optimizer.param_groups[0]


EVERY_OPTION = {"lr": 0.1, "weight_decay": 0.5, "split": [4, 2, 2], "cautious_weight_decay": True}


def distance_from_plain(optimizer, step):
    """After three steps, relative to how far the plain loop has moved the weight."""
    (param,) = optimizer.param_groups[0]["params"]
    start = param.detach().double()
    plain = PlainNorMuon([twin := start.clone()], 0.1, 0.5, cautious=True, sizes=[4, 2, 2])
    for _ in range(3):
        give_gradients([param])
        twin.grad = param.grad.double()
        step(), plain.step()
    return (param - twin).norm() / (twin - start).norm()


@pytest.mark.parametrize(
    "way", [slow_if((WAYS[way].traces and way != "inside unknown") or way == "inductor", way) for way in WAYS]
)
def test_normuon_through_every_way_in(way, multiply_in):
    multiply_in(torch.float32)
    optimizer = co.NorMuon(parameters([(8, 32)]), **EVERY_OPTION, **WAYS[way].options)
    assert distance_from_plain(optimizer, enter(WAYS[way], optimizer)) < 1e-3


@pytest.mark.parametrize("form", [slow_if(form != "remainder", form) for form in FORMATS])
def test_normuon_in_every_storage_format(form, multiply_in):
    multiply_in(torch.float32)
    dtype, options = FORMATS[form]
    weight = (torch.randn(8, 32) / 64).to(dtype).requires_grad_()
    optimizer = co.compile_step(co.NorMuon([weight], **EVERY_OPTION, **options), strict=True)
    # The iteration magnifies what 8 bits lose of the momentum.
    is_8_bit = options.get("state_dtype", dtype).itemsize == 1
    assert distance_from_plain(optimizer, optimizer.step) < (0.15 if is_8_bit else 0.05)
    assert optimizer.state[weight]["variance_neuron"].shape == (8, 1)
