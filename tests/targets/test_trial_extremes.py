"""What the first-use check lets a device do with extreme values, and what it does not."""

import contextlib
import math

import pytest
import torch

import compiled_optim as co
from compiled_optim.ir.kernel import KernelKey
from compiled_optim.ir.stages import any_vector
from compiled_optim.passes.kernel.split_stages import split_stages
from compiled_optim.targets import eager, inductor, trial
from compiled_optim.targets.base import Launch, MismatchError
from compiled_optim.targets.trial import NPU_OUTLIERS, Trial
from tests.support.twins import Twins

TINY, LARGEST = torch.finfo().tiny, torch.finfo().max


def is_subnormal(x):
    return (x != 0) & (x.abs() < TINY)


def update(root=torch.sqrt, read=lambda x: x, square=torch.square):
    def formula(weight, grad, second):
        second.copy_(read(second) * 0.5 + square(read(grad)) * 0.5)
        weight.copy_(read(weight) - read(grad) / (root(second) + 0.25) - read(grad).sign())

    return formula


KEY = KernelKey(update(), 0, (torch.float32,) * 3, (0, 2))


def passes(formula, outliers):
    def bind(bucket):
        return lambda: [formula(*row) for row in bucket.rows]

    try:
        Trial(formula, torch.device("cpu"), "it", outliers).check(KEY, bind)
    except MismatchError:
        return False
    return True


def root_that_gives(value, where):
    return update(root=lambda x: torch.where(where(x), value, x.sqrt()))


# Each with whether it passes as IEEE's code, and as an NPU's.
DEVICES = {
    "exact": (update(), True, True),
    "flushes subnormals": (update(read=lambda x: torch.where(is_subnormal(x), 0.0, x)), True, True),
    "divides for its root": (update(root=lambda x: 1 / x.rsqrt()), True, True),
    "saturates": (update(read=torch.nan_to_num, square=lambda x: (x * x).clamp(max=LARGEST)), False, True),
    "NaN from inf": (root_that_gives(math.nan, torch.isinf), False, True),
    "hides NaN": (update(read=lambda x: torch.where(x.isnan(), 0.0, x)), False, True),
    "NaN from a subnormal": (root_that_gives(math.nan, is_subnormal), False, False),
    "NaN from zero": (root_that_gives(math.nan, lambda x: x == 0), False, False),
    "wrong for huge values": (root_that_gives(1e10, lambda x: (x > 1e20) & (x < LARGEST)), False, False),
    "spreads NaN": (update(root=lambda x: x.sqrt() + x.roll(1) * 0), False, False),
}


@pytest.mark.parametrize("device", DEVICES)
def test_verdicts(device):
    formula, *expected = DEVICES[device]
    found = []
    for outliers in (0.0, NPU_OUTLIERS):
        trial.verdicts.pop((formula, torch.device("cpu")), None)
        found.append(passes(formula, outliers))
    assert found == expected


@pytest.mark.parametrize("is_faulty", [False, True])
def test_inductors_code_for_a_device_is_checked(is_faulty, monkeypatch):
    """Eager ops stand in for that code. The faulty ones make NaN of a subnormal second moment."""

    def launch(self, bucket):
        def run():
            for weight, _, _, second in bucket.rows if is_faulty else ():
                weight.masked_fill_(is_subnormal(second), math.nan)
            eager.prepare(bucket).run()

        return Launch(run)

    monkeypatch.setattr(trial, "verdicts", {})
    monkeypatch.setattr(inductor, "_UNCHECKED", ())
    monkeypatch.setattr(inductor.InductorTarget, "_launch", launch)
    twins = Twins(target="inductor", strict=False)
    if is_faulty:
        with pytest.warns(co.FallbackWarning, match="inductor kernel.*at zeros, subnormals"):
            twins.step()
    assert twins.step().check().report.buckets[0].target == ("eager" if is_faulty else "inductor")


@pytest.mark.parametrize(("terms", "is_noticed"), [(torch.square, True), (torch.neg, False)])
def test_only_a_sum_that_cancels_widens_the_bound(terms, is_noticed):
    def formula(weight, grad):
        weight.copy_(weight + terms(grad).mean())

    def bind(bucket):
        return lambda: (eager.prepare(bucket).run(), torch._foreach_mul_(bucket.columns[0], 1 + 1e-4))

    key = KernelKey(formula, 0, (torch.float32,) * 2, (0,), stand_in=any_vector)
    with pytest.raises(MismatchError) if is_noticed else contextlib.nullcontext():
        Trial(formula, torch.device("cpu"), "it").check(split_stages(key, (1,)).runs[0].key, bind)
