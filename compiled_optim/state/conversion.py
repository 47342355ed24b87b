"""Whole tensors into and out of a scaled format, a piece at a time so that temporaries stay small."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from compiled_optim.state.shards import local, spread_like
from compiled_optim.storage.formats import Format, magnitudes

_PIECE = 1 << 20


def decoded(kept: Format, stored: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    values = torch.empty_like(local(stored), dtype=dtype)
    for source, target in _pieces(local(stored), values):
        target.copy_(kept.decode(source, scale))
    return spread_like(stored, values)


def encoded(kept: Format, values: Tensor, saved_scale: Any = None) -> tuple[Tensor, Tensor]:
    """The stored tensor and its scale. `saved_scale` is kept if it loses nothing: shards differ in theirs."""
    assert kept.dtype is not None
    source = local(values)
    stored = torch.empty_like(source, dtype=kept.dtype)
    pieces = list(_pieces(source, stored))

    def encode(scale: Tensor) -> None:
        for piece, target in pieces:
            target.copy_(kept.encode(piece.float(), stored.dtype, scale, None))

    if saved_scale is not None and not source.is_meta:
        scale = torch.as_tensor(saved_scale).reshape(()).to(source.device, torch.float32, copy=True)
        encode(scale)
        if all(torch.equal(kept.decode(target, scale), piece.float()) for piece, target in pieces):
            return spread_like(values, stored), scale
    amax = [magnitudes(piece).max() for piece, _ in pieces]
    scale = kept.scale_for(torch.stack([stored.new_zeros((), dtype=torch.float32), *amax]).max())
    encode(scale)
    return spread_like(values, stored), scale


def _pieces(source: Tensor, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    if source.numel() > _PIECE:
        rows = max(1, _PIECE * source.shape[0] // source.numel())
        yield from zip(source.split(rows), target.split(rows), strict=True)
    elif source.numel():
        yield source, target
