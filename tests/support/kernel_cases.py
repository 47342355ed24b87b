"""Steps on the `cpu` target that between them use every load, store and root of its kernels."""

import torch

import compiled_optim as co
from compiled_optim.ir.ops import FLOATS
from tests.support.configurations import FORMATS, build
from tests.support.twins import parameters, snapshot


def run_every_load_and_store():
    every_16_bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    found = []
    for dtype in (torch.float16, torch.bfloat16):
        param = torch.nn.Parameter(every_16_bits.view(dtype).clone())
        param.grad = param.detach().roll(1)
        co.compile_step(torch.optim.SGD([param], lr=0.3), strict=True).step()
        found.append(param)
    formats = [FORMATS[name] for name in ("8_bytes", "fp16_stochastic", "remainder", "stochastic")]
    formats.append((torch.bfloat16, {"master_weights": "remainder", "state_dtype": "int8"}))
    for dtype, options in (*formats, (torch.float64, {"amsgrad": True})):
        torch.manual_seed(0)
        params = parameters([(1003,), (5,)], dtype)
        optimizer = build("AdamW", params, "cpu", **options)
        for _ in range(3):
            for param in params:
                param.grad = torch.randn_like(param) * torch.logspace(-8, 0, len(param)).to(dtype)
            params[0].grad[0] = float("nan")
            optimizer.step()
        found.append(snapshot(optimizer))
    return found


def gradients_of_every_dtype():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(10_003, dtype=torch.float64, generator=generator).to(dtype) for dtype in FLOATS]
