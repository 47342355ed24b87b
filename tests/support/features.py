"""Skips for what the installed torch lacks, each found by a probe."""

import functools

import pytest
import torch


def needs(feature):
    """A mark for a test of one of `compiled_optim._torch.features`."""
    return pytest.mark.skipif(not feature.present, reason=feature.why_missing or "")


@functools.cache
def inductor_writes_complex_tensors():
    try:
        torch.compile(lambda x: x.mul_(0.5) is None)(torch.ones(3, dtype=torch.complex64))
    except torch._dynamo.exc.BackendCompilerFailed:
        return False
    return True


def schedulers_take_a_1d_lr():
    try:
        torch.optim.lr_scheduler.CosineAnnealingLR(torch.optim.SGD([torch.ones(1)], torch.ones(1)), T_max=2)
    except RuntimeError:
        return False
    return True
