"""Install Megatron, DeepSpeed and torchtitan in a folder of their own.

Run it as `python -m tests.distributed.frameworks.install [deepspeed]`. In the environment they would replace
torch, and change what transformers and Lightning do in other tests.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests.support.folders import CHECKOUT, installed

MEGATRON, DEEPSPEED, TORCHTITAN = "megatron-core==0.21.0", "deepspeed==0.20.3", "torchtitan==0.4.0"
# What their optimizers import, beyond the `frameworks` extra.
FOR_DEEPSPEED = ("einops==0.8.2", "hjson==3.1.0", "msgpack==1.2.4", "py-cpuinfo==9.0.0")
NEEDED = (*FOR_DEEPSPEED, "spmd_types==0.3.1")
_WITHOUT_OPS = {"DS_BUILD_OPS": "0", "DS_ACCELERATOR": "cpu"}


def deepspeed_folder(cache=CHECKOUT / ".frameworks"):
    """Return a directory that holds DeepSpeed alone, for the cases that `make test` runs."""
    destination = cache / f"{DEEPSPEED.replace('==', '-')}-{sys.implementation.cache_tag}"
    with mock.patch.dict(os.environ, _WITHOUT_OPS):
        return installed(destination, "--no-build-isolation", "--no-compile", DEEPSPEED, *FOR_DEEPSPEED)


def frameworks_folder(cache=CHECKOUT / ".frameworks"):
    """Return a directory that holds the three packages, downloading them if needed."""
    versions = [pin.partition("==")[2] for pin in (MEGATRON, DEEPSPEED, TORCHTITAN)]
    destination = cache / "-".join([*versions, sys.implementation.cache_tag])
    if destination.is_dir():
        return destination
    cache.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache, prefix="partial-") as scratch:
        staged = Path(scratch, "installed")
        _install(staged, "--only-binary=:all:", TORCHTITAN, *NEEDED)
        # It has no wheel for Python 3.11. Its only compiled part is for data sets.
        _install(staged, "--only-binary=:all:", "--python-version=3.12", "--ignore-requires-python", MEGATRON)
        _install(staged, "--no-build-isolation", DEEPSPEED)
        _move_to_cpu(staged / "megatron")
        staged.rename(destination)
    return destination


def _install(folder, *arguments):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", folder, *arguments], check=True, env=os.environ | _WITHOUT_OPS)


def _move_to_cpu(package):
    """Megatron names its device in strings: "cuda", and types such as "torch.cuda.FloatTensor"."""
    for path in package.rglob("*.py"):
        source = re.sub(rb"""(["'])cuda\1""", rb"\1cpu\1", path.read_bytes())
        path.write_bytes(re.sub(rb"""(["']torch)\.cuda(\.\w+Tensor["'])""", rb"\1\2", source))


if __name__ == "__main__":
    print(deepspeed_folder() if sys.argv[1:] == ["deepspeed"] else frameworks_folder())
