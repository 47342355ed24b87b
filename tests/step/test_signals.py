"""A signal leaves a whole step or none, wherever it lands."""

import contextlib
import copy
import faulthandler
import signal
import sys
import threading

import pytest
import torch

import compiled_optim as co
from compiled_optim.state.signals import uninterrupted
from tests.support.processes import in_new_process
from tests.support.twins import give_gradients, parameters


def everything(optimizer):
    groups = optimizer.param_groups
    tensors = [[p.detach(), *optimizer.state.get(p, {}).values()] for g in groups for p in g["params"]]
    return [[t.float().tolist() for t in row] for row in tensors], [float(g.get("step", 0)) for g in groups]


def signalled(function, after_calls):
    """Send SIGINT once `function` has made or ended that many calls. False if it returned before."""
    calls = iter(range(after_calls, -1, -1))

    def count(*_):
        if next(calls, None) == 0:
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(count)
        function()
        sys.setprofile(None)
    except KeyboardInterrupt:
        sys.setprofile(None)
        return True
    assert next(calls, None) is not None, "the signal was lost"
    return False


def interrupt_everywhere(name, target, options, captures):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    params = parameters([(5,), (3, 2)])
    give_gradients(params)
    optimizer = co.compile_step(getattr(co, name)([{"params": [p]} for p in params], **options), target)
    step = co.capture(optimizer) if captures else optimizer.step
    for _ in range(5):  # From then on, each step makes the same calls.
        step()
    twin, outcomes = copy.deepcopy(optimizer), set()
    for own, param in zip(twin.param_groups, params, strict=True):
        own["params"][0].grad = param.grad
    before, was_stopped, calls = everything(twin), True, 0
    twin.step()
    while was_stopped:
        was_stopped, calls = signalled(step, calls), calls + 7
        is_whole = everything(optimizer) == everything(twin)
        assert is_whole or everything(optimizer) == before, f"torn after {calls} calls"
        outcomes.add((was_stopped, is_whole))
        if is_whole:
            before = everything(twin)
            twin.step()
    return outcomes


@pytest.mark.parametrize(
    ("name", "target", "options", "captures"),
    [
        ("AdamW", "cpu", {}, False),
        ("NAdam", "eager", {}, False),
        ("FusedAdam", "eager", {}, False),
        ("FusedAdam", "eager", {"capturable": True}, True),
    ],
)
def test_ctrl_c_at_any_point(name, target, options, captures):
    # In its main thread, where alone handlers run.
    outcomes = in_new_process(interrupt_everywhere, name, target, options, captures)
    assert outcomes == {(True, False), (True, True), (False, True)}


def hold_and_restore(path):
    events = []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: events.append("saved"))

    def write(*numbers):
        for number in numbers:
            signal.raise_signal(number)
        events.append("written")

    with pytest.raises(KeyboardInterrupt):
        uninterrupted(lambda: write(signal.SIGINT, signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        uninterrupted(lambda: write(signal.SIGINT, signal.SIGINT))
    assert events == ["written", "saved"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    with open(path, "w", encoding="utf-8") as file, contextlib.suppress(KeyboardInterrupt):
        faulthandler.register(signal.SIGINT, file, chain=True)  # A native handler, on top of Python's.
        uninterrupted(write)
        signal.raise_signal(signal.SIGINT)

    thread = threading.Thread(target=uninterrupted, args=[lambda: events.append("in a thread")])
    thread.start()
    thread.join()
    return events[-1]


def test_handlers_run_afterwards_and_stay_installed(tmp_path):
    assert in_new_process(hold_and_restore, tmp_path / "dump") == "in a thread"
    assert "hold_and_restore" in (tmp_path / "dump").read_text(encoding="utf-8")


def test_an_error_in_the_write_reaches_the_caller():
    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(RuntimeError, match="size"):
        uninterrupted(lambda: torch.ones(2).add_(torch.ones(3)))
    assert signal.getsignal(signal.SIGINT) is before
