"""Hugging Face's Trainer."""

import pytest
import torch
import transformers

import compiled_optim as co
from tests.frameworks.runs import (
    MAX_NORM,
    OPTIONS,
    Choice,
    assert_compiled,
    assert_same_training,
    choices,
    groups,
    one_cycle,
)


def language_model(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 16}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, tie_word_embeddings=True
    )
    return transformers.LlamaForCausalLM(config)


def trainer(model, folder, settings=(), **options):
    """Six steps of two batches each, with a checkpoint in the middle of the second epoch."""
    arguments = {
        "max_steps": 6,
        "save_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": MAX_NORM,
        "weight_decay": 0.1,
        "warmup_steps": 2,
        "lr_scheduler_type": "cosine",
        **dict(settings),
    }
    quiet = {"report_to": "none", "logging_strategy": "no", "disable_tqdm": True}
    texts = torch.randint(16, (12, 6), generator=torch.Generator().manual_seed(1))
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, use_cpu=True, **quiet, **arguments),
        train_dataset=[{"input_ids": text, "labels": text} for text in texts],
        **options,
    )


def trained(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer.optimizer.optimizer


def given_an_instance(choice, model, folder, **settings):
    optimizer = choice(groups(model))
    return trainer(model, folder, settings, optimizers=(optimizer, one_cycle(optimizer)))


def given_a_class(choice, model, folder, **settings):
    class Compiled(getattr(choice.library, choice.name)):
        def __init__(self, params, **options):
            super().__init__(params, **options)
            choice.compile(self)

    return trainer(model, folder, settings, optimizer_cls_and_kwargs=(Compiled, OPTIONS[choice.name]))


@pytest.mark.parametrize("make", [given_an_instance, given_a_class])
@choices("AdamW", "SGD")
def test_trains_and_resumes(choice, make):
    reference = trained(make(choice.reference, language_model(), "torch"))
    assert_same_training(trained(make(choice, language_model(), "ours")), reference)
    for folder in ("ours", "torch"):
        resumed = trained(make(choice, language_model(seed=9), "resumed"), f"{folder}/checkpoint-4")
        assert_same_training(resumed, reference)


def test_torch_resumes_from_our_checkpoint():
    ours = trained(given_a_class(Choice(), language_model(), "ours"))
    resumed = given_a_class(Choice().reference, language_model(seed=9), "torch")
    assert_same_training(ours, trained(resumed, "ours/checkpoint-4"))


def test_the_trainers_own_group_may_be_empty():
    def run(choice):
        model = language_model()
        for param in model.parameters():
            param.requires_grad_(param.dim() == 2)  # As with LoRA: nothing is exempt from decay.
        return trained(given_a_class(choice, model, "out"))

    optimizer = run(Choice())
    assert optimizer.param_groups[1]["params"] == []
    assert_same_training(optimizer, run(Choice().reference))


def test_our_clipping_replaces_the_trainers():
    ours = given_a_class(Choice(max_grad_norm=MAX_NORM), language_model(), "ours", max_grad_norm=0.0)
    assert_same_training(trained(ours), trained(given_a_class(Choice().reference, language_model(), "torch")))


def test_bf16_autocast():
    ours, reference = (
        trained(given_a_class(choice, language_model(), "out", bf16=True))
        for choice in (Choice(), Choice().reference)
    )
    assert_same_training(ours, reference)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_the_trainers_own_optimizer_is_compiled(optim):
    ours, reference = (
        trainer(language_model(), "out", {"optim": optim, "learning_rate": 0.01}) for _ in range(2)
    )
    co.compile_step(ours.create_optimizer(), strict=True)
    assert_same_training(trained(ours), trained(reference))


@choices("AdamW")
def test_wrapper_is_compiled_from_a_callback(choice):
    class Compile(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer, **_):
            co.compile_step(optimizer, strict=True)

    ours = given_a_class(choice.uncompiled, language_model(), "ours")
    ours.add_callback(Compile)
    assert_same_training(trained(ours), trained(given_a_class(choice.reference, language_model(), "torch")))
    assert_compiled(ours.optimizer)


def test_one_line_keeps_the_arguments_with_model_init():
    settings = {"learning_rate": 0.01, "adam_beta1": 0.5, "adam_epsilon": 1e-4}
    ours, reference = (trainer(None, "out", settings, model_init=lambda: language_model()) for _ in range(2))
    optimizer = trained(co.use_in_trainer(ours, ema_decay=0.9))
    assert type(optimizer) is co.AdamW
    for state in optimizer.state.values():
        del state["ema"]
    assert_same_training(optimizer, trained(reference))
    assert_compiled(ours.optimizer)


def test_one_line_refuses_what_it_would_lose():
    with pytest.raises(ValueError, match="optim selects Adafactor"):
        co.use_in_trainer(trainer(language_model(), "out", {"optim": "adafactor"}))
    with pytest.raises(ValueError, match="already has an optimizer"):
        co.use_in_trainer(given_an_instance(Choice(), language_model(), "out"))


def group_built_for(cls, settings, **options):
    built = trainer(language_model(), "out", {"adam_beta2": 0.95, "adam_epsilon": 1e-4, **settings})
    return co.use_in_trainer(built, cls, **options).create_optimizer().param_groups


@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor"])
def test_the_adam_family_gets_the_trainers_betas_and_eps(optim):
    for name in ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "AdEMAMix", "Lamb", "FusedAdam"):
        group, _ = group_built_for(getattr(co, name), {"optim": optim})
        assert (group["betas"][:2], group["eps"]) == ((0.9, 0.95), 1e-4), name


def test_a_weight_decay_of_ours_reaches_the_groups_that_decay():
    assert [group["weight_decay"] for group in group_built_for(co.Lion, {}, weight_decay=0.3)] == [0.3, 0.0]


def test_another_adafactors_arguments_are_refused():
    with pytest.raises(ValueError, match="transformers' Adafactor"):
        group_built_for(co.Adafactor, {"optim": "adafactor"})


@pytest.mark.parametrize("cls", [co.Muon, co.NorMuon])
def test_muon_gets_the_hidden_matrices_and_adamw_the_trainers_arguments(cls):
    settings = {"learning_rate": 0.01, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "weight_decay": 0.3}
    ours = trainer(None, "out", settings, model_init=lambda: language_model())
    optimizer = trained(co.use_in_trainer(ours, cls, adamw={"lr": 0.001}))
    muon, decayed, undecayed = optimizer.param_groups
    embedding = ours.model.get_input_embeddings().weight
    assert set(muon["params"]) == set(co.muon_groups(ours.model)[0]["params"]) and embedding in set(
        decayed["params"]
    )
    assert {param.dim() for param in undecayed["params"]} == {1}
    found = [(group["initial_lr"], group["weight_decay"]) for group in optimizer.param_groups]
    assert found == [(0.01, 0.3), (0.001, 0.3), (0.001, 0.0)]
    assert (decayed["betas"], decayed["eps"], muon["eps"]) == ((0.9, 0.9), 1e-4, optimizer.defaults["eps"])
    assert "exp_avg" in optimizer.state[embedding] and "momentum_buffer" in optimizer.state[muon["params"][0]]
    assert_compiled(ours.optimizer)
