"""`muon_groups`: which of a model's weights suit Muon."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from compiled_optim.rules.rule import Group

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LAYERS = (nn.Linear, *_CONVOLUTIONS)
_HEADS = ("lm_head", "head", "classifier", "score")
# Parameters that are looked up or added, such as `pos_embed`, `cls_token` and `relative_position_bias_table`.
_TABLES = re.compile(r"(^|_)(emb\w*|pos|position\w*|tokens?|bias)(_|$)")
# What `torch.compile` and activation checkpointing put into a name.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


def muon_groups(
    model: nn.Module,
    *,
    adamw: Mapping[str, Any] | None = None,
    exclude: str | Iterable[str] = (),
    split: Mapping[str, int | Sequence[int]] | None = None,
) -> list[Group]:
    """Sort a model's trainable weights into groups for `Muon` or `NorMuon`.

    Hidden matrices and convolutions come first. The last group is AdamW's, with the embeddings, the output
    layer, whatever is tied to those, biases, norms and depthwise convolutions. No group is empty.

    Args:
        adamw: options for AdamW's group, such as `{"lr": 3e-4}`.
        exclude: names of more modules or weights for AdamW. "mlp.gate" matches "layers.0.mlp.gate.weight".
        split: for such names, the `split` of their matrices, as in `{"qkv_proj": 3}`.

    Example:
        >>> optimizer = co.Muon(co.muon_groups(model, adamw={"lr": 3e-4}), lr=0.02, fused=True)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups needs the model itself, but got {type(model).__name__}")
    weights = list(model.named_parameters(remove_duplicate=False))
    others = {param for layer in _output_layers(model) for param in layer.parameters()}
    others.update(_not_matrices(model))
    for name in [exclude] if isinstance(exclude, str) else exclude:
        others.update(_named(weights, name))
    splits = {
        param: blocks
        for name, blocks in (split or {}).items()
        for param, full_name in _named(weights, name).items()
        if "lora_A" not in full_name  # Its rows are the adapter's rank, and not the layer's outputs.
    }
    # Without `flatten`, three dimensions would be a stack of matrices.
    kernels = {p for layer in model.modules() if isinstance(layer, _CONVOLUTIONS) for p in layer.parameters()}

    trainable = [param for param in model.parameters() if param.requires_grad]
    groups: dict[str, Group] = {}
    for param in (param for param in trainable if param not in others):
        options: Group = {"flatten": True} if param in kernels and param.dim() == 3 else {}
        options |= {"split": splits[param]} if param in splits else {}
        groups.setdefault(repr(options), {"params": [], **options})["params"].append(param)
    rest = {
        **(adamw or {}),
        "params": [param for param in trainable if param in others],
        "algorithm": "adamw",
    }
    return [group for group in (*groups.values(), rest) if group["params"]]


def _named(weights: list[tuple[str, nn.Parameter]], name: str) -> dict[nn.Parameter, str]:
    found = {param: full for full, param in weights if f".{name}." in f".{full}. .{_WRAPPERS.sub('', full)}."}
    if not found:
        raise ValueError(f"The model has no module or weight named {name!r}")
    return found


def _not_matrices(model: nn.Module) -> Iterator[nn.Parameter]:
    for path, module in model.named_modules():
        if isinstance(_adapted(module), nn.Embedding | nn.EmbeddingBag):
            yield from module.parameters()
        for name, param in module.named_parameters(recurse=False):
            is_matrix = name == "_flat_param" or (name == "weight" and isinstance(module, _LAYERS))
            if is_matrix and param.requires_grad and param.dim() < 2:
                raise ValueError(
                    f"{path}.{name}".lstrip(".")
                    + " has been flattened, as by FSDP1 or ZeRO-3, so Muon cannot "
                    "see its matrix. Shard with fully_shard"
                )
            is_vector = param.dim() < 2 or 1 in param.shape[:2]
            if is_vector or _TABLES.search(name) or re.search(r"Norm(\dd)?$", type(module).__name__):
                yield param


def _output_layers(model: nn.Module) -> list[nn.Module]:
    """The layers that a Hugging Face model calls its output, or that are named like a head. Else the last."""
    layers = list(_layers(model, ""))
    found = [layer for name, layer in layers if name in _HEADS]
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            found.append(module.get_output_embeddings())  # type: ignore[operator]
    return [layer for layer in found if isinstance(layer, nn.Module)] or [layer for _, layer in layers[-1:]]


def _layers(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """Linear layers and convolutions, each with its adapters, in the order in which they were added."""
    if isinstance(_adapted(module), _LAYERS):
        yield name, module
    else:
        for child_name, child in module.named_children():
            yield from _layers(child, child_name)


def _adapted(module: nn.Module) -> nn.Module:
    """The layer inside one of PEFT's wrappers, or else the module itself."""
    inner = (child for name, child in module.named_children() if name in ("base_layer", "original_module"))
    return next(map(_adapted, inner), module)
