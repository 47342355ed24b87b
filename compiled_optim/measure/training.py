"""`doctor --report`: a tiny model with attention, trained as one graph and in eager torch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from compiled_optim.frontends.compile_step import compile_step
from compiled_optim.frontends.train_step import compile_train_step
from compiled_optim.optim.classes import AdamW

_WORDS, _HEADS, _WIDTH, _BATCH, _LENGTH = 48, 2, 64, 2, 16
_STEPS = 3
# With the usual eps, rounding would decide the sign of an update wherever a gradient is nearly 0.
_SETTINGS = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
# Rounding reaches about 1e-5 on a CPU. Leaving out the decay, the smallest term, gives more than 1e-2.
TOLERANCE = 1e-3


def training_error(target: str, device: str) -> float:
    """The largest relative distance of the losses, or of a weight's change, from eager torch on `device`."""
    weights, reference = _weights(device), _weights(device)
    optimizer = compile_step(AdamW(weights, **_SETTINGS), target, strict=True)
    stock = torch.optim.AdamW(reference, foreach=False, **_SETTINGS)  # type: ignore[arg-type]

    def eagerly(tokens: Tensor, labels: Tensor) -> Tensor:
        (loss := _loss(reference, tokens, labels)).backward()
        stock.step()
        stock.zero_grad()
        return loss

    compiled = compile_train_step(lambda tokens, labels: _loss(weights, tokens, labels), optimizer)
    pairs = zip(_trained(compiled, weights), _trained(eagerly, reference), strict=True)
    return (
        torch.stack([(found - expected).norm() / expected.norm() for found, expected in pairs]).max().item()
    )


def _loss(weights: list[Tensor], tokens: Tensor, labels: Tensor) -> Tensor:
    embedding, projection, head = weights
    hidden = functional.embedding(tokens, embedding)
    projected = functional.linear(hidden, projection).view(_BATCH, _LENGTH, 3 * _HEADS, -1).transpose(1, 2)
    query, key, value = projected.split(_HEADS, 1)
    attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    logits = functional.linear(hidden + attended.transpose(1, 2).flatten(2), head)
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _weights(device: str) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    rows_and_scales = (_WORDS, 1.0), (3 * _WIDTH, _WIDTH**-0.5), (_WORDS, _WIDTH**-0.5)
    weights = [torch.randn(rows, _WIDTH, generator=generator) * scale for rows, scale in rows_and_scales]
    return [torch.nn.Parameter(weight.to(device)) for weight in weights]


def _trained(train: Callable[[Tensor, Tensor], Tensor], weights: list[Tensor]) -> list[Tensor]:
    """The losses, and then each weight's change."""
    generator, before = torch.Generator().manual_seed(1), [weight.detach().clone() for weight in weights]
    batches = [
        [
            torch.randint(_WORDS, (_BATCH, _LENGTH), generator=generator).to(weights[0].device)
            for _ in range(2)
        ]
        for _ in range(_STEPS)
    ]
    losses = torch.stack([train(*batch).detach().cpu() for batch in batches])
    return [losses, *((new.detach() - old).cpu() for new, old in zip(weights, before, strict=True))]
