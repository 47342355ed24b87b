"""Hugging Face's own classes, traced to an NPU's ops and trained as one GE graph beside an eager copy."""

import copy
import functools
import itertools
import re
import runpy
import sys

import pytest
import torch
import torchair

import compiled_optim as co
from tests.ascend.cases.checks import assert_safe, counts
from tests.ascend.cases.same_masks import SameMasks
from tests.ascend.npu_ops import CHIPS
from tests.support.documented import ROOT
from tests.support.hugging_face import MODELS
from tests.support.slow import slow, slow_if, slowly
from tests.support.transformer import Training


def loss_of(model, batch):
    return model(**batch).loss


def built(name, device, attention=None, padded=True, **options):
    """With no `attention`, the class's default."""
    model, batch = MODELS[name](attention, **options)
    return model.to(device), lambda: {
        key: value.to(device) for key, value in batch().items() if padded or key != "attention_mask"
    }


def attention_nodes(run):
    return counts([run])["FlashAttentionScore"], counts([run])["FlashAttentionScoreGrad"]


def trained(model, batch, loss=loss_of, steps=3, **options):
    training = Training(model, loss, target="ascend", **options)
    for _ in range(steps):
        training.step(batch())
    return training.check()


def assert_one_graph(runs, model, steps):
    assert len(runs) == steps and len(set(runs)) == 1
    assert counts(runs[:1])["ApplyAdamW"] == sum(param.requires_grad for param in model.parameters())
    assert_safe(runs[:1])


def stock_cases():
    """Both chips, with and without padding. A padded Llama on an A2 is in the test of checkpointing."""
    quick = [("gpt2", "950", False)]
    for case in itertools.product(("llama", "qwen3", "gpt2", "bert", "vit", "lora"), CHIPS, (True, False)):
        if case[0] != "vit" or not case[2]:
            yield slow_if(case not in quick, *case)


@pytest.mark.parametrize(("name", "chip", "padded"), list(stock_cases()), indirect=["chip"])
def test_clipped_training_has_fused_attention_and_equals_eager(name, chip, padded, device, engine):
    model, batch = built(name, device, padded=padded)
    trained(model, batch, max_grad_norm=0.5)
    assert_one_graph(engine.runs[-3:], model, 3)
    assert attention_nodes(engine.runs[-1]) == (1, 1)


@slow
@pytest.mark.parametrize(("name", "attention"), [("llama", "eager"), ("gpt2", "eager"), ("resnet", None)])
def test_models_without_sdpa(name, attention, device, engine):
    model, batch = built(name, device, attention)
    trained(model, batch, max_grad_norm=0.5)
    assert_one_graph(engine.runs[-3:], model, 3)


