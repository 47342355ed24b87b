"""A step that keeps its buckets notices every change that Python's checks would."""

import gc
import threading
import weakref

import pytest
import torch

import compiled_optim as co
from compiled_optim.step.native_scan import NativeScan
from compiled_optim.step.steady import SteadyStep
from tests.support.configurations import FORMATS
from tests.support.twins import give_gradients, parameters, snapshot


def _params(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def _resize(optimizer):
    param = _params(optimizer)[1]
    for tensor in (param, param.grad, *optimizer.state[param].values()):
        if isinstance(tensor, torch.Tensor) and tensor.dim():
            tensor.data = tensor.data[:7].clone()


def _swap(optimizer):
    """These two have the same size, so only their addresses tell them apart."""
    first, last = optimizer.param_groups[0]["params"], optimizer.param_groups[-1]["params"]
    first[0], last[-1] = last[-1], first[0]


def _add_idle(optimizer):
    """The same rows at other places, which seed stochastic rounding."""
    first = optimizer.param_groups[0]["params"]
    first.insert(0, torch.nn.Parameter(torch.zeros_like(first[0])))


def _cast(optimizer):
    for param in _params(optimizer):
        param.data = param.data.to(torch.float32 if param.dtype == torch.bfloat16 else torch.bfloat16)
        param.grad = None
    give_gradients(_params(optimizer))


def _move_state(optimizer):
    for state in optimizer.state.values():
        state.update({key: value.clone() for key, value in state.items()})


def _count_apart(optimizer):
    counter = optimizer.param_groups[0] if "step" in optimizer.param_groups[0] else None
    (counter or optimizer.state[_params(optimizer)[0]])["step"] += 5


CHANGES = {
    "lr": lambda o: o.param_groups[-1].update(lr=0.3),
    "tensor lr, in place": lambda o: o.param_groups[0]["lr"].mul_(3),
    "betas, in place": lambda o: o.param_groups[0]["betas"].reverse(),
    "a choice": lambda o: o.param_groups[-1].update(maximize=True),
    "a missing gradient": lambda o: setattr(_params(o)[1], "grad", None),
    "a transposed gradient": lambda o: setattr(p := _params(o)[0], "grad", p.grad.t().contiguous().t()),
    "a new group": lambda o: o.add_param_group({"params": parameters([(9,)], _params(o)[0].dtype)}),
    "the groups' order": lambda o: o.param_groups.reverse(),
    "clipping": lambda o: co.compile_step(o, max_grad_norm=0.1),
    "a size": _resize,
    "two weights' groups": _swap,
    "the places": _add_idle,
    "a cast": _cast,
    "state's memory": _move_state,
    "one count": _count_apart,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("cls", "dtype", "options"),
    [(co.AdamW, torch.float32, {}), (co.AdamW, *FORMATS["stochastic"]), (co.FusedAdam, torch.float32, {})],
    ids=["plain", "stochastic", "FusedAdam"],
)
def test_a_change_between_steady_steps_is_seen(cls, dtype, options, change, monkeypatch):
    def train():
        torch.manual_seed(0)
        params = parameters([(5, 6), (40,), (33,), (5, 6)], dtype)
        first = {"params": params[:2], "lr": torch.tensor(0.02), "betas": [0.8, 0.9]}
        optimizer = co.compile_step(cls([first, {"params": []}, {"params": params[2:]}], **options))
        for step in range(9):
            give_gradients(_params(optimizer))
            if step == 4:
                CHANGES[change](optimizer)
            optimizer.step()
        return snapshot(optimizer)

    plans, plan = [], SteadyStep.plan
    monkeypatch.setattr(SteadyStep, "plan", lambda *args: plans.append(plan(*args)) or plans[-1])
    steadily = train()
    assert plans[0] is not None and plans[-1] is not None
    monkeypatch.setattr(NativeScan, "prepare", lambda *_: None)
    torch.testing.assert_close(steadily, train(), rtol=0, atol=0)


def _steady_optimizer():
    give_gradients(params := parameters([(30,), (40,)]))
    optimizer = co.AdamW(params, fused=True)
    for _ in range(5):
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("bad", [{"lr": "fast"}, {"state_dtype": "int4"}], ids=str)
def test_a_bad_option_is_refused_before_any_write(bad):
    optimizer = _steady_optimizer()
    before, good = snapshot(optimizer), dict(optimizer.param_groups[0])
    optimizer.param_groups[0].update(bad)
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        optimizer.step()
    optimizer.param_groups[0] = good
    torch.testing.assert_close(snapshot(optimizer), before, rtol=0, atol=0)


def test_another_thread_does_not_write_the_kept_tables(monkeypatch):
    optimizer, plans, plan = _steady_optimizer(), [], SteadyStep.plan
    monkeypatch.setattr(SteadyStep, "plan", lambda *args: plans.append(plan(*args)) or plans[-1])
    thread = threading.Thread(target=optimizer.step)
    thread.start(), thread.join()
    assert plans == [None] and optimizer.state[_params(optimizer)[0]]["step"] == 6


def test_no_tensor_is_kept_between_steps():
    optimizer = _steady_optimizer()
    param = optimizer.param_groups[0]["params"].pop()
    held = [weakref.ref(own) for own in (param, param.grad, *optimizer.state.pop(param).values())]
    del param
    gc.collect()
    assert not any(ref() is not None for ref in held)
