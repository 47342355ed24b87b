"""The launch calls that a GPU's driver would get."""

import gc
import os
import weakref
from array import array
from pathlib import Path

import pytest
import torch

import compiled_optim as co
from compiled_optim.ir.kernel import KernelKey
from compiled_optim.step.prepare import Planner
from compiled_optim.targets.base import Bucket, TargetError
from compiled_optim.targets.triton.source import BLOCK
from compiled_optim.targets.triton.target import TritonTarget
from tests.support.configurations import FP8
from tests.support.torch_ops import TorchOps
from tests.support.twins import assert_unchanged, give_gradients, parameters, snapshot
from tests.targets.triton.driver import stand_in
from tests.targets.triton.training import keep_scalars_in_tensors
from tests.targets.triton.workers import compiled

UPDATE, NORM = ["prologue", "body"], ["body0", "prologue2"]


def optimizer_of(count, name="AdamW", max_norm=None, dtype=torch.float32, **options):
    params = parameters([(index + 1,) for index in range(count)], dtype)
    give_gradients(params)
    groups = [{"params": params[::2]}, {"params": params[1::2], "lr": 0.5}]
    return co.compile_step(getattr(co, name)(groups, **options), "triton", max_norm, True)


@pytest.mark.parametrize("fused", [None, True])
@compiled
def test_two_launches_for_any_number_of_tensors(fused, monkeypatch):
    driver = stand_in(monkeypatch)
    for count in (2, 16, 148, 1000):
        optimizer = optimizer_of(count, fused=fused)
        assert driver.launches(optimizer.step) == UPDATE
        optimizer.param_groups[0]["params"][0].grad = None
        with monkeypatch.context() as patch:
            patch.setattr(Planner, "prepare", lambda *_: pytest.fail("the scan declined"))
            assert driver.launches(optimizer.step) == UPDATE
        assert driver.calls[1].programs == count - 1
    assert driver.loaded == UPDATE


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "ASGD"])
@compiled
def test_clipping_adds_two_launches_and_no_torch_op(name, monkeypatch):
    driver = stand_in(monkeypatch)
    keep_scalars_in_tensors(monkeypatch)
    optimizer = optimizer_of(40, name, 1.0, fused=True, lr=torch.tensor(0.1))
    optimizer.step()
    optimizer.step()
    with TorchOps() as ops:
        assert driver.launches(optimizer.step) == [*NORM, *UPDATE]
    assert not ops.names, ops.names


@compiled
def test_scaled_state_takes_four_launches_and_no_torch_op(monkeypatch):
    driver = stand_in(monkeypatch)
    optimizer = optimizer_of(
        40, dtype=torch.bfloat16, fused=True, master_weights="remainder", state_dtype=FP8
    )
    optimizer.step()
    optimizer.step()
    with TorchOps() as ops:
        assert driver.launches(optimizer.step) == ["prologue0", "body0", "prologue1", "body1"]
    assert not ops.names, ops.names


@compiled
def test_a_table_is_uploaded_only_for_new_addresses_or_another_stream(monkeypatch):
    driver = stand_in(monkeypatch)
    optimizer = optimizer_of(4, fused=True)

    def table():
        driver.launches(optimizer.step)
        return driver.calls[0].arguments[0]

    table()
    first = table()
    content = first.clone()
    assert table() is first
    param = optimizer.param_groups[0]["params"][0]
    param.grad = param.grad.clone()
    second = table()
    assert param.grad.data_ptr() in second.tolist()
    assert torch.equal(first, content), "a queued launch may still read it"
    driver.streams[0] = 7
    assert table() is not second and driver.calls[0].stream == 7


