import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import compiled_optim as co


def sorted_names(model, **options):
    """Each of Muon's weights with its group's options. Every other trainable weight must be AdamW's."""
    groups, names = co.muon_groups(model, **options), {p: name for name, p in model.named_parameters()}
    listed = [names[param] for group in groups for param in group["params"]]
    assert sorted(listed) == sorted(name for param, name in names.items() if param.requires_grad)
    co.Muon(co.muon_groups(model, **options))
    return {
        names[param]: {key: value for key, value in group.items() if key != "params"}
        for group in groups
        if group.get("algorithm") != "adamw"
        for param in group["params"]
    }


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 5)
        self.pos_embed, self.cls_token = nn.Parameter(torch.randn(4, 8)), nn.Parameter(torch.randn(1, 1, 8))
        self.words, self.unembed = nn.Embedding(5, 8), nn.Linear(8, 5, bias=False)
        self.unembed.weight = self.words.weight
        self.norm, self.depthwise = nn.LayerNorm((4, 8)), nn.Conv2d(8, 8, 3, groups=8)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.conv1d, self.conv2d = nn.Conv1d(8, 8, 3), nn.Conv2d(8, 8, 3)
        self.experts = nn.Parameter(torch.randn(3, 8, 8))
        self.block = nn.ModuleDict({"qkv": nn.Linear(8, 24), "gate": nn.Linear(8, 3)})


HIDDEN = {"conv1d.weight": {"flatten": True}, "conv2d.weight": {}, "experts": {}}


def test_hidden_matrices_and_convolutions_are_muons():
    assert sorted_names(Model()) == {**HIDDEN, "block.qkv.weight": {}, "block.gate.weight": {}}


def test_the_last_layer_is_the_output_layer_if_none_is_named():
    assert sorted_names(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4))) == {"0.weight": {}}
    assert sorted_names(nn.Linear(4, 4)) == {}


def test_names_reach_through_wrappers():
    model = Model()
    model.block = checkpoint_wrapper(model.block)
    found = sorted_names(torch.compile(model), exclude="block.gate", split={"block.qkv": 3})
    assert [options for name, options in found.items() if "block" in name] == [{"split": 3}]
    assert len(found) == len(HIDDEN) + 1


def test_options_reach_adamws_group_alone():
    *muons, adamw = co.NorMuon(co.muon_groups(Model(), adamw={"lr": 0.5})).param_groups
    assert {group["lr"] for group in muons} == {0.01} and (adamw["lr"], adamw["betas"]) == (0.5, (0.9, 0.95))


def test_what_cannot_be_sorted_is_refused():
    with pytest.raises(TypeError, match="the model itself"):
        co.muon_groups(Model().parameters())
    with pytest.raises(ValueError, match="no module or weight named 'gat'"):
        co.muon_groups(Model(), exclude=["gat"])
    (model := Model()).block.qkv.weight.data = torch.zeros(0)
    with pytest.raises(ValueError, match=r"block\.qkv\.weight has been flattened"):
        co.muon_groups(model)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_language_model_with_and_without_adapters(is_tied):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, tie_word_embeddings=is_tied, **sizes)
    model = transformers.LlamaForCausalLM(config)
    assert set(sorted_names(model)) == {name for name, _ in model.named_parameters() if "_proj" in name}
    targets = ["q_proj", *([] if is_tied else ["embed_tokens", "lm_head"])]
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets))
    found = sorted_names(model, split={"q_proj": 2})
    assert {name.partition("self_attn.")[2]: options for name, options in found.items()} == {
        "q_proj.lora_A.default.weight": {},
        "q_proj.lora_B.default.weight": {"split": 2},
    }
