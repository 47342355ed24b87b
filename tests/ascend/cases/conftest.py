import contextlib
import sys
from unittest import mock

import pytest
import torch

from compiled_optim.targets.ascend import bridge
from compiled_optim.targets.ascend.products import with_products
from tests.ascend import npu_autocast, npu_ops
from tests.ascend.load_torchair import load_torchair
from tests.ascend.recording import record_graphs

# Loaded before collection, so that cases can import torchair at the top.
DEVICE = load_torchair()


def pytest_configure(config):
    config.addinivalue_line("markers", "stand_in: needs the GE interpreter, so it is skipped on an NPU")


def pytest_runtest_setup(item):
    if DEVICE == "npu" and item.get_closest_marker("stand_in"):
        pytest.skip("needs the GE interpreter")


@pytest.fixture(scope="session")
def device():
    return DEVICE


@pytest.fixture(autouse=True)
def engine():
    """The Recording of this test."""
    with record_graphs() as recording:
        yield recording


@pytest.fixture(autouse=True)
def chip(request):
    """CPU tensors trace to the ops of an A2 or A3. Parametrize this indirectly with "950" for that chip's."""
    with contextlib.ExitStack() as stack:
        if (
            getattr(request, "param", "A2") != "A2"
        ):  # What torchair converts for one chip says nothing of another.
            stack.enter_context(mock.patch.object(bridge, "_converted", set()))
        if DEVICE == "cpu":
            stack.enter_context(npu_ops.traced_as_on(getattr(request, "param", "A2")))
            stack.enter_context(npu_autocast.as_on_an_npu())
        yield


@pytest.fixture(autouse=True)
def products(multiply_in):
    """Muon's are in fp32 on any CPU, unless a case chooses. A kernel's trace holds their dtype."""
    if DEVICE == "cpu":
        multiply_in(torch.float32)
    with_products.cache_clear()


class PhiloxOffset:
    """What torchair asks of an NPU's generator."""

    offset = 0

    def initial_seed(self):
        return 7

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset


@pytest.fixture(autouse=True)
def generator(monkeypatch):
    if DEVICE == "cpu":
        state, offsets = sys.modules["torchair.ge._ge_graph"]._GraphRngState, PhiloxOffset()
        monkeypatch.setattr(
            state, "__init__", lambda self, gen=None, init=state.__init__: init(self, offsets)
        )
