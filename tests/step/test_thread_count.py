"""`compile_step(threads=...)`, and a rank's share of the cores."""

import copy
import os

import pytest
import torch

import compiled_optim as co
from compiled_optim.targets.cpu import threads
from tests.support.twins import Twins, parameters, train


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """32 cores of two hardware threads each. Returns a function that places this process on it."""
    for number in range(64):
        (folder := tmp_path / f"devices/system/cpu/cpu{number}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{number % 32},{number % 32 + 32}\n")
    monkeypatch.setattr(threads, "_SYSTEM", tmp_path)
    for name in threads._LOCAL_RANKS:
        monkeypatch.delenv(name, raising=False)

    def place(rank=range(64), launcher=range(64), files=(), **variables):
        monkeypatch.setattr(
            os, "sched_getaffinity", lambda pid: set(launcher if pid else rank), raising=False
        )
        for name, text in dict(files).items():
            (path := tmp_path / "fs/cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return place


@pytest.mark.parametrize(
    ("placed", "share"),
    [
        ({}, 32),
        ({"LOCAL_WORLD_SIZE": "8"}, 4),
        ({"LOCAL_WORLD_SIZE": "8", "rank": range(4)}, 4),
        ({"LOCAL_WORLD_SIZE": "8", "rank": range(16)}, 4),
        ({"LOCAL_WORLD_SIZE": "8", "rank": range(16), "launcher": range(16)}, 2),
        ({"LOCAL_SIZE": "2", "files": {"cpu.max": "650000 100000\n"}}, 3),
        ({"files": {"cpu.max": "max 100000\n"}}, 32),
        ({"files": {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}}, 1),
        ({"files": {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}}, 32),
        ({"LOCAL_WORLD_SIZE": "", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, 8),
    ],
    ids=str,
)
def test_auto_is_the_ranks_share_of_the_cores(machine, placed, share):
    machine(**placed)
    optimizer = co.compile_step(co.AdamW(parameters()), threads="auto")
    assert co.explain(train(optimizer, [0])).threads == share


def test_explain_says_when_a_large_step_leaves_cores_idle(machine):
    machine(LOCAL_WORLD_SIZE="8")
    small, large = (co.compile_step(co.AdamW(parameters([(size,)])), threads=1) for size in (64, 1 << 22))
    assert "idle" not in str(co.explain(train(small, [0])))
    assert "threads: 1\n  3 of this rank's cores are idle" in str(co.explain(train(large, [0])))
    assert co.explain(train(co.compile_step(large, threads="auto"), [1])).idle_cores == 0


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it counts threads as Linux lists them")
def test_the_kernel_takes_that_many_threads_and_torch_keeps_its_count():
    twins, before = Twins(params=parameters([(1 << 20,)])).step(), torch.get_num_threads()
    wanted = len(os.listdir("/proc/self/task")) + 3
    co.compile_step(twins.optimizer, threads=wanted)
    twins.run = lambda: (twins.optimizer.step(), seen.append(len(os.listdir("/proc/self/task"))))
    seen = []
    twins.step().check()
    assert seen[0] >= wanted and torch.get_num_threads() == before


def test_the_count_outlasts_copies_and_further_calls():
    optimizer = co.compile_step(co.compile_step(co.AdamW(parameters()), threads="3"), strict=True)
    assert co.explain(train(copy.deepcopy(optimizer), [0])).threads == 3
    torch.compile(train(optimizer, [0]).step)()
    assert co.explain(optimizer).threads == 3
    assert co.explain(train(co.compile_step(optimizer, threads=0), [0])).threads == torch.get_num_threads()


@pytest.mark.parametrize("value", [-1, 2.5, True, "all", 10**6])
def test_a_bad_count_is_refused(value):
    with pytest.raises(ValueError, match="threads must be"):
        co.compile_step(co.AdamW(parameters()), threads=value)
