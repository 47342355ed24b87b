"""Compiles C++ source to a shared library, through a cache on disk."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import threading
import warnings
from pathlib import Path

from compiled_optim.targets.base import FallbackWarning, TargetError
from compiled_optim.targets.cpu import cache

_X86 = platform.machine() in ("x86_64", "AMD64")
# No fast-math and no contraction: results are IEEE's, whichever lane or thread computes them.
_FLAGS = (
    *(
        "-std=c++17",
        "-O3",
        "-fopenmp",
        "-fPIC",
        "-ffp-contract=off",
        "-Wno-psabi",
        "-fno-math-errno",
        "-fno-trapping-math",
    ),
    "-march=native" if _X86 else "-mcpu=native",
)
# torch's setting for narrower x86 registers holds for our kernels too.
_NARROWED = {"avx2": ("-mno-avx512f",), "default": ("-mno-sse3",)} if _X86 else {}
# On x86, GCC by default leaves long chains of vector ops in the order that they were written.
_GCC_REORDER = ("-fschedule-insns", "-fsched-pressure") if _X86 else ()
_NO_ROOM = ("No space left on device", "Disk quota exceeded", "File too large", "File size limit exceeded")
_warned_about: dict[Path, object] = {}

# A process forked while the compiler is being started would hold its pipes open, and we would wait on them.
_starting = threading.Lock()
if os.name == "posix":
    os.register_at_fork(
        before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
    )


def load_library(
    source: str, flags: tuple[str, ...] = (), loader: type[ctypes.CDLL] = ctypes.CDLL, reorder: bool = False
) -> ctypes.CDLL:
    if os.name != "posix":
        raise TargetError("the cpu target needs a POSIX system")
    compiler = (*_find_compiler(), *_NARROWED.get(os.environ.get("ATEN_CPU_CAPABILITY", ""), ()))
    macros = _toolchain(compiler)
    if reorder and "#define __clang__ 1" not in macros:
        flags = (*_GCC_REORDER, *flags)
    recipe = (source, _FLAGS, flags, compiler[1:], macros, platform.libc_ver())
    name = f"{hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]}.so"
    root = cache.cache_root()
    try:
        with cache.open_cache(root) as folder:
            return _load(compiler, source, flags, loader, folder / name)
    except (OSError, TargetError) as error:  # Only a second try shows whether the folder was to blame.
        problem = _cause(error)
    try:
        with cache.temporary_cache() as folder:
            library = _load(compiler, source, flags, loader, folder / name)
    except OSError as error:
        raise TargetError(
            f"neither the kernel cache {root} ({problem}) nor a temporary folder ({_cause(error)}) is usable"
        ) from error
    mark = object()
    if _warned_about.setdefault(root, mark) is mark:  # Atomic, since two threads may be building.
        warnings.warn(
            f"compiled_optim cannot use its kernel cache {root} ({problem}), so each process "
            "compiles again. Set COMPILED_OPTIM_CACHE_DIR to a folder that only you can write to.",
            FallbackWarning,
            stacklevel=2,
        )
    return library


def _cause(error: Exception) -> str:
    """An error's text without file names, so that the same cause gives the same warning for every kernel."""
    return getattr(error, "strerror", None) or re.sub(r"^\S+\.so: ", "", str(error))


def _load(
    compiler: tuple[str, ...], source: str, flags: tuple[str, ...], loader: type[ctypes.CDLL], entry: Path
) -> ctypes.CDLL:
    if cache.is_sound(entry):
        with contextlib.suppress(OSError):  # It may have been linked against another system's libraries.
            return loader(str(entry))
        entry.unlink(missing_ok=True)
    with cache.workspace(entry.parent) as folder:
        (folder / "kernel.cpp").write_text(source, encoding="utf-8")
        _run(compiler, ["kernel.cpp", "-shared", "-o", "kernel.so", *flags], folder)
        cache.store(folder / "kernel.so", folder / "kernel.cpp", entry)
    return loader(str(entry))


def _find_compiler() -> tuple[str, ...]:
    chosen = os.environ.get("CXX", "").strip()
    if chosen:
        candidates = [[chosen] if shutil.which(chosen) else shlex.split(chosen)]
    else:
        candidates = [["g++"], ["clang++"], ["c++"]]
    for program, *arguments in candidates:
        if path := shutil.which(program):
            return (os.path.abspath(path), *arguments)
    looked_for = f"CXX is {chosen!r}" if chosen else "looked for g++, clang++ and c++"
    raise TargetError(f"no C++ compiler was found ({looked_for}); install one or set CXX")


@functools.cache
def _toolchain(compiler: tuple[str, ...]) -> list[str]:
    """The predefined macros name the compiler's version and every CPU feature that it will use."""
    return sorted(_run(compiler, ["-x", "c++", "-", "-dM", "-E"]).splitlines())


def _run(compiler: tuple[str, ...], arguments: list[str], folder: Path | None = None) -> str:
    # The compiler's temporary files stay in `folder` too, and so are swept with it.
    environment = {**os.environ, "LC_ALL": "C", **({"TMPDIR": "."} if folder else {})}
    try:
        with _starting:
            process = subprocess.Popen(
                [*compiler, *_FLAGS, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=folder,
                env=environment,
                errors="replace",
            )
    except OSError as error:
        raise TargetError(f"the C++ compiler {compiler[0]} could not start: {_cause(error)}") from error
    with process:
        try:
            output, errors = process.communicate()
        finally:
            process.kill()  # Does nothing unless we were interrupted.
    if not process.returncode:
        return output
    if folder and (lack := next((text for text in _NO_ROOM if text in errors), None)):
        raise OSError(lack)
    detail = errors.strip()[-500:] or f"exit status {process.returncode}"
    raise TargetError(f"the C++ compiler {compiler[0]} failed: {detail}")
