"""`compile_train_step` with more than a loss, more than one optimizer, and real models."""

import collections
import copy
import dataclasses
import inspect
import types

import pytest
import torch

import compiled_optim as co
from tests.support.hugging_face import MODELS


def test_extra_outputs_and_two_optimizers_under_a_scaler():
    start, runs = torch.nn.Linear(4, 3), []
    for target in ("auto", "eager"):
        torch.manual_seed(0)
        model, scaler = copy.deepcopy(start), co.GradScaler()
        optimizers = [
            co.compile_step(own, target, strict=True)
            for own in (co.Muon([model.weight]), co.SGD([model.bias]))
        ]
        train = co.compile_train_step(
            lambda x, model=model: ((y := model(x)).square().mean(), {"logits": y}), optimizers, scaler=scaler
        )
        outputs = [train(torch.randn(5, 4)) for _ in range(3)]
        assert not outputs[0][1]["logits"].requires_grad and model.bias.grad is None
        runs.append((outputs, list(model.parameters())))
    torch.testing.assert_close(*runs)
    assert not torch.equal(model.bias, start.bias) and not torch.equal(model.weight, start.weight)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_stock_model_is_one_graph(name, monkeypatch):
    # What is in question is the tracing. Inductor would take a minute for each.
    monkeypatch.setattr(
        "compiled_optim.frontends.dynamo.compiled_graph.inductor_backend", lambda _: lambda gm, _: gm.forward
    )
    model, batch = MODELS[name]("sdpa", dropout=0.0)
    inputs, optimizer = batch(), co.compile_step(co.AdamW(model.parameters()), strict=True)
    expected = model(**inputs).loss.detach()
    train = co.compile_train_step(lambda inputs: model(**inputs), optimizer)
    first, second = train(inputs), train(inputs)
    torch.testing.assert_close(first.loss, expected)
    assert second["loss"] < expected and not second.logits.requires_grad
    assert type(first).__name__.startswith("CausalLMOutput")


Pair = collections.namedtuple("Pair", "logits loss")


@dataclasses.dataclass(frozen=True)
class Record:
    logits: torch.Tensor
    loss: torch.Tensor


@pytest.mark.parametrize(
    ("kind", "target"),
    [(Pair, "auto"), (Record, "auto"), (collections.OrderedDict, "auto"), (types.SimpleNamespace, "eager")],
)
def test_the_outputs_keep_their_kind(kind, target):
    optimizer = co.compile_step(
        co.SGD([weight := torch.ones(2, requires_grad=True)], lr=1.0), target, strict=True
    )
    outputs = co.compile_train_step(lambda x: kind(logits=weight * x, loss=weight @ x), optimizer)(
        torch.ones(2)
    )
    loss = outputs["loss"] if isinstance(outputs, dict) else outputs.loss
    assert type(outputs) is kind and loss == 2 and not loss.requires_grad and not weight.any()


def test_the_message_names_the_line_that_breaks_the_graph():
    def loss_of(x):
        y = model(x).sum()
        return y if y > 0 else -y

    model, line = torch.nn.Linear(2, 2), inspect.getsourcelines(loss_of)[1] + 2
    train = co.compile_train_step(loss_of, co.compile_step(co.SGD(model.parameters()), strict=True))
    with pytest.raises(RuntimeError, match=f"test_train_step_outputs.py, line {line}:"):
        train(torch.ones(2))


def test_a_parameter_in_two_optimizers_is_refused():
    params = [torch.ones(2, requires_grad=True)]
    with pytest.raises(ValueError, match="more than one"):
        co.compile_train_step(torch.sum, [co.SGD(params), co.Adam(params)])
