"""Inductor's CPU code rounds 16-bit values where eager torch does, on every release."""

import pytest
import torch


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_kahan_summation_keeps_what_rounding_lost(dtype):
    def program(weight, update):
        total = weight + update
        return (update + (weight - total)).flip(0)  # With the flip it is no update, and goes to Inductor.

    weight, update = torch.randn(2, 100).to(dtype)
    expected = program(weight, update)
    assert expected.any()
    assert torch.equal(torch.compile(program, backend="compiled_optim")(weight, update), expected)
