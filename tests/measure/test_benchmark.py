"""`co.benchmark`, and its command."""

import json
import runpy
import sys

import pytest
import torch

import compiled_optim as co
from compiled_optim.measure import memory
from compiled_optim.measure.timing import uncertainty
from compiled_optim.targets.base import Launch
from compiled_optim.targets.cpu.target import CpuTarget
from tests.support.twins import assert_unchanged, parameters, snapshot, train

NEAREST = "nearest in torch: AdamW"


@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (torch.optim.AdamW, ["eager", "compiled", "torch, fused=True"]),
        (
            lambda params: co.AdamW(params, max_grad_norm=1.0, state_dtype="int8"),
            ["eager", "compiled", NEAREST],
        ),
        (
            lambda params: co.compile_step(torch.optim.SGD(params, 0.1), max_grad_norm=1.0),
            ["eager", "compiled", "torch, fused=True"],
        ),
    ],
)
def test_it_leaves_everything_as_it_was(make, rows, capsys):
    optimizer = train(make(params := parameters()), range(2))
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_pre_hook(lambda *_: pytest.fail("a hook ran"))
    params[0].grad, before, rng = None, snapshot(optimizer), torch.get_rng_state()
    result = co.benchmark(optimizer, rounds=3)
    assert_unchanged(optimizer, before)
    assert torch.equal(torch.get_rng_state(), rng) and params[0].grad is None
    assert [row["name"] for row in json.loads(result.to_json())["rows"]] == rows
    assert "-> cpu" in result.explanation and "speedup" in str(result) and "timing" in capsys.readouterr().err


class Squashed(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.squash, self.apply = torch.tanh, self.descend

    @torch.no_grad()
    def descend(self):
        for param in self.param_groups[0]["params"]:
            param.sub_(self.squash(param.grad))

    def step(self):
        self.apply()


def test_an_optimizer_may_hold_functions_but_none_may_reach_the_original():
    optimizer = train(Squashed(parameters([(4,)])), range(1))
    before = snapshot(optimizer)
    assert [row.name for row in co.benchmark(optimizer, rounds=2).rows] == ["eager", "compiled", NEAREST]
    optimizer.apply = lambda: optimizer.descend()
    with pytest.raises(ValueError, match="cannot copy 'apply'"):
        co.benchmark(optimizer, rounds=2)
    assert_unchanged(optimizer, before)


def test_a_wrong_step_is_not_timed(monkeypatch):
    monkeypatch.setattr(CpuTarget, "prepare", lambda _, bucket: Launch(list))
    with pytest.raises(RuntimeError, match=r"'compiled' is .* away from the eager weights"):
        co.benchmark(torch.optim.AdamW(parameters()), rounds=2)


def test_steps_that_do_nothing_are_not_timed():
    (param,) = parameters([(8,)])
    param.grad = torch.full_like(param, float("nan"))
    with pytest.raises(ValueError, match="moved no weight"):
        co.benchmark(co.AdamW([param], skip_nonfinite=True), rounds=2)


def test_decoupled_gradients_are_stepped():
    result = co.benchmark(co.FusedAdam(parameters([(8,)]), use_decoupled_grad=True), rounds=2)
    assert "1 tensors, 8 elements -> cpu" in result.explanation


def test_a_cap_on_memory_counts(monkeypatch):
    cap = memory._status_bytes("VmSize") + 2**30
    monkeypatch.setattr("resource.getrlimit", lambda kind: (cap, cap))
    with pytest.raises(MemoryError, match=r"2\.0 GiB of 1\.0 free"):
        memory.require_room(2**31, "cpu", "the weights")


def test_it_says_when_there_is_no_room(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 100)
    with pytest.raises(MemoryError, match="no room on cpu for 3 copies"):
        co.benchmark(torch.optim.AdamW(parameters()))


def test_a_ratio_is_known_once_there_are_enough_rounds():
    noise = (1 + 0.2 * torch.randn(2, 400).tanh()).tolist()
    assert uncertainty([row[:7] for row in noise]) > 0.05 > uncertainty(noise)


def command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["compiled_optim", "bench", "--rounds", "2", *map(str, arguments)])
    runpy.run_module("compiled_optim", run_name="__main__")


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "its_layers.py").write_text("import torch\nlayer = torch.nn.Linear(30, 4)")
    (tmp_path / "net.py").write_text("from its_layers import layer\ndef make(): return layer")
    files = "--json", tmp_path / "a.json", "--plot", tmp_path / "a.png"
    command(monkeypatch, "--model", f"{tmp_path}/net.py:make", "--set", "lr=0.1", "state_dtype=int8", *files)
    assert "AdamW on cpu: 2 tensors, 124 elements" in capsys.readouterr().out
    assert (
        json.loads(files[1].read_text())["rows"][1]["difference"] < 0.01
        and files[3].read_bytes()[1:4] == b"PNG"
    )


def test_the_command_sorts_a_models_weights_for_muon(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    layers = "nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 2))"
    (tmp_path / "net.py").write_text(f"from torch import nn\ndef make(): return {layers}")
    command(monkeypatch, "--model", f"{tmp_path}/net.py:make", "--optimizer", "Muon")
    printed = capsys.readouterr().out
    assert "Muon on cpu: 4 tensors" in printed and "AdamW(" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shapes", "3by4"], "not a shape"),
        (["--shapes", "3x4*2", "--optimizer", "Adamm"], "no optimizer 'Adamm'"),
        (["--model", "missing.py:make"], "Cannot load"),
        (["--shapes", "3", "--set", "lr=-1"], "Invalid learning rate"),
        (["--shapes", "3", "--set", "lr=0"], "moved no weight"),
        (["--shapes", "1000000x1000000"], "no room on cpu for the weights"),
        (["--shapes", "4096x4096*100000"], "no room on cpu for the weights"),
        (["--shapes", "1*100000000000"], "the limit is 100,000"),
        (["--shapes", "9" * 5000], "not a shape"),
        (["--shapes", "3", "--device", "nonsense"], "nonsense"),
        (["--shapes", "3", "--optimizer", "SparseAdam"], "dense gradients"),
        (["--shapes", "3", "--json", "."], "is a folder"),
    ],
)
@pytest.mark.filterwarnings("ignore::compiled_optim.FallbackWarning")
def test_bad_arguments_are_named(arguments, message, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        command(monkeypatch, *arguments)
    assert message in capsys.readouterr().err
