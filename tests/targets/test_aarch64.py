"""The C++ builds for aarch64, uses NEON there, and under an emulator gives the bits that it gives here."""

import ctypes
import math
import re
import shutil
import subprocess
from importlib import resources
from itertools import accumulate
from pathlib import Path

import pytest
import torch

from compiled_optim.targets.base import Launch
from compiled_optim.targets.cpu import build
from compiled_optim.targets.cpu import target as cpu
from compiled_optim.targets.cpu.source import Printer, with_runtime
from tests.support.kernel_cases import gradients_of_every_dtype, run_every_load_and_store

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
FLAGS = [flag for flag in build._FLAGS if not flag.endswith("=native")]
# A root or a conversion of one float, or a load or a store of one lane.
BY_LANE = r"fsqrt\ts\d|fcvt\t(h\d+, s|s\d+, h)|(ld1|st1)\t\{v\d+\.[bhs]\}\["

pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)


def output_of(*command):
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


class Emulated:
    def __init__(self, folder):
        self.folder, self.libraries, self.assembly = folder, {}, {}
        output_of(COMPILER, Path(__file__).with_name("call_kernel.cpp"), "-o", folder / "call", "-ldl")
        self.root = Path(output_of(COMPILER, "-print-file-name=libc.so.6").strip()).resolve().parents[1]

    def call(self, source, function, tensors):
        """Returns the tensors as the function leaves them."""
        if source not in self.libraries:
            stem = self.folder / f"kernel{len(self.libraries)}"
            code, assembly, self.libraries[source] = map(stem.with_suffix, (".cpp", ".s", ".so"))
            code.write_text(source)
            output_of(COMPILER, *FLAGS, "-S", code, "-o", assembly)
            output_of(COMPILER, *FLAGS, "-shared", assembly, "-o", self.libraries[source])
            self.assembly[source] = assembly.read_text()
        files = [self.folder / f"tensor{index}" for index in range(len(tensors))]
        for file, tensor in zip(files, tensors, strict=True):
            file.write_bytes(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
        output_of(EMULATOR, "-L", self.root, self.folder / "call", self.libraries[source], function, *files)
        return [tensor_of(file.read_bytes(), t.dtype) for file, t in zip(files, tensors, strict=True)]


def tensor_of(data, dtype):
    return torch.frombuffer(bytearray(data), dtype=dtype)


def bits(tensor):
    """With one NaN for all: IEEE leaves the sign of a new NaN to the processor."""
    if not tensor.is_floating_point():
        return tensor
    return torch.where(tensor.double().isnan(), math.nan, tensor.double()).view(torch.int64)


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    return Emulated(tmp_path_factory.mktemp("aarch64"))


def test_steps(emulated, monkeypatch):
    prepare, calls = cpu.CpuTarget.prepare, {}

    def first_row(bucket):
        starts = bucket.addresses[:: len(bucket.sizes)]
        return [
            tensor_of(ctypes.string_at(start, bucket.sizes[0] * dtype.itemsize), dtype)
            for start, dtype in zip(starts, bucket.key.dtypes, strict=True)
        ]

    def recording(target, bucket):
        launch = prepare(target, bucket)

        def run():
            scalars = [float(bucket.scalar_sets[bucket.set_of_row[0]][i]) for i in launch.kernel.scalars]
            before, amax = first_row(bucket), launch.run()
            calls[launch.kernel] = scalars, before, first_row(bucket), amax
            return amax

        return Launch(run, launch.kernel, launch.compilations)

    monkeypatch.setattr(cpu.CpuTarget, "prepare", recording)
    run_every_load_and_store()

    assert len(calls) == 9
    used = ""
    for kernel, (scalars, before, after, amax) in calls.items():
        amax = torch.zeros(1) if amax is None else amax[0]
        tables = [torch.tensor([len(before[0])]), torch.tensor(kernel.operands)]
        tables += [torch.tensor(scalars, dtype=torch.float64), torch.zeros_like(amax)]
        found = emulated.call(source := Printer(kernel).source(), "step", [*tables, *before])
        torch.testing.assert_close([*map(bits, found[3:])], [*map(bits, (amax, *after))], rtol=0, atol=0)
        used += emulated.assembly[source]
    assert not re.search(BY_LANE, used)
    for vector in (r"fsqrt v\d+\.4s", r"fsqrt v\d+\.2d", r"fdiv\tv\d+\.4s", "fcvtl v", "fcvtn v", "sxtl v"):
        assert re.search(vector, used), vector


def test_norm(emulated):
    grads, source = gradients_of_every_dtype(), with_runtime("norm.h", 8)
    tables = [torch.tensor(list(accumulate(map(len, grads)))), torch.arange(len(grads))]
    found = emulated.call(source, "sum_squares", [*tables, *torch.zeros(2, 1, dtype=torch.float64), *grads])

    assert math.sqrt(found[3]) == cpu.native_norm(grads)
    assert not re.search(BY_LANE + r"|fcvt\td\d+, s", emulated.assembly[source])


def test_the_native_scan_compiles(tmp_path):
    source = resources.files("compiled_optim.step") / "native_scan.cpp"
    flags = [
        "-std=c++20",
        "-O0",
        # A conda build keeps its headers beside its libraries, outside the package.
        f"-I{(Path(torch.__file__).parent / 'lib' / 'libc10.so').resolve().parents[1] / 'include'}",
        "-DOBJECT_HEADER=16",
        "-DIMPL_OFFSET=16",
        "-DBLOCK=32",
    ]
    assert "\nscan:" in output_of(COMPILER, *FLAGS, *flags, "-S", source, "-o", "-")
