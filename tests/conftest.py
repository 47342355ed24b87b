import functools
import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from compiled_optim._torch.features import FEATURES
from compiled_optim.rules import newton_schulz
from compiled_optim.step import native_scan
from tests.support.collector import collect_seldom, start_afresh
from tests.support.stack_room import with_stack_room

# Importing timm's optimizers raises it to a million.
_RECOMPILE_LIMIT = torch._dynamo.config.recompile_limit

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    # Shrinking a failure compiles for minutes, so it waits to be asked for.
    phases=list(Phase) if os.environ.get("COMPILED_OPTIM_TEST_SHRINK") else [Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")


def pytest_configure(config):
    collect_seldom()
    # Caches that start empty make every run compile for real, and leave the user's alone.
    if "COMPILED_OPTIM_TEST_CACHES" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="compiled_optim_tests_")
        config.add_cleanup(folder.cleanup)
        os.environ["COMPILED_OPTIM_TEST_CACHES"] = folder.name
        os.environ["COMPILED_OPTIM_CACHE_DIR"] = os.path.join(folder.name, "kernels")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder.name, "inductor")
    # Test processes share the cores, and OpenMP threads that spin while waiting starve each other.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.pop("COMPILED_OPTIM_DISABLE", None)


@pytest.fixture(scope="session", autouse=True)
def native_checks():
    """No step waits for their build, so without this a test could not tell which way its steps went."""
    native_scan.loading().result()


def pytest_itemcollected(item):
    item.runtest = functools.partial(with_stack_room, item.runtest)


def pytest_collection_finish():
    collect_seldom()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skip a test that the library stops, by an error or a warning, for a feature that this torch lacks."""
    try:
        return (yield)
    except Exception as error:
        for reason in filter(None, (feature.why_missing for feature in FEATURES)):
            if reason in str(error):
                pytest.skip(reason)
        raise


@pytest.fixture(autouse=True)
def fresh_start():
    start_afresh()
    torch._dynamo.config.recompile_limit = _RECOMPILE_LIMIT


@pytest.fixture
def multiply_in(monkeypatch):
    """A function that sets the dtype of Muon's products, which otherwise depends on the processor."""
    return lambda dtype: monkeypatch.setattr(newton_schulz, "product_dtype", lambda device: dtype)


@pytest.fixture
def few_slots(monkeypatch):
    """Inductor's compile time grows with the slots; tests of formulas do not need all of them."""
    monkeypatch.setattr("compiled_optim.targets.inductor.SLOTS", 2)
