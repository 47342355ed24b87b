"""Runs a function in a process that has compiled nothing."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

_CACHE_VARIABLES = ("COMPILED_OPTIM_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def run_in_fresh_process(function: Callable[[], Result], caches: str | None = None) -> Result:
    """Its caches start empty, unless `caches` is a folder that an earlier call has filled."""
    # Forking from a server that has done nothing but these imports saves seconds per process. Building
    # any torch optimizer imports Dynamo, so leaving that out of the first call favours no row.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    with (
        tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as folder,
        ProcessPoolExecutor(1, context, initializer=_keep_caches_in, initargs=(caches or folder,)) as pool,
    ):
        return pool.submit(function).result()


def _keep_caches_in(folder: str) -> None:
    for variable in _CACHE_VARIABLES:
        os.environ[variable] = os.path.join(folder, variable.lower())
    # Inductor keeps precompiled headers under the temporary folder, wherever its cache is.
    os.environ["TMPDIR"] = tempfile.tempdir = folder
