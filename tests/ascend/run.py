"""Run the torchair cases in this process: `python -m tests.ascend.run [pytest arguments]`."""

import os
import sys

import pytest

from tests.ascend.fetch_torchair import CHECKOUT

if __name__ == "__main__":
    # Unlike a path argument, testpaths gives way to a file named on the command line.
    os.chdir(CHECKOUT)
    sys.exit(pytest.main(["-o", "testpaths=tests/ascend/cases", *sys.argv[1:]]))