@compiled
def test_a_recording_keeps_its_tables_and_no_later_step_relies_on_its_uploads(monkeypatch):
    driver = stand_in(monkeypatch)
    optimizer = optimizer_of(4, capturable=True)
    optimizer.step()
    optimizer.step()
    param = optimizer.param_groups[0]["params"][0]
    param.grad = param.grad.clone()
    driver.is_capturing = True
    driver.launches(optimizer.step)
    (table, _, scalars, *_), (_, _, blocks, *_) = (call.arguments for call in driver.calls)
    driver.is_capturing = False
    driver.launches(optimizer.step)
    assert driver.calls[0].arguments[0] is not table
    recorded = list(map(weakref.ref, (table, scalars, blocks)))
    driver.calls.clear()
    del optimizer, table, scalars, blocks
    gc.collect()
    assert all(reference() is not None for reference in recorded)


@compiled
def test_a_recording_pins_no_memory(monkeypatch):
    """The gradients are made during the recording, so the tables have to be uploaded there."""
    driver = stand_in(monkeypatch)
    keep_scalars_in_tensors(monkeypatch)
    optimizer = optimizer_of(4, max_norm=1.0, capturable=True)
    optimizer.step()
    params = [param for group in optimizer.param_groups for param in group["params"]]
    driver.is_capturing = True
    for _ in range(3):
        give_gradients(params)
        assert driver.launches(optimizer.step) == [*NORM, *UPDATE]
        assert {param.grad.data_ptr() for param in params} <= set(driver.calls[2].arguments[0].tolist())


@compiled
def test_nothing_is_loaded_during_a_recording(monkeypatch):
    driver = stand_in(monkeypatch)
    driver.is_capturing = True
    with pytest.raises(RuntimeError, match="take a step before"):
        optimizer_of(2, capturable=True).step()
    assert not driver.calls


def _double(tensor):
    tensor.add_(tensor)


def _bucket(device, size):
    bucket = Bucket(KernelKey(_double, 0, (torch.bfloat16,), (0,)), device, [], [size], [()], [0])
    bucket.addresses = array("Q", [1 << 44])
    return bucket


@compiled
def test_each_device_is_made_current_and_then_left(monkeypatch):
    driver, target = stand_in(monkeypatch), TritonTarget()
    launches = [target.prepare(_bucket(torch.device("cpu", index), 5)) for index in (1, 0)]
    assert driver.device == 0 and not driver.calls
    target.run(launches)
    assert [(call.device, call.stream) for call in driver.calls] == [(1, 101)] * 2 + [(0, 100)] * 2
    target.run(launches[:1])
    assert driver.device == 0


@compiled
def test_a_device_that_is_not_used_gets_no_context(monkeypatch):
    driver = stand_in(monkeypatch)
    TritonTarget().prepare(_bucket(torch.device("cpu", 1), 5)).run()
    assert (driver.device, driver.contexts) == (0, {1})


@compiled
def test_long_tensors(monkeypatch):
    driver, size = stand_in(monkeypatch, "gfx942"), 2**32 + 1
    TritonTarget().prepare(_bucket(torch.device("cpu"), size)).run()
    assert driver.calls[1].programs == size // BLOCK + 1 and driver.calls[1].arguments[0][0] == size
    with pytest.raises(TargetError, match="more than one launch can have"):
        TritonTarget().prepare(_bucket(torch.device("cpu"), 2**35))


@compiled
def test_a_device_that_computes_nothing_fails_the_trial(monkeypatch):
    driver, optimizer = stand_in(monkeypatch, trials=True), optimizer_of(2)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="failed its check"):
        optimizer.step()
    assert_unchanged(optimizer, before)
    weights = {param.data_ptr() for group in optimizer.param_groups for param in group["params"]}
    assert driver.calls and not any(weights & set(call.arguments[0].tolist()) for call in driver.calls)


@compiled
def test_compiled_code_goes_only_to_the_kernel_cache(monkeypatch):
    import triton

    stand_in(monkeypatch)
    environment, usual = dict(os.environ), triton.knobs.cache.dir
    optimizer_of(2).step()
    assert list(Path(os.environ["COMPILED_OPTIM_CACHE_DIR"], "triton").glob("*/body.cubin"))
    assert not list(Path(usual).glob("*/body.*"))
    assert (dict(os.environ), triton.knobs.cache.dir) == (environment, usual)
