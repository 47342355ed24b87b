"""Coefficients that Python's floats work out are those of torch's ops."""

import itertools
import math

import pytest
import torch

from compiled_optim.passes.build import build_kernel
from compiled_optim.passes.pipeline import ASCEND_KERNEL_PASSES
from compiled_optim.step.begin import begin
from compiled_optim.step.scaling import GradScaling
from compiled_optim.targets import coefficients
from compiled_optim.targets.float_prologue import on_floats
from tests.support.configurations import EVERY_RULE, build, label
from tests.support.twins import give_gradients, parameters

EXTREMES = (0.0, -0.0, 1.0, -1.0, 1e-320, 1e300, 7.0, math.inf, -math.inf, math.nan)


@pytest.mark.parametrize(("name", "options"), EVERY_RULE, ids=label)
def test_each_scalar_at_each_extreme(name, options, monkeypatch):
    give_gradients(params := parameters([(5,)]))
    step = begin(optimizer := build(name, params, "eager", **options))
    (bucket,) = step.plan(GradScaling(), step.stepper.executor(optimizer)).buckets
    kernel, (usual,) = build_kernel(bucket.key, ASCEND_KERNEL_PASSES), bucket.scalar_sets
    rows = [(*usual[:i], v, *usual[i + 1 :]) for i, v in itertools.product(range(len(usual)), EXTREMES)]
    if name == "AdamW":  # Some prologues have other ops, and are left to torch.
        assert on_floats(kernel.prologue, [[usual[index] for index in kernel.scalars]]) is not None

    def tables():
        return torch.cat([coefficients.coefficient_table(kernel, [row], params[0].device) for row in rows])

    ours = tables()
    monkeypatch.setattr(coefficients, "on_floats", lambda *_: None)
    torch.testing.assert_close(ours, tables(), rtol=0, atol=0, equal_nan=True)
