"""Unpack torchair, and the NPU's op schemas and fake kernels: `python -m tests.ascend.fetch_torchair`.

The torch_npu wheel is never installed, because without CANN its autoload hook makes `import torch` fail.
"""

import importlib.metadata
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

# The newest release of torch_npu for each minor release of torch.
RELEASES = {
    "2.7": "2.7.1.post11",
    "2.8": "2.8.0.post5",
    "2.9": "2.9.0.post9",
    "2.10": "2.10.0.post7",
    "2.11": "2.11.0.post3",
    "2.12": "2.12.0.post3",
    "2.13": "2.13.0",
    "2.14": "2.14.0",
}
TORCH = "{}.{}".format(*importlib.metadata.version("torch").split("."))
VERSION = RELEASES.get(TORCH)
CHECKOUT = Path(__file__).resolve().parents[2]
PACKAGE_IN_WHEEL = "torch_npu/dynamo/torchair/"
# These go to `ops/`, where nothing imports them.
OP_DEFINITIONS = ("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml", "torch_npu/op_plugin/meta/_")


def fetch_torchair(cache=CHECKOUT / ".torchair"):
    """Return a directory that holds the `torchair` package and `ops/`, downloading it if needed."""
    if VERSION is None:
        raise LookupError(f"No release of torch_npu is known for torch {TORCH}")
    destination = cache / f"torch_npu-{VERSION}"
    if destination.is_dir():
        return destination
    cache.mkdir(exist_ok=True)
    # Staging inside the cache keeps the rename on one file system, where it is atomic.
    with tempfile.TemporaryDirectory(dir=cache, prefix="partial-") as scratch:
        staged = Path(scratch, "unpacked")
        unpack_sources(download_wheel(Path(scratch)), staged)
        try:
            staged.rename(destination)
        except OSError:
            # Losing the race to another process is fine.
            if not destination.is_dir():
                raise
    return destination


def download_wheel(directory):
    pip_download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*pip_download, "--dest", directory, f"torch_npu=={VERSION}"], check=True)
    (wheel,) = directory.glob("*.whl")
    return wheel


def unpack_sources(wheel, directory):
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            if member.filename.startswith(PACKAGE_IN_WHEEL) and member.filename.endswith(".py"):
                member.filename = "torchair/" + member.filename.removeprefix(PACKAGE_IN_WHEEL)
                archive.extract(member, directory)
            elif member.filename.startswith(OP_DEFINITIONS) and member.filename.endswith((".py", ".yaml")):
                member.filename = f"ops/{Path(member.filename).name}"
                archive.extract(member, directory)
    if not (directory / "torchair" / "__init__.py").is_file():
        raise RuntimeError(f"{wheel.name} has no package at {PACKAGE_IN_WHEEL}")


if __name__ == "__main__":
    print(fetch_torchair())
