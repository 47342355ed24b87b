"""The real classes of `transformers`, tiny and untrained. Each entry gives a model and a maker of batches."""

import functools

import torch
import transformers as hf

VOCABULARY, LENGTH, CLASSES = 19, 6, 3
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
# Left open, the model would write it into its config in the first call, and so be traced again.
_TASK = {"num_labels": CLASSES, "problem_type": "single_label_classification"}


def _text(labels=None):
    tokens = torch.randint(VOCABULARY, (2, LENGTH))
    mask = torch.ones_like(tokens)
    mask[1, -2:] = 0
    labels = tokens.masked_fill(mask == 0, -100) if labels is None else torch.randint(labels, (2,))
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def _images():
    return {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.randint(CLASSES, (4,))}


def _decoder(cls, attention, dropout=0.0, **options):
    options |= {"num_key_value_heads": 1, "head_dim": 8, "use_cache": False, "attention_dropout": dropout}
    return cls(
        cls.config_class(vocab_size=VOCABULARY, attn_implementation=attention, **_SIZES, **options)
    ), _text


def _gpt2(attention, dropout=0.0):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "n_embd": 16, "n_layer": 1, "n_head": 2}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    return hf.GPT2LMHeadModel(hf.GPT2Config(attn_implementation=attention, **sizes, **rates, **tokens)), _text


def _encoder(cls, batch, attention, dropout=0.0, **sizes):
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
    return cls(cls.config_class(attn_implementation=attention, **_TASK, **_SIZES, **rates, **sizes)), batch


def _resnet(attention):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1], **_TASK)
    return hf.ResNetForImageClassification(config), _images


def _lora(attention, dropout=0.0):
    import peft

    model, batch = _decoder(hf.LlamaForCausalLM, attention)
    # With the usual start at zero, half of the adapters would have no gradient in the first step.
    config = peft.LoraConfig(r=2, init_lora_weights=False, lora_dropout=dropout, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config), batch


MODELS = {
    "llama": functools.partial(_decoder, hf.LlamaForCausalLM),
    "qwen3": functools.partial(_decoder, hf.Qwen3ForCausalLM),
    "qwen3_moe": functools.partial(
        _decoder, hf.Qwen3MoeForCausalLM, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8
    ),
    "gpt2": _gpt2,
    "bert": functools.partial(
        _encoder, hf.BertForSequenceClassification, lambda: _text(CLASSES), vocab_size=VOCABULARY
    ),
    "vit": functools.partial(_encoder, hf.ViTForImageClassification, _images, image_size=16, patch_size=8),
    "resnet": _resnet,
    "lora": _lora,
}
