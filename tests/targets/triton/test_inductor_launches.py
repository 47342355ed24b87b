"""The launches that Inductor, which is the fallback, schedules for CUDA tensors that are not there."""

import types
from pathlib import Path

import pytest
import torch

import compiled_optim as co
from compiled_optim.passes.build import build_kernel
from compiled_optim.state.spec import spec_of
from compiled_optim.step.formula import kernel_key
from compiled_optim.targets import inductor
from compiled_optim.targets.cpu.build import load_library
from tests.support.twins import parameters
from tests.targets.triton.workers import compiled

_H100 = types.SimpleNamespace(
    name="H100", major=9, minor=0, multi_processor_count=132, regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048, warp_size=32, total_memory=80 << 30, gcnArchName="",
)  # fmt: skip

# Even a fake CUDA tensor needs one, and a CPU build of torch has none.
_DEVICE_GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
static c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> guard;
static c10::impl::DeviceGuardImplRegistrar registered(c10::DeviceType::CUDA, &guard);
"""


class Scheduled(BaseException):
    """Ends a compilation once Inductor has grouped its ops into kernels."""


def launches(monkeypatch):
    from torch._inductor import graph, scheduler

    def stop(lowering):
        raise Scheduled(len(scheduler.Scheduler(lowering.operations).nodes))

    home = Path(torch.__file__).parent
    load_library(_DEVICE_GUARD, ("-std=c++20", "-O0", f"-I{home / 'include'}", f"-L{home / 'lib'}", "-lc10"))
    monkeypatch.setattr(graph.GraphLowering, "codegen", stop)
    monkeypatch.setattr(scheduler, "has_triton", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: _H100)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    optimizer = co.AdamW(parameters([(5,)]))
    (group,) = optimizer.param_groups
    spec = spec_of(optimizer).state_spec(group, group["params"][0])
    kernel = build_kernel(kernel_key(spec, tuple(spec.rule.scalars(group)), (torch.float32,) * 4))
    with (
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
        pytest.raises(Scheduled) as caught,
    ):
        inductor._compile(kernel, torch.device("cuda", 0))
    return caught.value.args[0]


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the stand-ins fit this Inductor")
@compiled
def test_adamw_is_not_split(monkeypatch):
    monkeypatch.setattr(inductor, "SLOTS", 4)
    assert launches(monkeypatch) == 1
    monkeypatch.setattr(inductor, "_NO_TEMPORARIES", {})
    assert launches(monkeypatch) > inductor.SLOTS
