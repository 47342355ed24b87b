"""Steps beside other threads, and in and around forked processes. A hang fails instead of stalling."""

import multiprocessing
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import compiled_optim as co
from compiled_optim.step import native_scan
from tests.support.processes import compiler_wrapper, in_new_process, wait_until
from tests.support.twins import Twins, parameters

# Enough in all for our kernel to start OpenMP threads, while torch starts none for tensors this small.
MANY_SMALL = [(64,)] * 600
# Less than a process is given, so that the failure says which one hangs.
CHILD_PATIENCE = 60


def train(twins):
    return [bucket.target for bucket in twins.step(3).check().report.buckets]


def train_in_two_threads(names):
    warnings.simplefilter("error", co.FallbackWarning)
    torch.set_num_threads(2)
    sys.setswitchinterval(1e-5)
    both_ready = threading.Barrier(2)
    call = torch.nn.Module.__call__

    def run(name):
        twins = Twins(name, parameters(MANY_SMALL), weight_decay=0.1)
        both_ready.wait()
        return train(twins.step(5))

    with ThreadPoolExecutor(2) as pool:
        targets = list(pool.map(run, names))
    # Tracing patches this, and two traces that overlap can each restore the other's patch.
    assert torch.nn.Module.__call__ is call
    return targets


@pytest.mark.parametrize("names", [("AdamW", "AdamW"), ("AdamW", "SGD")], ids=["one kind", "two kinds"])
def test_two_threads_compile_and_step_at_once(names, tmp_path):
    targets = in_new_process(train_in_two_threads, names, COMPILED_OPTIM_CACHE_DIR=tmp_path)
    assert targets == [["cpu"], ["cpu"]]


def compile_beside_a_running_model():
    sys.setswitchinterval(1e-5)
    model, inputs = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()), torch.ones(3)
    expected, twins = model(inputs), Twins()
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train, twins)
        while not training.done():
            assert torch.equal(model(inputs), expected)
        return training.result()


def test_compiling_does_not_disturb_a_model_in_another_thread():
    assert in_new_process(compile_beside_a_running_model) == ["cpu"]


def loader(**options):
    return DataLoader(torch.arange(8.0), 2, num_workers=2, multiprocessing_context="fork", **options)


def load_between_steps():
    torch.set_num_threads(2)
    twins, seen = Twins(params=parameters(MANY_SMALL)).step(2), []
    for _ in range(2):
        for batch in loader():
            twins.step()
            seen += batch.tolist()
    return seen, train(twins)


def test_loader_workers_forked_after_compiled_steps():
    assert in_new_process(load_between_steps) == ([*range(8)] * 2, ["cpu"])


def in_forked_child(function):
    context = multiprocessing.get_context("fork")
    answers, theirs = context.Pipe(duplex=False)
    context.Process(target=lambda: theirs.send(function())).start()
    theirs.close()
    assert answers.poll(CHILD_PATIENCE), "the forked child hangs"
    return answers.recv()


def step_in_a_child_and_its_parent():
    torch.set_num_threads(2)
    twins = Twins(params=parameters(MANY_SMALL)).step(2)

    def child():
        clipped = Twins("SGD", parameters(MANY_SMALL), max_grad_norm=1e9)
        return train(twins) + train(clipped)

    return in_forked_child(child) + train(twins)


def test_a_forked_child_takes_compiled_steps():
    assert in_new_process(step_in_a_child_and_its_parent) == ["cpu"] * 3


def fork_during_the_background_build(folder, child_steps):
    """Only the build runs beside a fork. A thread that drew numbers could leave torch's generator locked."""
    targets = train(twins := Twins())
    wait_until((folder / "building").exists)
    # The workers outlive the build, which must not wait for anything that they inherited.
    batches = iter(loader(persistent_workers=True))
    assert torch.cat(list(batches)).tolist() == [*range(8)]
    try:
        targets += in_forked_child(lambda: train(Twins())) if child_steps else []
    finally:
        (folder / "go").touch()
    assert not isinstance(native_scan.loading().result(CHILD_PATIENCE), str)
    return targets + train(twins)


@pytest.mark.parametrize("child_steps", [False, True], ids=["loader workers", "a child that steps"])
def test_a_fork_during_the_background_build(child_steps, tmp_path):
    # Holds back the first build that links against torch, which is the scan's.
    hold = f"""case " $* " in *" -lc10 "*)
        mkdir "{tmp_path}/building" && until [ -e "{tmp_path}/go" ]; do sleep 0.1; done;; esac"""
    environment = {
        "CXX": compiler_wrapper(tmp_path / "cxx", hold),
        "COMPILED_OPTIM_CACHE_DIR": tmp_path / "cache",
    }
    targets = in_new_process(fork_during_the_background_build, tmp_path, child_steps, **environment)
    assert targets == ["cpu"] * (2 + child_steps)
