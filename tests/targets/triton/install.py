"""Install Triton in a folder of its own: `python -m tests.targets.triton.install`.

In the environment itself it would change what torch does in every other test.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

VERSION = "3.6.0"
CHECKOUT = Path(__file__).resolve().parents[3]


def triton_folder(cache=CHECKOUT / ".triton"):
    """Return a directory that holds the `triton` package, downloading it if needed."""
    destination = cache / f"{VERSION}-{sys.implementation.cache_tag}"
    if destination.is_dir():
        return destination
    cache.mkdir(exist_ok=True)
    # Staging inside the cache keeps the rename on one file system, where it is atomic.
    with tempfile.TemporaryDirectory(dir=cache, prefix="partial-") as scratch:
        staged = Path(scratch, "installed")
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*install, "--target", staged, f"triton=={VERSION}"], check=True)
        try:
            staged.rename(destination)
        except OSError:
            if not destination.is_dir():  # Losing the race to another process is fine.
                raise
    return destination


if __name__ == "__main__":
    print(triton_folder())
