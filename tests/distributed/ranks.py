"""Two gloo processes on the loopback interface, which run one test after another."""

import datetime
import functools
import importlib
import inspect
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

import compiled_optim as co
from compiled_optim.step import native_scan
from tests.support.collector import collect_seldom, start_afresh
from tests.support.stack_room import with_stack_room

WORLD = 2
# Generous, since one rank may wait while the other compiles on a busy machine.
SECONDS = 600
SKIPPED = "skipped"


def on_two_ranks(test):
    """Run the test's body in both processes. Its arguments, fixtures included, must pickle."""

    @functools.wraps(test)
    def in_parent(ranks, **arguments):
        ranks.run(test.__module__, test.__name__, arguments)

    own = inspect.signature(test).parameters.values()
    fixture = inspect.Parameter("ranks", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    in_parent.__signature__ = inspect.Signature([fixture, *own])
    return in_parent


def in_both(ranks, function, **arguments):
    """For a test that also has a part in the parent. Returns each rank's result."""
    return ranks.run(function.__module__, function.__name__, arguments)


def ranks_with(packages, tmp_path_factory):
    """For a fixture: a pair that can import from the folder `packages`. What those patch stays patched."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(packages)])
        pool = Ranks(tmp_path_factory.mktemp("rendezvous"))
        yield pool
        pool.stop()


class Ranks:
    def __init__(self, folder):
        self._folder, self._processes, self._pipes = folder, [], []

    def run(self, module, name, arguments):
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send((module, name, arguments))
            return self._results()
        except BaseException:
            self.stop()  # The other rank may be stuck in a collective.
            raise

    def stop(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []

    def _start(self):
        # The fork server imports torch once, for both ranks and for any restart.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "compiled_optim"])
        store = os.path.join(tempfile.mkdtemp(dir=self._folder), "store")
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _results(self):
        results, deadline = {}, time.monotonic() + SECONDS
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                pytest.fail(f"No answer within {SECONDS} s", pytrace=False)
            for pipe in ready:
                try:
                    failure, results[pipe] = pipe.recv()
                except EOFError:
                    failure = "The process died"
                if failure == SKIPPED:
                    pytest.skip(results[pipe])
                if failure:
                    pytest.fail(f"On rank {self._pipes.index(pipe)}:\n{failure}", pytrace=False)
        return [results[pipe] for pipe in self._pipes]


def _teach_gloo_to_average():
    """FSDP2 asks its collectives for a mean. Where gloo has none, it sums or raises."""
    mean = torch.zeros(1)
    dist.reduce_scatter_tensor(mean, torch.ones(WORLD), dist.ReduceOp.AVG)
    if mean.item() == 1:
        return

    def averaging(collective, *args, op=dist.ReduceOp.SUM, group=None, **kwargs):
        if op != dist.ReduceOp.AVG:
            return collective(*args, op=op, group=group, **kwargs)
        collective(*args, group=group, **kwargs)
        (args[0] if args else kwargs["output"]).div_(dist.get_world_size(group))

    for name in ("reduce_scatter_tensor", "all_reduce"):
        setattr(dist, name, functools.partial(averaging, getattr(dist, name)))


def _serve(rank, store, pipe):
    collect_seldom()
    os.environ["GLOO_SOCKET_IFNAME"] = next(n for _, n in socket.if_nameindex() if n in ("lo", "lo0"))
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, WORLD, rank)
    _teach_gloo_to_average()
    native_scan.loading().result()  # So that every run of a test takes the same way.
    while True:
        try:
            module, name, arguments = pipe.recv()
        except EOFError:
            return
        try:
            function = inspect.unwrap(getattr(importlib.import_module(module), name))
            start_afresh()
            with warnings.catch_warnings():
                warnings.simplefilter("error", co.FallbackWarning)
                pipe.send((None, with_stack_room(function, **arguments)))
        except pytest.skip.Exception as skip:
            pipe.send((SKIPPED, skip.msg))
        except BaseException:  # pytest's own failures are not Exceptions.
            pipe.send((traceback.format_exc(), None))
