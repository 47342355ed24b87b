"""Where compiled libraries are kept. They run in the user's process, so nobody else may write there."""

import contextlib
import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_DIGEST_SIZE = hashlib.sha256().digest_size
_WORKSPACE_PREFIX = "compiled_optim-build-"
# A build takes seconds. Age, unlike a lock or a process id, also tells on a folder that machines share.
_ABANDONED_AFTER_SECONDS = 3600


def cache_root() -> Path:
    if chosen := os.environ.get("COMPILED_OPTIM_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "compiled_optim"
    ).absolute()


@contextlib.contextmanager
def open_cache(root: Path) -> Iterator[Path]:
    """`root`, or this user's own folder inside it if others can write to `root`."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(root.stat()):
        root = root / f"user-{os.geteuid()}"
        root.mkdir(mode=0o700, exist_ok=True)
    with _held(root) as folder:
        _sweep(folder)
        yield folder


@contextlib.contextmanager
def temporary_cache() -> Iterator[Path]:
    parent = Path(tempfile.gettempdir())
    _sweep(parent)
    with workspace(parent) as made, _held(made) as folder:
        yield folder


@contextlib.contextmanager
def workspace(parent: Path) -> Iterator[Path]:
    # Not TemporaryDirectory: a forked child would delete it on exit, under its parent's compiler.
    folder = tempfile.mkdtemp(prefix=_WORKSPACE_PREFIX, dir=parent)
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def is_sound(entry: Path) -> bool:
    """Whether an entry is private and matches its checksum. Loading a truncated library kills the process."""
    try:
        status = entry.lstat()
        # Someone may have left a file here before the folder was made private.
        data = entry.read_bytes() if stat.S_ISREG(status.st_mode) and _is_private(status) else b""
    except OSError:
        return False
    return _checksum(entry, data[:-_DIGEST_SIZE]) == data[-_DIGEST_SIZE:]


def store(library: Path, source: Path, entry: Path) -> None:
    """Moves both files in by renaming, so that other processes see a whole entry or none."""
    checksum = _checksum(entry, library.read_bytes())
    with library.open("ab") as file:
        file.write(checksum)
    for made, name in ((source, entry.with_suffix(".cpp")), (library, entry)):
        made.chmod(made.stat().st_mode & 0o700)
        # Another process may have been faster, and NFS takes a replaced file away from those who run it.
        if not is_sound(entry):
            made.replace(name)


def _checksum(entry: Path, code: bytes) -> bytes:
    """Covers the name, so that one kernel is never taken for another."""
    return hashlib.sha256(entry.name.encode() + code).digest()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@contextlib.contextmanager
def _held(folder: Path) -> Iterator[Path]:
    """Open a private folder, and yield a path to it that stays valid even if someone swaps the folder."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_private(os.fstat(descriptor)):
            raise PermissionError(f"{folder} belongs to another user, or others can write to it")
        by_descriptor = Path(f"/proc/self/fd/{descriptor}")
        yield by_descriptor if by_descriptor.is_dir() else folder
    finally:
        os.close(descriptor)


def _sweep(parent: Path) -> None:
    """Removes the workspaces of processes that were killed while compiling."""
    for folder in parent.glob(f"{_WORKSPACE_PREFIX}*"):
        with contextlib.suppress(OSError):  # Another process may be sweeping too.
            status = folder.lstat()
            if _is_private(status) and time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(folder)
