"""Packages that tests need, installed without their dependencies and outside the environment."""

import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def installed(destination, *requirements):
    """Return `destination`, a directory that holds these packages, downloading them if needed."""
    if destination.is_dir():
        return destination
    destination.parent.mkdir(exist_ok=True)
    # Staging beside it keeps the rename on one file system, where it is atomic.
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix="partial-") as scratch:
        staged = Path(scratch, "installed")
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*install, "--target", staged, *requirements], check=True)
        try:
            staged.rename(destination)
        except OSError:
            if not destination.is_dir():  # Losing the race to another process is fine.
                raise
    return destination
