"""Shards that lie on the host while their mesh is an accelerator's, as under FSDP2's CPU offload."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.overrides import TorchFunctionMode

import compiled_optim as co
from tests.distributed.ranks import on_two_ranks
from tests.distributed.test_stages import LAYOUTS, pair
from tests.distributed.training import FP8, STORAGE, assert_equal
from tests.support.slow import slowly

ACCELERATOR = torch.device("xpu")


def offloaded(shard):
    """The meta device stands in for the accelerator."""
    on_mesh = DTensor.from_local(shard, DeviceMesh.from_group(dist.group.WORLD, "meta"), [Shard(0)])
    assert on_mesh.to_local().is_meta
    return DTensor(shard, on_mesh._spec, requires_grad=False)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (co.AdamW, {"state_dtype": "int8"}),
        slowly(co.AdamW, {"state_dtype": FP8}),
        slowly(*STORAGE["fused_scaled"]),
    ],
    ids=["int8", "fp8", "fp16 master"],
)
@on_two_ranks
def test_state_stays_with_its_shard(cls, options):
    start, grad, results = torch.randn(4, 8).bfloat16(), torch.randn(4, 8).bfloat16(), []
    for wrap in (offloaded, lambda shard: shard):
        param = torch.nn.Parameter(wrap(start.clone()))
        param.grad = wrap(grad)
        (optimizer := cls([param], lr=0.1, **options)).step()
        (resumed := cls([param], lr=0.1, **options)).load_state_dict(optimizer.state_dict())
        resumed.step()
        results.append(param.to_local() if isinstance(param, DTensor) else param)
    assert_equal(results[:1], results[1:])


class OnlyTheAccelerator(TorchFunctionMode):
    """Stands in for an accelerator and for NCCL: collectives take only memory that was moved there."""

    def __init__(self):
        super().__init__()
        self.there, self.collectives = [], 0

    def holds(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return any(known.untyped_storage().data_ptr() == address for known in self.there)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and args[1:] and args[1] is ACCELERATOR:
            self.there.append(args[0].clone())
            return self.there[-1]
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.new_empty and self.holds(args[0]):
            self.there.append(result)
        return result

    def checking(self, collective):
        def checked(*args, **kwargs):
            self.collectives += 1
            assert all(self.holds(value) for value in args if isinstance(value, torch.Tensor))
            return collective(*args, **kwargs)

        return checked


@pytest.mark.parametrize(
    ("case", "layout"), [("lamb", "uneven"), slowly("muon", "uneven"), slowly("muon", "plain")]
)
@on_two_ranks
def test_collectives_go_through_the_accelerator(case, layout):
    more = {"process_group": dist.group.WORLD} if layout == "plain" else {}
    (ours, _, step), device = pair(case, [LAYOUTS[layout]] * 3, **more), OnlyTheAccelerator()
    step()
    plain_step = ours.step

    def offloaded_step():
        with contextlib.ExitStack() as patches:
            for name in ("all_reduce", "all_gather", "all_to_all_single"):
                patches.enter_context(mock.patch.object(dist, name, device.checking(getattr(dist, name))))
            patches.enter_context(mock.patch.object(dist, "get_backend", lambda group: "nccl"))
            accelerator = {"is_available": lambda: True, "current_accelerator": lambda: ACCELERATOR}
            patches.enter_context(mock.patch.multiple(torch.accelerator, **accelerator))
            # The ranks agree on their gradients, and that exchange would make a tensor on the device.
            patches.enter_context(mock.patch("compiled_optim.frontends.peers.stand_ins", lambda *_: {}))
            with device:
                plain_step()

    ours.step = offloaded_step
    step()
    assert device.collectives
