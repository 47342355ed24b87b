"""A few steps over awkward tensors, on any target and device."""

import math

import torch

import compiled_optim as co
from compiled_optim.state import scalars
from compiled_optim.targets.triton.source import BLOCK
from tests.support.configurations import FP8


def trained(target, name, dtype=torch.float32, max_norm=None, scaled=False, steps=3, device="cpu", **options):
    """The weights and state after some steps. In the second a gradient is missing, or overflows."""
    torch.manual_seed(0)
    # A whole block with a tail, a misaligned view, an empty tensor and a 0-d one.
    values = [torch.randn(shape).to(device, dtype) for shape in ((BLOCK + 3,), (40,), (0, 3), ())]
    params = [torch.nn.Parameter(own[1:] if index == 1 else own) for index, own in enumerate(values)]
    optimizer = co.compile_step(getattr(co, name)(params, **{"lr": 0.01, **options}), target, max_norm, True)
    scaler = co.GradScaler(device, init_scale=4.0, enabled=scaled)
    for step in range(steps):
        scaler.scale(torch.ones((), device=device))
        for param in params:
            param.grad = torch.randn(param.shape).to(param)
        if step == 1 and scaled:
            params[0].grad[-1] = math.inf
        elif step == 1:
            params[1].grad = None
        scaler.step(optimizer)
        scaler.update()
    assert {bucket.target for bucket in co.explain(optimizer).buckets} == {target}
    state = [{key: _bits(value) for key, value in optimizer.state[p].items()} for p in params]
    groups = [group.get("step", 0) for group in optimizer.param_groups]
    return params, state, groups, getattr(optimizer, "grad_norm", 0), scaler.get_scale()


def keep_scalars_in_tensors(monkeypatch):
    """As on a GPU, the host does not read a scalar that is in a tensor."""
    monkeypatch.setattr(scalars, "as_scalar", lambda _, v: v if isinstance(v, torch.Tensor) else float(v))


def _bits(tensor):
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor
