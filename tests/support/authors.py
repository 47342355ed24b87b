"""Prodigy and schedule-free AdamW beside their authors' packages."""

import contextlib

import prodigyopt
import schedulefree
import torch

import compiled_optim as co
from tests.support.twins import clones

AUTHORS = {"Prodigy": prodigyopt.Prodigy, "AdamWScheduleFree": schedulefree.AdamWScheduleFree}
# With these, a few steps move the weights, and Prodigy's `d` grows.
USUAL = {
    "Prodigy": {"d0": 0.01, "weight_decay": 0.1},
    "AdamWScheduleFree": {"lr": 0.05, "weight_decay": 0.1, "warmup_steps": 3},
}
GROUP_STATE = {
    "Prodigy": ("d", "d_max", "d_numerator", "k"),
    "AdamWScheduleFree": ("k", "lr_max", "weight_sum", "scheduled_lr"),
}


def ready(optimizer):
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def theirs(name, params, **options):
    with contextlib.redirect_stdout(None):  # prodigyopt prints its kind of decay.
        return ready(AUTHORS[name](params, **{**USUAL[name], **options}))


def ours(name, params, **options):
    return ready(getattr(co, name)(params, **{**USUAL[name], **options}))


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def descend(optimizer, steps, step=None, missing=()):
    """Steps on gradients that mostly agree, whatever the weights' dtype and device."""
    for index in steps:
        generator = torch.Generator().manual_seed(index)
        for place, param in enumerate(params_of(optimizer)):
            grad = (torch.randn(param.shape, generator=generator, device="cpu") + 1).bfloat16()
            param.grad = None if place in missing else grad.to(param)
        (step or optimizer.step)()
    return optimizer


def pair(name, params, keywords=(), **options):
    """Ours, with `keywords` too, and theirs on copies. Each has two groups."""

    def groups(params):
        return [{"params": params[:1]}, {"params": params[1:], "weight_decay": 0.0}]

    copies = clones([param.cpu() for param in params])
    return ours(name, groups(params), **options, **dict(keywords)), theirs(name, groups(copies), **options)


def assert_agree(optimizer, reference, tolerance=2e-5):
    close = {"rtol": tolerance, "atol": tolerance, "check_device": False}
    torch.testing.assert_close(params_of(optimizer), params_of(reference), **close)
    keys = GROUP_STATE[type(reference).__name__]
    numbers = [[[float(g[key]) for key in keys] for g in own.param_groups] for own in (optimizer, reference)]
    torch.testing.assert_close(*numbers, rtol=tolerance, atol=0)
