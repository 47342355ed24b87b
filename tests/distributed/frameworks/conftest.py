import sys

import pytest

from tests.distributed.frameworks.install import frameworks_folder
from tests.distributed.ranks import Ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """A pair for each framework, since what they patch stays patched. Only the ranks import them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(frameworks_folder())])
        pool = Ranks(tmp_path_factory.mktemp("rendezvous"))
        yield pool
        pool.stop()
