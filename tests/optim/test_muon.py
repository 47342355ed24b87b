import pytest
import torch

import compiled_optim as co
from compiled_optim._torch.features import MUON
from compiled_optim.rules import newton_schulz
from compiled_optim.step import stages
from tests.support.features import needs
from tests.support.twins import clones, parameters, snapshot, through_a_file, train


def iterated(matrix):
    """The paper's iteration, in fp64."""
    x = matrix.double() / matrix.double().norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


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


@pytest.mark.parametrize("shape", [(400, 410), (400, 900), (900, 400)])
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
    ],
)
def test_an_unfit_group_is_refused_and_not_added(group, message):
    optimizer = co.Muon([("weight", *parameters([(2, 2)]))])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [("bias", *parameters([(3,)]))], **group})
    assert len(optimizer.param_groups) == 1
