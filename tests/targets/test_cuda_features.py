"""More tests for `make gpu`. With TRITON_INTERPRET=1 they run on CPU tensors, which tests the tests."""

import copy
import functools
import math
import os

import pytest
import torch
import torch.distributed as dist

import compiled_optim as co
from compiled_optim.targets.triton.source import BLOCK
from tests.support.configurations import FORMATS
from tests.support.staged import MATRICES, STAGED
from tests.support.twins import Twins, clones, give_gradients, parameters, snapshot, through_a_file

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda"
SHAPES = [(BLOCK + 3,), (7, 5)]

pytestmark = pytest.mark.skipif(
    not (IS_INTERPRETED or torch.cuda.is_available()), reason="needs a CUDA device"
)
needs_graphs = pytest.mark.skipif(IS_INTERPRETED, reason="needs CUDA graphs")
assert_close = functools.partial(torch.testing.assert_close, check_device=False, equal_nan=True)


def twins_of(name="AdamW", device=DEVICE, **options):
    return Twins(name, parameters(SHAPES, device=device), target="triton", **options)


def beside_the_cpu(name, shapes=SHAPES, dtype=torch.float32, max_norm=None, **options):
    """An optimizer on the device, and one over equal weights on the `cpu` target."""
    weights = parameters(shapes, dtype)
    moved = [torch.nn.Parameter(weight.detach().to(DEVICE, copy=True)) for weight in weights]
    return [
        co.compile_step(getattr(co, name)(params, lr=0.05, **options), target, max_norm, True)
        for params, target in ((moved, "triton"), (weights, "cpu"))
    ]


def give_both(optimizers, gradient=torch.randn_like):
    for param, expected in zip(
        *(optimizer.param_groups[0]["params"] for optimizer in optimizers), strict=True
    ):
        expected.grad = gradient(expected)
        param.grad = expected.grad.to(DEVICE, copy=True)


def step_both(optimizers, times, gradient=torch.randn_like):
    for _ in range(times):
        give_both(optimizers, gradient)
        for optimizer in optimizers:
            optimizer.step()


def test_subnormal_huge_and_lost_values_equal_the_cpu_targets():
    """The square of 1e-20 is subnormal. Then the gradients are zero, as an unused embedding row's are."""
    sizes = torch.tensor([0, 1e-42, 1e-20, 1e-15, 1, 1e15, 1e30, math.inf, math.nan])
    both = beside_the_cpu("AdamW", betas=(0.5, 0.5))
    step_both(both, 1, lambda p: torch.randn_like(p) * sizes[torch.randint(len(sizes), p.shape)])
    step_both(both, 3, torch.zeros_like)
    assert_close(*map(snapshot, both), rtol=0, atol=0)


@pytest.mark.parametrize("case", STAGED)
def test_stages_equal_the_cpu_targets(case, multiply_in):
    multiply_in(torch.float32)
    name, options = STAGED[case]
    step_both(both := beside_the_cpu(name, MATRICES, **options), 3)
    # Narrow state that rounds the other way moves its weight by a part of one step.
    bound = 1e-2 if case == "lars_int8" else 1e-4 if case == "watched" else 1e-5
    assert_close(*(snapshot(optimizer)[0] for optimizer in both), rtol=bound, atol=bound)


def test_capture_with_clipping_and_a_scaler():
    both = beside_the_cpu("AdamW", max_norm=0.5, capturable=True)
    scalers = [co.GradScaler(device, init_scale=4.0, growth_interval=2) for device in (DEVICE, "cpu")]
    give_both(both)
    steps = co.capture(both[0], scalers[0]), lambda: scalers[1].step(both[1])
    for size in (1, math.inf, 1, 1, 1):
        give_both(both, lambda p, size=size: torch.randn_like(p) * size)
        for device, scaler, step in zip((DEVICE, "cpu"), scalers, steps, strict=True):
            scaler.scale(torch.ones((), device=device))
            step()
            scaler.update()
    assert_close(*map(snapshot, both))
    assert scalers[0].get_scale() == scalers[1].get_scale() == 4


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
def test_capture_on_each_device():
    for device in ("cuda:0", "cuda:1"):
        twins = twins_of(device=device, capturable=True)
        give_gradients(twins.params)
        twins.run = co.capture(twins.optimizer)
        twins.step(3).check()


@needs_graphs
@pytest.mark.parametrize("name", ["Lamb", "FusedAdam"])
def test_a_users_graph_advances_the_count_or_is_refused(name):
    twins = twins_of(name).step(2)
    with pytest.raises(RuntimeError, match="capturable=True"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        twins.optimizer.step()
    twins, graph = twins_of(name, capturable=True).step(2), torch.cuda.CUDAGraph()
    grads = [param.grad for param in twins.params]
    with torch.cuda.graph(graph):
        twins.optimizer.step()

    def replay():
        torch._foreach_copy_(grads, [param.grad for param in twins.params])
        graph.replay()

    twins.run = replay
    twins.step(3).check()


@pytest.mark.parametrize("is_traced", [False, True])
def test_torch_compile(is_traced):
    twins = twins_of()
    step = (lambda: twins.optimizer.step()) if is_traced else twins.optimizer.step
    twins.run = torch.compile(step, fullgraph=is_traced)
    assert {bucket.target for bucket in twins.step(3).check().report.buckets} == {"triton"}


def test_step_in_backward():
    twins = twins_of()
    co.step_in_backward(twins.optimizer, 0)
    for _ in range(3):
        for params, optimizer in zip((twins.params, twins.expected), twins.both, strict=True):
            sum(param.sin().sum() for param in params).backward()
            optimizer.step()
            optimizer.zero_grad()
    twins.check()


@pytest.mark.parametrize("storage", ["8_bytes", "stochastic_int8"])
def test_checkpoints_cross_between_the_device_and_the_host(storage):
    dtype, options = FORMATS[storage]
    step_both(both := beside_the_cpu("AdamW", dtype=dtype, fused=True, **options), 2)
    saved = [through_a_file(optimizer.state_dict()) for optimizer in both]
    step_both(both, 1)
    for optimizer, checkpoint in zip(both, reversed(saved), strict=True):
        optimizer.load_state_dict(checkpoint)
    step_both(both, 2)
    assert_close(*(snapshot(optimizer)[0] for optimizer in both), rtol=0, atol=0)


def _train_shards(rank, ranks, store):
    from torch.distributed.fsdp import fully_shard

    if not IS_INTERPRETED:
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "gloo" if IS_INTERPRETED else "nccl", f"file://{store}", world_size=ranks, rank=rank
    )
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(9, 33), torch.nn.Tanh(), torch.nn.Linear(33, 5)).to(DEVICE)
    sharded = copy.deepcopy(model)
    fully_shard(sharded, mesh=dist.init_device_mesh(DEVICE, (ranks,)))
    pairs = [
        (m, co.compile_step(co.Lamb(m.parameters(), lr=0.01), "triton", 0.1, True)) for m in (model, sharded)
    ]
    for batch in torch.randn(3, 4, 9).to(DEVICE):
        for network, optimizer in pairs:
            network(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close([param.full_tensor() for param in sharded.parameters()], clones(model.parameters()))
    dist.destroy_process_group()


def test_fsdp2_with_clipping_and_reductions(tmp_path, monkeypatch):
    """With one GPU there is one rank, which still goes through DTensors and NCCL."""
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    ranks = 2 if IS_INTERPRETED else min(torch.cuda.device_count(), 2)
    torch.multiprocessing.spawn(_train_shards, (ranks, tmp_path / "store"), ranks, daemon=True)
