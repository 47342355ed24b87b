import pytest

from tests.distributed.frameworks.install import frameworks_folder
from tests.distributed.ranks import ranks_with


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """A pair for each framework. Only the ranks import them."""
    yield from ranks_with(frameworks_folder(), tmp_path_factory)
