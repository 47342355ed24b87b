"""Decorators that run a test in a process that has Triton, where it interprets or compiles.

The test's arguments are pickled, so it takes no fixture but `monkeypatch`.
"""

import functools
import importlib
import inspect
import multiprocessing
import os
import sys
import traceback
import warnings

import pytest

from tests.support.collector import collect_seldom
from tests.support.stack_room import with_stack_room
from tests.targets.triton.install import triton_folder

# Only a hang takes this long.
_PATIENCE = 300
_workers = {}


def _in_worker(interpret, test):
    @functools.wraps(test)
    def run(**arguments):
        if sys.platform != "linux":
            pytest.skip("Triton is built only for Linux")
        if interpret not in _workers:
            _workers[interpret] = _start(interpret)
        process, pipe = _workers.pop(interpret)
        arguments.pop("monkeypatch", None)
        pipe.send((test.__module__, test.__name__, arguments))
        if not pipe.poll(_PATIENCE):
            process.kill()
            pytest.fail("the worker hangs")
        failure = pipe.recv()
        _workers[interpret] = process, pipe
        if failure:
            pytest.fail(failure, pytrace=False)

    return run


interpreted = functools.partial(_in_worker, True)
compiled = functools.partial(_in_worker, False)


def _start(interpret):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, str(triton_folder()), interpret), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe, folder, interpret):
    collect_seldom()
    sys.path.insert(0, folder)
    caches = os.environ["COMPILED_OPTIM_TEST_CACHES"]
    os.environ.update(TRITON_INTERPRET=str(int(interpret)), TRITON_HOME=caches, CUDA_VISIBLE_DEVICES="")
    import torch

    from compiled_optim import FallbackWarning
    from compiled_optim.step import native_scan

    native_scan.loading().result()

    while True:
        try:
            module, name, arguments = pipe.recv()
        except EOFError:
            return
        try:
            test = getattr(importlib.import_module(module), name).__wrapped__
            with pytest.MonkeyPatch.context() as monkeypatch, warnings.catch_warnings():
                warnings.simplefilter("error", FallbackWarning)
                if "monkeypatch" in inspect.signature(test).parameters:
                    arguments["monkeypatch"] = monkeypatch
                torch.manual_seed(0)
                with_stack_room(test, **arguments)
            pipe.send(None)
        except (Exception, pytest.fail.Exception):
            pipe.send(traceback.format_exc())
