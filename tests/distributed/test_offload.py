"""Shards that lie on the host while their mesh is an accelerator's, as under FSDP2's CPU offload."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.overrides import TorchFunctionMode

import compiled_optim as co
from compiled_optim.frontends.compile_step import settings_of
from compiled_optim.state import spread
from tests.distributed.frameworks.recipes import recipe
from tests.distributed.ranks import on_two_ranks
from tests.distributed.test_checkpoint import load, save
from tests.distributed.test_stages import LAYOUTS, pair
from tests.distributed.training import (
    ADAM,
    FP8,
    STORAGE,
    assert_close,
    assert_equal,
    assert_ran_on,
    mesh,
    network,
    train,
    train_alone,
    whole,
)
from tests.support.slow import slowly

ACCELERATOR = torch.device("xpu")


def offloaded(shard):
    """The meta device stands in for the accelerator."""
    # torch 2.16 asks this for every op, and the meta device has no module that could answer.
    device_mesh._mesh_resources.num_devices_per_host = lambda device_type: 1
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

    def __init__(self, device=ACCELERATOR):
        super().__init__()
        self.device, self.there, self.collectives = device, [], 0

    def holds(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return any(known.untyped_storage().data_ptr() == address for known in self.there)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (
            function is torch.Tensor.to
            and args[1:]
            and isinstance(args[1], torch.device)
            and args[1] == self.device
        ):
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


@on_two_ranks
def test_the_gradient_norm_goes_through_the_meshs_device():
    param, device = torch.nn.Parameter(offloaded(torch.zeros(4, 8))), OnlyTheAccelerator(torch.device("meta"))
    param.grad = offloaded(torch.ones(4, 8))
    optimizer = co.SGD([param], lr=1.0, max_grad_norm=2.0, fused=True)
    with mock.patch.object(spread, "all_reduce", device.checking(spread.all_reduce)), device:
        optimizer.step()
    assert device.collectives
    assert_close([optimizer.grad_norm, param.to_local()], [torch.tensor(8.0), torch.full((4, 8), -0.25)])


def under_the_policy(seed=0, **options):
    """By the manual's recipe. Pinning needs an accelerator."""
    model, shard = network(seed=seed), recipe("CPUOffloadPolicy").shard
    return model, shard(model, [model[0], model[2]], mesh(), pin_memory=False, **ADAM, **options)


@pytest.mark.parametrize(
    ("state_dtype", "spacing"), [(None, 1e-5), ("int8", 2**-3), slowly("bfloat16", 2**-7), slowly(FP8, 2**-3)]
)
@on_two_ranks
def test_the_recipe_for_fsdp2_clips_as_torch_does_and_resumes(state_dtype, spacing, tmp_path):
    (model, optimizer), reference = under_the_policy(state_dtype=state_dtype), network()
    train(model, optimizer, range(2))
    save(model, optimizer, tmp_path)
    train(model, optimizer, range(2, 4))
    train_alone(reference, torch.optim.AdamW(reference.parameters(), **ADAM), range(4), 1.0)
    ours, expected, start = (
        torch.cat([whole(param).flatten() for param in own.parameters()])
        for own in (model, reference, network())
    )
    assert torch.dist(ours, expected) < spacing * torch.dist(start, expected)

    resumed_model, resumed = under_the_policy(seed=1, state_dtype=state_dtype)
    load(resumed_model, resumed, tmp_path)
    train(resumed_model, resumed, range(2, 4))
    assert_ran_on(resumed)
    assert_equal(resumed_model.parameters(), model.parameters())
    assert settings_of(resumed)["threads"] == "auto"
