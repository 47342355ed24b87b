"""Install Triton in a folder of its own: `python -m tests.targets.triton.install`.

In the environment itself it would change what torch does in every other test.
"""

import os
import sys

from tests.support.folders import CHECKOUT, installed

# The oldest that is supported. `make triton-newest` names another.
VERSION = os.environ.get("COMPILED_OPTIM_TEST_TRITON", "3.6.0")


def triton_folder(cache=CHECKOUT / ".triton"):
    """Return a directory that holds the `triton` package, downloading it if needed."""
    destination = cache / f"{VERSION}-{sys.implementation.cache_tag}"
    return installed(destination, "--only-binary=:all:", f"triton=={VERSION}")


if __name__ == "__main__":
    print(triton_folder())
