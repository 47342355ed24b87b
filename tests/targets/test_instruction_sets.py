"""The `cpu` target gives the same bits whichever registers it uses."""

import os
import platform

import pytest
import torch

import compiled_optim as co
from compiled_optim.targets.cpu import target as cpu
from tests.support.configurations import FORMATS, build
from tests.support.twins import parameters, snapshot

NARROWER = {"avx2": "-mno-avx512f", "portable": "-mno-avx"}


def results():
    every_16_bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    found = []
    for dtype in (torch.float16, torch.bfloat16):
        param = torch.nn.Parameter(every_16_bits.view(dtype).clone())
        param.grad = param.detach().roll(1)
        co.compile_step(torch.optim.SGD([param], lr=0.3), strict=True).step()
        found.append(param)
    for dtype, options in (
        FORMATS["8_bytes"],
        FORMATS["fp16_stochastic"],
        (torch.float64, {"amsgrad": True}),
    ):
        torch.manual_seed(0)
        params = parameters([(1003,), (5,)], dtype)
        optimizer = build("AdamW", params, "cpu", **options)
        for _ in range(3):
            for param in params:
                param.grad = torch.randn_like(param) * torch.logspace(-8, 0, len(param)).to(dtype)
            params[0].grad[0] = float("nan")
            optimizer.step()
        found.append(snapshot(optimizer))
    grads = [
        torch.randn(1003).to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    ]
    norm = cpu.native_norm(grads)
    assert norm == pytest.approx(torch.cat([grad.double() for grad in grads]).norm().item(), rel=1e-12)
    return found


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
@pytest.mark.parametrize("registers", NARROWER)
def test_narrower_registers(registers, monkeypatch):
    expected = results()
    monkeypatch.setenv("CXX", f"{os.environ.get('CXX', 'g++')} {NARROWER[registers]}")
    monkeypatch.setattr(cpu, "PROGRAMS", {})
    monkeypatch.setattr(cpu, "_functions", {})
    monkeypatch.setattr(cpu, "_sum_squares", cpu._sum_squares.__wrapped__)
    torch.testing.assert_close(results(), expected, rtol=0, atol=0, equal_nan=True)
