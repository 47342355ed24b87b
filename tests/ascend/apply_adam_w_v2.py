"""Stands in for `torch._fused_adamw_` on an NPU, where it calls CANN's ApplyAdamWV2 for each tensor."""

import torch

HALF = (torch.float16, torch.bfloat16)


def fused_adamw(tensors, steps, **hyperparameters):
    assert all(isinstance(value, float) for value in hyperparameters.values()), "these are attributes"
    lr, beta1, beta2, eps, decay = (
        torch.tensor(hyperparameters[name]) for name in ("lr", "beta1", "beta2", "eps", "weight_decay")
    )
    for param, grad, first, second, step in zip(*tensors, steps, strict=True):
        assert param.dtype == first.dtype == second.dtype
        assert grad.dtype == param.dtype or (param.dtype == torch.float32 and grad.dtype in HALF)
        assert step.dtype in (torch.float32, torch.int64) and step.device == param.device
        assert all(tensor.is_contiguous() for tensor in (param, grad, first, second))
        if param.is_meta:
            continue
        mean = beta1 * first.float() + (1 - beta1) * grad.float()
        square = beta2 * second.float() + (1 - beta2) * grad.float() ** 2
        root = (square / (1 - beta2**step)).sqrt()
        new = param.float() * (1 - lr * decay) - lr / (1 - beta1**step) * mean / (root + eps)
        for tensor, value in ((param, new), (first, mean), (second, square)):
            if tensor.dtype == torch.bfloat16:  # The op rounds ties away from zero.
                value = ((value.view(torch.int32) + 0x8000) & -0x10000).view(torch.float32)
            tensor.copy_(value)
