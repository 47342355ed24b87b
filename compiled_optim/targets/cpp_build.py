"""Compiles C++ source to a shared library, through a cache on disk."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

from compiled_optim.targets.target import FallbackWarning, TargetError

# No fast-math and no contraction: results are IEEE's, whichever lane or thread computes them.
_FLAGS = (
    *("-std=c++17", "-O3", "-fopenmp", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native",
)
# Interleaves the two halves of a bf16 pair, whose divisions otherwise wait for each other: 15% faster.
_GCC_FLAGS = ("-fschedule-insns", "-fsched-pressure")
_DIGEST_SIZE = hashlib.sha256().digest_size
_first_problems: dict[Path, str] = {}


def load_library(
    source: str, flags: tuple[str, ...] = (), loader: type[ctypes.CDLL] = ctypes.CDLL
) -> ctypes.CDLL:
    compiler = _find_compiler()
    if not any("__clang__" in macro for macro in _toolchain(compiler)):
        flags = (*_GCC_FLAGS, *flags)
    key = hashlib.sha256(repr((source, _FLAGS, flags, _toolchain(compiler))).encode()).hexdigest()[:32]
    root = _cache_root()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        return loader(_build(compiler, source, flags, root / f"{key}.so"))
    except OSError as error:
        problem = str(error)
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = loader(_build(compiler, source, flags, Path(folder, f"{key}.so")))
    except OSError as error:
        raise TargetError(f"neither the kernel cache nor a temporary folder is usable: {error}") from error
    if _first_problems.setdefault(root, problem) is problem:  # Atomic, since two threads may be building.
        warnings.warn(
            f"compiled_optim cannot use its kernel cache ({problem}), so each process compiles again. "
            "Set COMPILED_OPTIM_CACHE_DIR to a writable folder.",
            FallbackWarning,
            stacklevel=2,
        )
    return library


def _cache_root() -> Path:
    if chosen := os.environ.get("COMPILED_OPTIM_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "compiled_optim"
    ).absolute()


def _find_compiler() -> tuple[str, ...]:
    chosen = os.environ.get("CXX", "").strip()
    if chosen:
        candidates = [[chosen] if shutil.which(chosen) else shlex.split(chosen)]
    else:
        candidates = [["g++"], ["clang++"], ["c++"]]
    for program, *arguments in candidates:
        if path := shutil.which(program):
            return (path, *arguments)
    looked_for = f"CXX is {chosen!r}" if chosen else "looked for g++, clang++ and c++"
    raise TargetError(f"no C++ compiler was found ({looked_for}); install one or set CXX")


@functools.cache
def _toolchain(compiler: tuple[str, ...]) -> list[str]:
    """The predefined macros name the compiler's version and every CPU feature that it will use."""
    return sorted(_run(compiler, ["-dM", "-E"], "").splitlines())


def _run(compiler: tuple[str, ...], arguments: list[str], source: str) -> str:
    command = [*compiler, *_FLAGS, "-x", "c++", "-", *arguments]
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise TargetError(f"the C++ compiler {compiler[0]} could not start: {error}") from error
    if done.returncode:
        detail = done.stderr.strip()[-500:] or f"exit status {done.returncode}"
        raise TargetError(f"the C++ compiler {compiler[0]} failed: {detail}")
    return done.stdout


def _build(compiler: tuple[str, ...], source: str, flags: tuple[str, ...], entry: Path) -> str:
    if not _is_whole(entry):
        # Built aside and renamed, so that other processes see a whole entry or none.
        with tempfile.TemporaryDirectory(dir=entry.parent) as folder:
            built = Path(folder, entry.name)
            _run(compiler, ["-shared", "-o", str(built), *flags], source)
            code = built.read_bytes()
            built.write_bytes(code + hashlib.sha256(code).digest())
            entry.with_suffix(".cpp").write_text(source, encoding="utf-8")
            built.replace(entry)
    return str(entry)


def _is_whole(entry: Path) -> bool:
    """Loading a truncated library kills the process, so each entry ends in its own checksum."""
    data = entry.read_bytes() if entry.exists() else b""
    return hashlib.sha256(data[:-_DIGEST_SIZE]).digest() == data[-_DIGEST_SIZE:]
