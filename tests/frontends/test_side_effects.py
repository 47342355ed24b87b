"""What a traced step does in Python must happen on every call, as it does eagerly."""

import copy

import pytest
import torch

import compiled_optim as co
from tests.support.mid_graph import mid_graph
from tests.support.twins import Twins, give_gradients, parameters

WAYS = {
    "compile_step": lambda optimizer: co.compile_step(optimizer, strict=True).step,
    "backend": lambda optimizer: torch.compile(optimizer.step, backend="compiled_optim"),
}


class Bookkeeper(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.t, self.recent, self.totals, self.fresh = 0, [0.5, 0.25], {"steps": 0}, True

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        self.t += 1
        self.totals["steps"] += 1
        self.recent[0] = self.recent[1] * 0.5
        group["lr"] *= 0.5
        if self.t == 1:
            del self.fresh
        for param in group["params"]:
            param.sub_(param.grad, alpha=group["lr"] * self.t)
        self.last = param.grad


class CountsInItsInitialiser(torch.optim.Optimizer):
    """Dynamo knows a method of this name from torch's optimizers, where running it once is enough."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "count": 0, "capturable": False})

    def _init_group(self, group, params):
        group["count"] += 1
        params.extend(group["params"])

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            self._init_group(group, params := [])
            for param in params:
                param.sub_(param.grad, alpha=0.0 if group["capturable"] else 0.1 * group["count"])


def counting(base):
    class Counting(base):
        calls = 0

        def step(self):
            self.calls += 1
            self.param_groups[0]["lr"] = 0.1 / self.calls
            return super().step()

    return Counting


def python_values(optimizer):
    names = ("t", "recent", "totals", "fresh", "calls")
    groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    return copy.deepcopy([groups, {name: getattr(optimizer, name, None) for name in names}])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "cls",
    [Bookkeeper, CountsInItsInitialiser, counting(torch.optim.SGD), counting(co.SGD)],
    ids=["attributes", "_init_group", "torch's subclass", "our subclass"],
)
def test_writes_are_kept(cls, way):
    twins = Twins(params=parameters([(3,), (2, 2)]), target=None)
    twins.optimizer, twins.reference = cls(twins.params), cls(twins.expected)
    twins.run = WAYS[way](twins.optimizer)
    for _ in range(4):
        twins.step().check()
        assert python_values(twins.optimizer) == python_values(twins.reference)
    assert cls is not Bookkeeper or twins.optimizer.last is twins.params[-1].grad


@pytest.mark.parametrize("library", [co, torch.optim], ids=["ours", "compiled stock"])
def test_a_group_changed_in_any_compiled_function_stays_as_it_was(library):
    twins = Twins(
        params=parameters([(3,)]), library=library, target="cpu" if library is torch.optim else None
    )

    @torch.compile(backend="eager", fullgraph=True)
    def decay_and_step():
        twins.optimizer.param_groups[0]["lr"] *= 0.5
        mid_graph(twins.optimizer)()

    twins.run = decay_and_step
    for _ in range(2):
        twins.reference.param_groups[0]["lr"] *= 0.5
        twins.step().check()
    assert twins.optimizer.param_groups[0]["capturable"] is False


def test_other_optimizers_under_other_backends_are_traced_as_torch_does():
    def model_of(backend):
        found = []

        def record(gm, inputs):
            tracked = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.side_effects
            found.append(optimizer in tracked and type(tracked[optimizer]).__module__)
            return gm.forward

        torch._dynamo.reset()
        record.__name__ = backend
        torch.compile(lambda x: x * optimizer.param_groups[0]["lr"], backend=record)(torch.ones(1))
        return str(found[0])

    optimizer = torch.optim.SGD(parameters([(3,)]))
    assert "compiled_optim" in model_of("compiled_optim") and "compiled_optim" not in model_of("another")


def test_a_strict_first_step_that_is_refused_leaves_no_trace():
    class ReadsBack(Bookkeeper):
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.grad.mul_(2)
                self.recent.append(param.grad.sum().item() > 0 or None)
            torch.compiler.disable(super().step)()

    optimizer = co.compile_step(ReadsBack(params := parameters([(3,)])), strict=True)
    give_gradients(params)
    before, tensors = python_values(optimizer), [params[0].clone(), params[0].grad.clone()]
    with pytest.raises(RuntimeError, match="strict=True"):
        optimizer.step()
    assert python_values(optimizer) == before and not hasattr(optimizer, "last")
    torch.testing.assert_close([params[0], params[0].grad], tensors, rtol=0, atol=0)
