"""Processes that have compiled nothing yet, forked from one that has only imported torch."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback

import pytest

from tests.support.collector import collect_seldom
from tests.support.stack_room import with_stack_room

# Only a hang takes this long.
PATIENCE = 120
_context = multiprocessing.get_context("forkserver")
# Not compiled_optim, which would know that it had been forked.
_context.set_forkserver_preload(["pytest", "torch._dynamo", "torch.testing"])


class Process:
    """Runs `function(*args)` with more environment variables. Leaving the block kills all it started."""

    def __init__(self, function, *args, **environment):
        self._answers, theirs = _context.Pipe(duplex=False)
        variables = {**os.environ, **{name: str(value) for name, value in environment.items()}}
        self._process = _context.Process(target=_serve, args=(theirs, variables, function, args))
        self._process.start()
        theirs.close()

    def result(self):
        if not self._answers.poll(PATIENCE):
            pytest.fail("the process hangs")
        failure, value = self._answers.recv()
        if failure:
            pytest.fail(failure, pytrace=False)
        return value

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._answers.close()


def in_new_process(function, *args, **environment):
    with Process(function, *args, **environment) as process:
        return process.result()


def _serve(answers, variables, function, args):
    collect_seldom()
    os.setpgid(0, 0)
    os.environ.clear()
    os.environ.update(variables)
    try:
        answers.send((None, with_stack_room(function, *args)))
    except Exception:
        answers.send((traceback.format_exc(), None))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def compiler_wrapper(path, before_build="", flags=""):
    """A `CXX` that runs shell code before each build. Asking it for its macros is not a build."""
    real = os.environ.get("CXX") or "c++"
    script = f'#!/bin/sh\ncase " $* " in *" -shared "*)\n{before_build}\n;; esac\nexec {real} "$@" {flags}\n'
    path.write_text(script, encoding="utf-8")
    path.chmod(0o700)
    return path
