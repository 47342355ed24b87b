"""The `cpu` target gives the same bits whichever registers it uses."""

import platform

import pytest
import torch

import compiled_optim as co
from compiled_optim.step.execute import Executor
from compiled_optim.targets.cpu import target as cpu
from compiled_optim.targets.cpu.build import load_library
from tests.support.kernel_cases import gradients_of_every_dtype, run_every_load_and_store


def results():
    grads = gradients_of_every_dtype()
    norm = Executor("cpu", strict=True).norm(grads, 2).item()
    assert norm == pytest.approx(torch.cat([grad.double() for grad in grads]).norm().item(), rel=1e-12)
    return run_every_load_and_store(), norm


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the settings are x86's")
@pytest.mark.parametrize(("capability", "absent"), [("avx2", "__AVX512F__"), ("default", "__SSE3__")])
def test_narrower_registers(capability, absent, monkeypatch):
    expected = results()
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", capability)
    monkeypatch.setattr(cpu, "PROGRAMS", {})
    monkeypatch.setattr(cpu, "_functions", {})
    monkeypatch.setattr(cpu, "STAGE_PROGRAMS", {})
    load_library(f"#ifdef {absent}\n#error the setting was ignored\n#endif\n")
    torch.testing.assert_close(results(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("with_nans", [False, True])
def test_bf16_is_rounded_as_torch_rounds(with_nans):
    """Every value, less a step that leaves ties and near ties. A NaN sends its neighbours another way."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    grad = torch.cat([values * share for share in (2**-9, 2**-8, -(2**-8), 3 * 2**-8, 0.0039, -0.004)])
    param = values.repeat(6)
    if with_nans:
        grad[::13] = float("nan")
    param.grad, expected = grad, (param.float() - grad.float()).bfloat16()
    co.compile_step(torch.optim.SGD([param], lr=1.0), "cpu", strict=True).step()
    assert torch.equal(
        param.view(torch.int16), torch.where(expected.isnan(), 0x7FC0, expected.view(torch.int16))
    )


@pytest.mark.parametrize("options", [{"master_weights": "remainder"}, {"stochastic_rounding": True}], ids=str)
def test_a_nan_in_either_vector_of_a_pair_is_stored_as_torchs(options):
    """Cutting off its lower half would keep the payload."""
    start, grad = torch.randn(2, 200).bfloat16()
    grad.view(torch.int16)[places := [0, 33, 70, 199]] = 0x7FFF
    results = []
    for target in ("cpu", "eager"):
        param = start.clone().requires_grad_()
        param.grad = grad
        optimizer = co.compile_step(co.SGD([param], momentum=0.9, state_dtype="bfloat16", **options), target)
        optimizer.step()
        results.append(param.detach())
    assert results[0].isnan().nonzero().flatten().tolist() == places
    assert torch.equal(*(result.view(torch.int16) for result in results))
