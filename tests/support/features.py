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


def adagrad_makes_missing_state():
    optimizer = torch.optim.Adagrad([weight := torch.ones(1)])
    weight.grad, _ = torch.ones(1), optimizer.state.clear()
    try:
        optimizer.step()
    except KeyError:
        return False
    return True


@functools.cache
def dynamo_traces_an_instances_step():
    """Without this, a stock optimizer that `compile_step` has changed steps between graphs."""
    optimizer = torch.optim.SGD([torch.ones(1)])
    optimizer.step = lambda: torch.ones(1) + 1
    try:
        torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)()
    except torch._dynamo.exc.Unsupported:
        return False
    return True


def dynamo_groups_tensors():
    """Optimizers with a foreach form call torch's helper for it."""
    group = torch.utils._foreach_utils._group_tensors_by_device_and_dtype
    try:
        torch.compile(lambda x: x + len(group([[x]])), backend="eager", fullgraph=True)(torch.ones(1))
    except torch._dynamo.exc.Unsupported:
        return False
    return True


def inductor_runs():
    try:
        torch.compile(lambda x: x.view(-1))(torch.ones(1, 1))
    except torch._dynamo.exc.BackendCompilerFailed:
        return False
    return True
