"""The C++ builds for aarch64, uses NEON there, and under an emulator gives the bits that it gives here."""

import ctypes
import math
import re
import shutil
import subprocess
from importlib import resources
from pathlib import Path

import pytest
import torch

import compiled_optim as co
from compiled_optim.ir.ops import FLOATS
from compiled_optim.ir.stages import Extent, Grid
from compiled_optim.ir.whole_ops import block_count
from compiled_optim.passes.build import build_kernel
from compiled_optim.step.norm import _norm_key, norm_itself
from compiled_optim.targets.base import Launch
from compiled_optim.targets.cpu import build
from compiled_optim.targets.cpu import target as cpu
from compiled_optim.targets.cpu.source import Printer
from compiled_optim.targets.cpu.stage import print_stages
from compiled_optim.targets.examples import example_buffers, example_scalars
from tests.support.kernel_cases import run_every_load_and_store
from tests.support.twins import give_gradients, parameters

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


class Machine:
    def __init__(self, folder, compiler):
        self.folder, self.compiler, self.libraries, self.assembly = folder, compiler, {}, {}
        output_of(compiler, Path(__file__).with_name("call_kernel.cpp"), "-o", folder / "call", "-ldl")
        root = Path(output_of(compiler, "-print-file-name=libc.so.6").strip()).resolve().parents[1]
        self.emulator = (EMULATOR, "-L", root) if compiler == COMPILER else ()

    def call(self, source, function, tensors):
        """Returns the tensors as the function leaves them."""
        if source not in self.libraries:
            stem = self.folder / f"kernel{len(self.libraries)}"
            code, assembly, self.libraries[source] = map(stem.with_suffix, (".cpp", ".s", ".so"))
            code.write_text(source)
            output_of(self.compiler, *FLAGS, "-S", code, "-o", assembly)
            output_of(self.compiler, *FLAGS, "-shared", assembly, "-o", self.libraries[source])
            self.assembly[source] = assembly.read_text()
        files = [self.folder / f"tensor{index}" for index in range(len(tensors))]
        for file, tensor in zip(files, tensors, strict=True):
            file.write_bytes(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
        output_of(*self.emulator, self.folder / "call", self.libraries[source], function, *files)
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
    return Machine(tmp_path_factory.mktemp("aarch64"), COMPILER)


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("native"), "g++")


def check_stages(stages, emulated, native):
    """Each stage on one piece, in which narrow operands have random bits. Returns the assembly."""
    kernels, size = [build_kernel(stage.key) for stage in stages.stages], 2003
    source, generator = print_stages(stages, kernels), torch.Generator().manual_seed(0)
    for index, (stage, kernel) in enumerate(zip(stages.stages, kernels, strict=True)):
        scalars, row = example_scalars(stage.key, stage.key.scalar_count), example_buffers(stage.key, size)
        for tensor in row if len(row) > 1 else ():  # In the norm, one NaN would hide all else.
            if tensor.itemsize < 4:
                tensor.view(torch.uint8).random_(generator=generator)
        tensors = [
            torch.tensor([size, 0]),
            torch.tensor([*(scalars[k] for k in kernel.scalars), 0.0]).double(),
        ]
        tensors += [row[k] for k in kernel.operands]
        tensors += [torch.zeros(1, dtype=stages.values[value].dtype) for _, value in stage.results]
        found, wanted = (machine.call(source, f"stage{index}", tensors) for machine in (emulated, native))
        torch.testing.assert_close([*map(bits, found)], [*map(bits, wanted)], rtol=0, atol=0)
        assert any(not torch.equal(bits(new), bits(old)) for new, old in zip(found, tensors, strict=True))
    # A prologue takes its roots once for a tensor.
    roots = sum(kernel.prologue.code.count("aten.sqrt") for kernel in kernels)
    return emulated.assembly[source].replace("fsqrt\ts", "", roots)


def test_steps(emulated, native, monkeypatch):
    prepare, calls, staged = cpu.CpuTarget.prepare, {}, set()

    def first_row(bucket):
        starts, size = bucket.addresses[:: len(bucket.sizes)], bucket.sizes[0]
        counts = [block_count(size) if k in bucket.key.blocked else size for k in range(len(starts))]
        return [
            tensor_of(ctypes.string_at(start, count * dtype.itemsize), dtype)
            for start, count, dtype in zip(starts, counts, bucket.key.dtypes, strict=True)
        ]

    def recording(target, bucket):
        launch = prepare(target, bucket)
        if bucket.grids:
            staged.add(bucket.key.formula)
            return launch

        def run():
            scalars = [float(bucket.scalar_sets[bucket.set_of_row[0]][i]) for i in launch.kernel.scalars]
            before = first_row(bucket)
            launch.run()
            calls[launch.kernel] = scalars, before, first_row(bucket)

        return Launch(run, launch.kernel, launch.compilations)

    monkeypatch.setattr(cpu.CpuTarget, "prepare", recording)
    run_every_load_and_store()

    assert (len(calls), len(staged)) == (6, 2)
    used = "".join(check_stages(stages, emulated, native) for stages in staged)
    for kernel, (scalars, before, after) in calls.items():
        tables = [torch.tensor([len(before[0])]), torch.tensor(kernel.operands)]
        tables += [torch.tensor(scalars, dtype=torch.float64)]
        found = emulated.call(source := Printer(kernel).source(), "step", [*tables, *before])
        torch.testing.assert_close([*map(bits, found[3:])], [*map(bits, after)], rtol=0, atol=0)
        used += emulated.assembly[source]
    assert not re.search(BY_LANE, used)
    for vector in (r"fsqrt v\d+\.4s", r"fsqrt v\d+\.2d", r"fdiv\tv\d+\.4s", "fcvtl v", "fcvtn v", "sxtl v"):
        assert re.search(vector, used), vector


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_norm(dtype, emulated, native):
    assembly = check_stages(_norm_key(norm_itself, 0, (dtype, torch.float64)).formula, emulated, native)
    assert not re.search(BY_LANE + r"|fcvt\td\d+, s", assembly)


def test_long_rows(emulated, native, monkeypatch):
    """Adafactor's stages over elements, on three rows that each have a tail."""
    give_gradients(params := parameters([(3, 701)]))
    monkeypatch.setattr(cpu, "STAGE_PROGRAMS", {})
    co.compile_step(co.Adafactor(params), "cpu", strict=True).step()
    (stages,) = [key.formula for key in cpu.STAGE_PROGRAMS]
    kernels, checked = [build_kernel(stage.key) for stage in stages.stages], 0
    for index, (stage, kernel) in enumerate(zip(stages.stages, kernels, strict=True)):
        if stage.domain is not Extent.ELEMENT:
            continue
        scalars = example_scalars(stage.key, stage.key.scalar_count)
        tensors = [
            torch.tensor([701, 3]),
            torch.tensor([*(scalars[k] for k in kernel.scalars), 0.0]).double(),
        ]
        for value in (*(stage.operands[k] for k in kernel.operands), *(r.value for r in stage.results)):
            extent = stages.values[value].extent
            dtype = torch.float64 if extent is Extent.TENSOR else torch.float32
            tensors.append(torch.rand(Grid(1, 3, 701).count_of(extent), dtype=dtype))
        call = print_stages(stages, kernels), f"stage{index}", tensors
        found, wanted = emulated.call(*call), native.call(*call)
        torch.testing.assert_close([*map(bits, found)], [*map(bits, wanted)], rtol=0, atol=0)
        checked += any(not torch.equal(new, old) for new, old in zip(found, tensors, strict=True))
    assert checked == 3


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
