"""Many steps and many tensors, and what stays in memory."""

import ctypes
import gc
import sys
import weakref

import pytest
import torch

import compiled_optim as co
from tests.support.processes import in_new_process
from tests.support.twins import Twins, give_gradients, parameters


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in ("arena", "_1", "_2", "_3", "mapped", "_5", "_6", "in_use", "_8", "_9")
    )


def memory_in_use():
    """Python's objects, and malloc's bytes. Resident size would hide a small leak in pages freed earlier."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    return sys.getallocatedblocks(), info.in_use + info.mapped


def growth_over(steps, staged):
    params = parameters()
    optimizer = co.compile_step(co.AdamW(params), "cpu", max_grad_norm=1.0 if staged else None, strict=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=2 * steps)

    def train(count):
        for step in range(count):
            give_gradients(params)
            params[1 + step % 3].grad = None
            if staged:
                params[0].grad = params[0].grad.t().contiguous().t()
            optimizer.step()
            schedule.step()
        return memory_in_use()

    # Python 3.10 gives a function a cache on its 1,024th call.
    before, after = train(1500), train(steps)
    assert {(b.target, b.staged) for b in co.explain(optimizer).buckets} == {("cpu", False), ("cpu", staged)}
    return after[0] - before[0], after[1] - before[1]


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.parametrize("staged", [False, True], ids=["ordinary", "clipped and staged"])
def test_memory_is_flat_over_10_000_steps(staged):
    objects, size = in_new_process(growth_over, 10_000, staged)
    # Keeping one object per step would add 10,000, and one pointer per step 80,000 bytes.
    assert objects < 1_000 and size < 40_000


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize("library", [co, torch.optim], ids=["ours", "stock"])
def test_a_dropped_optimizer_frees_its_tensors(library, max_grad_norm, steps):
    twins = Twins(library=library, max_grad_norm=max_grad_norm).step(steps)
    report = twins.report
    state = [tensor for entry in twins.optimizer.state.values() for tensor in entry.values()]
    storages = [
        weakref.ref(t.untyped_storage()) for t in (*twins.params, *(p.grad for p in twins.params), *state)
    ]
    del state
    gc.collect()
    assert all(storage() is not None for storage in storages)
    del twins
    gc.collect()
    assert all(storage() is None for storage in storages)
    assert [bucket.target for bucket in report.buckets] == ["cpu"]  # A report that is kept holds none.


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_10_000_tensors(name, options):
    twins = Twins(name, parameters([(1 + index % 23,) for index in range(10_000)]), **options)
    twins.step(missing=range(0, 10_000, 7)).step(2)
    assert [(bucket.target, bucket.tensors) for bucket in twins.report.buckets] == [("cpu", 10_000)]
    # One comparison, since 10,000 calls of assert_close take seconds.
    ours, torchs = (
        torch.cat([t.flatten() for p in o.param_groups[0]["params"] for t in (p, *o.state[p].values())])
        for o in twins.both
    )
    torch.testing.assert_close(ours, torchs)
