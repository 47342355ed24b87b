import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR

from tests.support.configurations import EVERY_RULE, label
from tests.support.twins import Twins, give_gradients, parameters

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(("name", "options"), EVERY_RULE, ids=label)
def test_equal_to_torch(name, options):
    twins = Twins(name, parameters(device="cuda"), target="auto", **options)
    twins.schedule(OneCycleLR, max_lr=0.1, total_steps=101, cycle_momentum=bool(options)).step(100).check()
    assert {bucket.target for bucket in twins.report.buckets} == {"inductor"}


@pytest.mark.parametrize("fused", [None, True])
def test_few_launches_and_no_read_back(fused):
    twins = Twins(
        params=parameters([(n + 100,) for n in range(64)], device="cuda"), target="auto", fused=fused
    )
    give_gradients(twins.step(2).params)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            twins.optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert 0 < sum(event.name.startswith("triton") for event in profile.events()) <= 16
