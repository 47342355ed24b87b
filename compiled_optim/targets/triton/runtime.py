"""Every call into Triton: importing it, compiling generated source, and launching on a device's stream."""

import contextlib
import functools
import hashlib
import importlib
import linecache
import re
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from compiled_optim.targets import pinned
from compiled_optim.targets.base import TargetError, summary
from compiled_optim.targets.cpu import cache

OLDEST = (3, 6)
_compiling = threading.Lock()


@functools.cache
def load_triton() -> Any:
    needs = f"the triton target needs Triton {'.'.join(map(str, OLDEST))}, which comes with torch 2.10"
    try:
        triton = importlib.import_module("triton")
        version = triton.__version__
    except Exception as error:  # A broken install fails in many ways.
        raise TargetError(f"{needs}, but importing it gave {summary(error)}") from error
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
        raise TargetError(f"{needs}, but this is Triton {version}")
    return triton


@functools.cache
def is_interpreted() -> bool:
    """Whether Triton runs in its interpreter. It decides that when it is imported."""
    return bool(load_triton().knobs.runtime.interpret)


@functools.cache
def _require_reach(kind: str) -> None:
    """Raise unless Triton runs on this type of device. A kernel would crash on another device's addresses."""
    triton = load_triton()
    try:
        if is_interpreted():
            served = "cpu"
        else:
            with _private_cache():  # The driver compiles a helper.
                served = triton.runtime.driver.active.get_active_torch_device().type
    except Exception as error:
        raise TargetError(f"Triton does not work here, as without a GPU: {summary(error)}") from error
    if served != kind:
        where = "in its interpreter, as TRITON_INTERPRET asks" if is_interpreted() else f"on {served}"
        raise TargetError(f"Triton runs {where}, and cannot reach {kind} tensors")


class Queue:
    """A device and its current stream. Inside `with`, it is the current device, where Triton launches."""

    def __init__(self, device: torch.device) -> None:
        _require_reach(device.type)
        self.device, self.stream, self.is_recording = device, 0, False
        self._driver = None if is_interpreted() else load_triton().runtime.driver.active
        self._switch: Any = None

    def __enter__(self) -> "Queue":
        if (driver := self._driver) is not None:
            interface, index = driver.get_device_interface(), self.device.index or 0
            # Going back by `set_device` would make a context, and take memory, on a device that is not used.
            self._switch = None if driver.get_current_device() == index else interface.device(index)
            if self._switch is not None:
                self._switch.__enter__()
            self.stream = driver.get_current_stream(index)
            self.is_recording = interface.is_current_stream_capturing()
        return self

    def __exit__(self, *_: object) -> None:
        if self._switch is not None:
            self._switch.__exit__(None, None, None)

    def launch(self, launches: list[Callable[[], None]], held: list[Any]) -> None:
        """Run the launches, and only then release `held`, the tensors that they reach by address."""
        with self:
            for launch in launches:
                launch()
        held.clear()

    def upload(self, data: bytes, dtype: torch.dtype) -> Tensor:
        """A copy on the device. torch reuses pinned memory only once the copy from it has been made."""
        source = torch.frombuffer(bytearray(data), dtype=dtype)
        if self._driver is not None:
            source = pinned.MEMORY.copy_of(source, self.is_recording)
        return source.to(self.device, non_blocking=True, copy=True)

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(max(size, 1), dtype=dtype, device=self.device)


class Function:
    """One kernel, compiled and loaded for the current device, so that a launch has nothing left to fail."""

    def __init__(self, kernel: Any, threads: int, *examples: torch.dtype | int) -> None:
        self._kernel = kernel
        self.most_programs = 2**31 - 1
        if is_interpreted():
            return
        target = load_triton().runtime.driver.active.get_current_target()
        # As on the cpu target, nothing is contracted and subnormals are kept: results are IEEE's.
        options = {"num_warps": threads // target.warp_size, "enable_fp_fusion": False}
        if target.backend == "cuda":
            options["enable_reflect_ftz"] = False
        else:  # HIP counts a launch's threads in 32 bits.
            self.most_programs = (2**32 - 1) // threads
        with _private_cache():
            self._kernel = kernel.warmup(*examples, grid=(1,), **options)
            self._kernel[1, 1, 1]  # Loads it, and builds its launcher.

    def bind(self, queue: Queue, programs: int, *arguments: Tensor | int) -> Callable[[], None]:
        """The launch, ready to be made. It keeps its arguments alive."""
        if programs > self.most_programs:
            raise TargetError(f"{programs} blocks are more than one launch can have on this device")
        launch = self._kernel[programs, 1, 1]
        if is_interpreted():
            return functools.partial(_interpret, launch, arguments)
        return functools.partial(launch, *arguments, stream=queue.stream)


def _interpret(launch: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    # The interpreter computes with NumPy, which would warn of lanes whose results are discarded.
    with importlib.import_module("numpy").errstate(all="ignore"):
        launch(*arguments)


@functools.cache
def load_source(source: str) -> Any:
    load_triton()
    return module_from(source)


def module_from(source: str) -> Any:
    """Generated source as a module. Triton reads its text through `linecache`, so no file is made."""
    name = f"compiled_optim_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    loaded, filename = types.ModuleType(name), f"<{name}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec", dont_inherit=True), vars(loaded))
    return loaded


@contextlib.contextmanager
def _private_cache() -> Iterator[None]:
    """Triton loads the libraries in its cache into this process, so ours go where only this user writes."""
    settings = load_triton().knobs.cache
    with _compiling, settings.scope(), contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(cache.open_cache(cache.cache_root()))
            (folder / "triton").mkdir(mode=0o700, exist_ok=True)
        except OSError:
            folder = stack.enter_context(cache.temporary_cache())
        settings.dir = str(folder.resolve() / "triton")  # Its index holds whole paths.
        yield
