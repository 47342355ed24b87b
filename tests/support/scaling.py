import torch
from torch.nn.utils import clip_grad_norm_


def scaled_step(twins, scaler, poison=None, max_norm=None, before_step=lambda: None):
    scale = scaler.scale(torch.ones(()))
    for param, expected in zip(twins.params, twins.expected, strict=True):
        expected.grad = torch.randn_like(param)
        param.grad = expected.grad * scale
    if poison is not None:
        twins.params[1].grad[-1] = poison
    before_step()
    scaler.step(twins.optimizer)
    scaler.update()
    if poison is None:
        if max_norm is not None:
            torch.testing.assert_close(twins.optimizer.grad_norm, clip_grad_norm_(twins.expected, max_norm))
        twins.reference.step()
