import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import compiled_optim as co
from compiled_optim.storage import blocks
from compiled_optim.storage.noise import LINEAR_BITS
from tests.support.twins import parameters, through_a_file, train


def adamw(param, state_dtype, **options):
    return co.compile_step(co.AdamW([param], weight_decay=0, state_dtype=state_dtype, **options), strict=True)


@given(st.lists(st.floats(width=32), min_size=1, max_size=70), st.booleans())
def test_stored_values_are_near_and_stay_as_they_are(values, signed):
    values = torch.tensor(values) if signed else torch.tensor(values).abs()
    stored = blocks.encode(values, signed, None)
    decoded = blocks.decode(*stored, signed)
    torch.testing.assert_close(blocks.encode(decoded, signed, None)[0], stored[0], rtol=0, atol=0)
    torch.testing.assert_close(decoded.bfloat16().float(), decoded, rtol=0, atol=0, equal_nan=True)
    usable = values.abs() < 2.0**127
    assert torch.equal(decoded.isnan() if signed else decoded.isinf(), ~usable)
    floor = max(values[usable].abs().max().item() if usable.any() else 0, 1e-25) * 2.0 ** (
        -15 if signed else -31
    )
    torch.testing.assert_close(decoded[usable], values[usable], rtol=1 / 16, atol=floor)
    assert signed or torch.equal(decoded[usable] > 0, values[usable] > 0)


@pytest.mark.parametrize(("value", "signed"), [(1.0, True), (-1.3, True), (1.999, False), (3e-20, False)])
def test_over_all_noise_rounding_has_the_right_mean_and_only_two_results(value, signed):
    noise = torch.arange(2**LINEAR_BITS, dtype=torch.int32)
    values = torch.full(noise.shape, value)
    rounded = blocks.decode(*blocks.encode(values, signed, noise), signed)
    assert len(rounded.unique()) <= 2
    assert rounded.double().mean().item() == pytest.approx(values[0].item(), rel=1e-9, abs=0)


def test_rows_with_tiny_gradients_move_as_far_as_in_fp32():
    moves, sizes = [], torch.logspace(0, -6, 4).unsqueeze(1)
    for dtype in ("int8", None):
        torch.manual_seed(0)
        optimizer = adamw(param := torch.zeros(4, 768, requires_grad=True), dtype, eps=1e-12)
        for _ in range(400):
            param.grad = (torch.randn(4, 768) + 0.5) * sizes
            optimizer.step()
        moves.append(param.mean(1))
    torch.testing.assert_close(*moves, rtol=0.05, atol=0)


def test_a_rare_tokens_row_comes_to_rest():
    optimizer, rows = adamw(param := torch.zeros(2, 64, requires_grad=True), "int8"), []
    for step in range(1000):
        param.grad = torch.randn(2, 64) * torch.tensor([[1.0], [1e-3 * (step == 0)]])
        optimizer.step()
        rows.append(param[1].detach().clone())
    assert (rows[-1] - rows[150]).abs().max() < 1e-4 * rows[150].abs().min()


def test_bytes_per_parameter():
    (param,) = parameters([(100, 768)], torch.bfloat16)
    state = train(adamw(param, torch.int8, stochastic_rounding=True), range(1)).state[param]
    assert sum(t.nbytes for t in (param, param.grad, *state.values())) / param.numel() < 6.2


def test_one_nan_harms_no_neighbour():
    (param,) = parameters([(64,)])
    optimizer = train(adamw(param, "int8"), range(2))
    param.grad[3], param.grad[40] = math.nan, 1e30
    optimizer.step()
    before = param.detach().clone()
    train(optimizer, range(1))
    assert param.isnan().sum() == 1 and 1e-4 < (param - before).abs()[32:].median() < 2e-3


def test_a_checkpoint_has_true_values_that_torch_loads():
    (param,) = parameters([(5, 9)])
    ours, theirs = train(adamw(param, "int8"), range(1)), torch.optim.AdamW([param])
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    assert list(theirs.state[param]) == ["step", "exp_avg", "exp_avg_sq"]
    torch.testing.assert_close(theirs.state[param]["exp_avg"], param.grad / 10, rtol=1 / 8, atol=0)


def test_bytes_without_their_offsets_are_refused():
    (param,) = parameters([(40,)])
    optimizer = train(adamw(param, "int8"), range(1))
    optimizer.state[param]["exp_avg_offsets"] = torch.zeros(1, dtype=torch.int16)
    with pytest.raises(RuntimeError, match="'exp_avg_offsets' is missing or does not fit"):
        optimizer.step()
