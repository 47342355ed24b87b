import pytest
import torch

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
    """The Recording of this test. Dynamo is reset, or it would reuse an earlier test's graphs."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    with record_graphs() as recording:
        yield recording