@pytest.mark.parametrize(
    ("chip", "reentrant"), [("A2", False), slowly("950", False), slowly("A2", True)], indirect=["chip"]
)
def test_checkpointing_recomputes_after_the_incoming_gradient(chip, reentrant, device, engine):
    model, batch = built("llama", device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    trained(model.train(), batch)
    assert_one_graph(engine.runs[-3:], model, 3)
    first, again = (node for node in engine.runs[-1].live_nodes if node.type == "FlashAttentionScore")
    (loss_gradient,) = (node for node in engine.runs[-1].live_nodes if node.type == "NLLLossGrad")
    assert loss_gradient in again.ancestors() and loss_gradient not in first.ancestors()


@slow
def test_static_routing_makes_a_mixture_of_experts_one_graph(device, engine):
    model, batch = built("qwen3_moe", device, experts_implementation="batched_mm")
    trained(model, batch)
    assert_one_graph(engine.runs[-3:], model, 3)


@slow
def test_a_mixture_of_experts_with_its_default_routing_trains_by_the_ladder(device):
    with pytest.warns(co.FallbackWarning, match="eager model") as caught:
        report = trained(*built("qwen3_moe", device), strict=False)
    assert sum(warning.category is co.FallbackWarning for warning in caught) == 1
    assert {bucket.target for bucket in report.buckets} == {"ascend"}


@slow
def test_bf16_weights_with_masters_keep_the_fused_op(device, engine):
    model, batch = built("llama", device)
    models, batches = [model.bfloat16(), copy.deepcopy(model)], [batch() for _ in range(3)]
    start, moved = torch.nn.utils.parameters_to_vector(model.parameters()).detach().float(), []
    for own, target in zip(models, ("ascend", "eager"), strict=True):
        optimizer = co.AdamW(own.parameters(), lr=0.01, eps=1e-3, master_weights=True)
        co.compile_step(optimizer, target, max_grad_norm=0.5, strict=True)
        train = co.compile_train_step(functools.partial(loss_of, own), optimizer)
        for inputs in batches:
            train(inputs)
        masters = (state["master_param"] for state in map(optimizer.state.get, own.parameters()))
        moved.append(torch.nn.utils.parameters_to_vector(masters) - start)
    assert (moved[0] - moved[1]).norm() < 0.03 * moved[1].norm()  # Gradients in bf16 differ by 1%.
    assert_one_graph(engine.runs[-3:], model, 3)


@slow
def test_lora_with_accumulation(device, engine):
    model, batch = built("lora", device)
    training = Training(model, loss_of, target="ascend", max_grad_norm=0.5, accumulate=2)
    for _ in range(6):
        training.step(batch())
    training.check()
    assert_one_graph(engine.runs[-3::2], model, 2)
    assert engine.runs[-4] is engine.runs[-2]


@slow
def test_autocast_is_as_close_to_fp32_as_eager_autocast_is(device, engine):
    def autocast_loss(model, batch, enabled=True):
        with torch.autocast(device, torch.bfloat16, enabled):
            return loss_of(model, batch)

    model, batch = built("llama", device)
    batches, models = [batch() for _ in range(4)], [model, copy.deepcopy(model), copy.deepcopy(model)]
    optimizers = [torch.optim.AdamW(own.parameters(), lr=0.01, eps=1e-3) for own in models]
    co.compile_step(optimizers[0], "ascend", strict=True)
    train = co.compile_train_step(lambda inputs: autocast_loss(model, inputs), optimizers[0])
    for inputs in batches:
        train(inputs)
        for own, optimizer, enabled in zip(models[1:], optimizers[1:], (True, False), strict=True):
            autocast_loss(own, inputs, enabled).backward()
            optimizer.step()
            optimizer.zero_grad()
    ours, eager, exact = (torch.nn.utils.parameters_to_vector(own.parameters()) for own in models)
    assert 0.5 < (ours - exact).norm() / (eager - exact).norm() < 1.5
    assert_one_graph(engine.runs[-4:], model, 4)


@pytest.mark.stand_in
@slow
@pytest.mark.parametrize(("name", "checkpointed"), [("gpt2", False), ("bert", False), ("gpt2", True)])
def test_dropout_takes_math_attention_and_equals_eager_with_the_same_masks(
    name, checkpointed, device, engine, monkeypatch
):
    model, batch = built(name, device, dropout=0.25)
    masks = SameMasks(monkeypatch)
    training = Training(model, masks.around(loss_of, model), target="ascend")
    if checkpointed:
        model.gradient_checkpointing_enable()
    for _ in range(3):
        training.step(batch())
    training.check()
    assert len(set(masks.replayed)) == 3 * counts(engine.runs[-1:])["StatelessDropOutGenMask"] >= 12
    assert_one_graph(engine.runs[-3:], model, 3)
    assert attention_nodes(engine.runs[-1]) == (0, 0)


@slow
def test_torchairs_own_backend_gets_the_same_decompositions(device):
    model, batch = built("llama", device)
    inputs, expected = batch(), copy.deepcopy(model)
    loss_of(expected, inputs).backward()
    config = co.install_ascend_passes(torchair.CompilerConfig())
    torch.compile(loss_of, backend=torchair.get_npu_backend(compiler_config=config))(model, inputs).backward()
    torch.testing.assert_close(*([param.grad for param in own.parameters()] for own in (model, expected)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_gaps_are_closed_without_a_list_of_ops(dynamic, device):
    def function(x):
        functions = torch.nn.functional
        return functions.mish(x), functions.hardswish(x), x.var(1), x.logaddexp(x * 2), x.roll(1, 1)

    x, config = torch.randn(3, 5, device=device), co.install_ascend_passes(torchair.CompilerConfig())
    compiled = torch.compile(
        function, backend=torchair.get_npu_backend(compiler_config=config), dynamic=dynamic
    )
    torch.testing.assert_close(compiled(x), function(x))


def test_an_op_without_a_decomposition_is_refused_by_its_name(device):
    backend = torchair.get_npu_backend(compiler_config=co.install_ascend_passes(torchair.CompilerConfig()))
    with pytest.raises(Exception, match="digamma"):
        torch.compile(lambda x: x.digamma(), backend=backend)(torch.ones(3, device=device))


def test_the_example_follows_eagers_loss_curve(engine, capsys, monkeypatch):
    def losses():
        torch.manual_seed(0)
        runpy.run_path(str(ROOT / "examples" / "ascend_graph_mode.py"), run_name="__main__")
        return torch.tensor(list(map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))))

    monkeypatch.setattr(sys, "argv", ["example", "--steps", "25"])
    found = losses()
    assert len(set(engine.runs[-25:])) == 1 and attention_nodes(engine.runs[-1]) == (1, 1)
    assert_safe(engine.runs[-1:])
    monkeypatch.setenv("COMPILED_OPTIM_DISABLE", "1")
    torch.testing.assert_close(found, losses(), rtol=0.01, atol=0)  # Under bf16 autocast.
    assert found[-1] < 0.8 * found[0]
