"""Every kind of kernel, compiled for GPUs that are not here, with the options that a launch would use."""

import itertools
import re

import pytest
import torch

import compiled_optim as co
from tests.support.configurations import EVERY_RULE, FORMATS
from tests.support.slow import slow, slow_if
from tests.support.torch_ops import TorchOps
from tests.support.twins import give_gradients, parameters
from tests.targets.triton.driver import GPUS, stand_in
from tests.targets.triton.instructions import compiled_kernels, disassembled, loops, per_element
from tests.targets.triton.workers import compiled

KINDS = {
    **{f"{name}-{index}": (name, torch.float32, own) for index, (name, own) in enumerate(EVERY_RULE)},
    **{storage: ("AdamW", *FORMATS[storage]) for storage in FORMATS},
    "fp64": ("AdamW", torch.float64, {}),
}


def assembly(monkeypatch, gpu, *step):
    kernels = compiled_kernels(monkeypatch, gpu, *step)
    return {name: kernel.asm["amdgcn" if gpu == "gfx942" else "ptx"] for name, kernel in kernels.items()}


def _kinds_on_gpus():
    """By default each kind meets one GPU, in turn. The turns give fp8 to sm_80, which has no such type."""
    first = list(KINDS).index("8_bytes")
    for (index, kind), (turn, gpu) in itertools.product(enumerate(KINDS), enumerate(GPUS)):
        yield slow_if((index - first) % len(GPUS) != turn, kind, gpu)


@pytest.mark.parametrize(("kind", "gpu"), list(_kinds_on_gpus()))
@compiled
def test_code(kind, gpu, monkeypatch):
    name, dtype, options = KINDS[kind]
    code = assembly(monkeypatch, gpu, name, dtype, options)
    body = code.get("body") or code["body1"]  # Scaled state takes two stages.
    if gpu == "gfx942":
        assert re.search("(global|buffer)_load_dwordx4", body) and re.search(
            "(global|buffer)_store_dwordx4", body
        )
        assert re.search(r"private_segment_fixed_size: +0\n", body), "registers are spilled"
        assert (dtype == torch.float64) == bool(re.search(r"\bv_\w+_f64", body))
        return
    wide = r"(v4\.b32|v2\.b64)"
    assert re.search(rf"ld\.global\.{wide}", body) and re.search(rf"st\.global\.{wide}", body)
    assert (dtype == torch.float64) == (".f64" in body)
    for text in (body, code.get("body0", "")):
        assert not re.findall(r"div\.full|\.approx|\.ftz|fma\.|e4m3|\.local", text)
    # Without a rounding mode, ptxas may contract them.
    assert not re.findall(r"\b(?:add|sub|mul)\.f(?:32|64)", body)
    if name == "AdamW" and dtype != torch.float64:
        assert "div.rn.f32" in body and "sqrt.rn.f32" in body


@pytest.mark.parametrize("gpu", GPUS)
@compiled
def test_the_norm(gpu, monkeypatch):
    code = assembly(monkeypatch, gpu, "SGD", torch.float32, {}, 1.0)
    assert set(code) == {"body0", "prologue2", "prologue", "body"}
    assert re.search(r"(global|buffer)_load_dwordx4|ld\.global\.v4\.b32", code["body0"])
    assert not re.search(r"\batom\.|global_atomic", code["body0"] + code["prologue2"]), (
        "the order must be fixed"
    )


@pytest.mark.parametrize("dtype", [torch.float32, slow_if(True, torch.bfloat16)], ids=str)
@compiled
def test_the_norm_takes_fp64_only_to_join_sums_or_to_walk_a_span_again(dtype, monkeypatch):
    code, _ = disassembled(compiled_kernels(monkeypatch, "sm_90", "SGD", dtype, {}, 1.0)["body0"])
    whole, part, again = ({code[place].op for place in loop} for loop in loops(code))
    assert "LDG.E.128" in whole and "FFMA" in whole & part and "DADD" in again
    assert not [op for op in whole | part if re.search("^D(ADD|MUL|FMA)|F64", op)]


@slow
@compiled
def test_instructions_per_element_with_int8_state(monkeypatch):
    body = compiled_kernels(monkeypatch, "sm_90", *KINDS["stochastic_int8"])["body"]
    assert per_element(body)[0].total() < 110
    assert body.metadata.shared == 0, "values move between threads through shared memory"


_WIDE_LOAD = r"(global|buffer)_load_dwordx4|ld\.global\.v4\.b32"


@pytest.mark.parametrize(
    ("name", "gpu"),
    [
        slow_if(n > 0 if name == "Adafactor" else n == 0, name, gpu)
        for name in ("Lamb", "Adafactor")
        for n, gpu in enumerate(GPUS)
    ],
)
@compiled
def test_stages_load_128_bits_and_add_in_a_fixed_order(name, gpu, monkeypatch):
    code = assembly(
        monkeypatch, gpu, name, torch.float32, {"weight_decay": 0.1} if name == "Lamb" else {}, None, (4, 8)
    )
    bodies = [text for function, text in code.items() if function.startswith("body")]
    assert len(bodies) == (2 if name == "Lamb" else 8)
    assert all(re.search(_WIDE_LOAD, text) and not re.search(r"\.f64|\bv_\w+_f64", text) for text in bodies)
    assert not re.search(r"\batom\.|global_atomic", "".join(code.values()))


@compiled
def test_stages_take_two_launches_each_for_all_shapes_and_no_torch_op(monkeypatch):
    driver = stand_in(monkeypatch, next(iter(GPUS)))
    give_gradients(
        params := parameters([shape for n in range(1, 11) for shape in ((n,), (5, n), (n, 2, 3, 3))])
    )
    optimizer = co.compile_step(co.Lamb(params, weight_decay=0.1, fused=True), "triton", strict=True)
    for _ in range(3):
        assert driver.launches(optimizer.step) == ["prologue0", "body0", "prologue1", "body1"]
    with TorchOps() as ops:
        optimizer.step()
    assert ops.names == []
