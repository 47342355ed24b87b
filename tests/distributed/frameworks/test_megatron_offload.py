"""The manual's recipe in Megatron's `HybridDeviceOptimizer`, against torch's fused AdamW there."""

from unittest import mock

import pytest
import torch

import compiled_optim as co
from tests.distributed.frameworks.on_cpu import start_megatrons_offload
from tests.distributed.frameworks.recipes import recipe
from tests.distributed.frameworks.test_megatron import FORMATS, MOMENT_ERROR, Run
from tests.distributed.ranks import on_two_ranks
from tests.distributed.training import assert_equal, assert_ran_on, assert_same_on_all_ranks


def host_class():
    start_megatrons_offload()
    # Without Transformer Engine, this is the device's optimizer, which a checkpoint names too.
    torch.serialization.add_safe_globals([torch.optim.AdamW])
    return recipe("HostAdamW").HostAdamW


class Offloaded(Run):
    def __init__(self, cls=None, overlap=True, fraction=1.0, seed=0):
        cls = cls or host_class()
        start_megatrons_offload()
        with mock.patch("megatron.core.optimizer.CPUAdam", cls):
            super().__init__(
                seed=seed,
                use_precision_aware_optimizer=True,
                optimizer_cpu_offload=True,
                optimizer_offload_fraction=fraction,
                overlap_cpu_optimizer_d2h_h2d=overlap,
                pin_cpu_grads=False,
            )

    def build(self, config):
        from megatron.core.optimizer import get_megatron_optimizer

        return get_megatron_optimizer(config, [self.model])

    def masters(self):
        return torch.cat([self.inner.param_to_inner_param[shard].detach() for shard in self.shards])

    def tensors(self):
        moments = [self.inner.state[shard][key] for shard in self.shards for key in ("exp_avg", "exp_avg_sq")]
        return [*self.net.parameters(), self.masters(), *moments]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("moments", "options"),
    [("fp32", {}), ("bf16", {}), ("bf16", {"overlap": False}), ("fp32", {"fraction": 0.5})],
    ids=str,
)
@on_two_ranks
def test_a_clipped_run_equals_torchs_and_resumes(moments, options, kind, tmp_path):
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[moments]
    with mock.patch.object(host_class(), "state_dtype", None if moments == "fp32" else "bfloat16"):
        unbroken, reference = Offloaded(**options), Offloaded(torch.optim.AdamW, **options)
        start = unbroken.masters()
        unbroken.train(range(3)).save(kind, tmp_path)
        unbroken.train(range(3, 6))
        resumed = Offloaded(seed=1, **options).load(kind, tmp_path).train(range(3, 6))
    expected = reference.train(range(6)).masters()
    assert (unbroken.masters() - expected).norm() < MOMENT_ERROR[moments] * (expected - start).norm()
    assert_same_on_all_ranks(unbroken.net.parameters())
    assert_equal(resumed.tensors(), unbroken.tensors())
    for optimizer in resumed.inner.cpu_optimizers:
        assert_ran_on(optimizer)
        assert co.explain(optimizer).compilations == 0
        assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {dtype}


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (co.AdamW, {"max_grad_norm": 1.0}, "all gradients, but Megatron"),
        (co.AdamW, {"cautious": True}, "whole weights, but Megatron"),
        (co.AdamW, {"state_dtype": "int8"}, "would not resume from state_dtype='int8'"),
    ],
)
@on_two_ranks
def test_what_would_go_wrong_is_refused(cls, options, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        Offloaded(lambda groups: cls(groups, **options)).train(range(1))
