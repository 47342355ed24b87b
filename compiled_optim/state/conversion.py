"""Converts whole tensors to and from scaled and int8 formats, in pieces so that temporaries stay small."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from compiled_optim.ir.whole_ops import BLOCK, block_count
from compiled_optim.state.shards import local, spread_like
from compiled_optim.storage import blocks
from compiled_optim.storage.formats import Format, magnitudes

_PIECE = 1 << 20


def decoded(fmt: Format, stored: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    values = torch.empty_like(local(stored), dtype=dtype)
    for source, target in _pieces(local(stored), values):
        target.copy_(fmt.decode(source, scale))
    return spread_like(stored, values)


def encoded(fmt: Format, values: Tensor, saved_scale: Any = None) -> tuple[Tensor, Tensor]:
    """Returns the stored tensor and its scale.

    `saved_scale` is reused if it encodes the values exactly. It may not, since shards have different scales.
    """
    assert fmt.dtype is not None
    source = local(values)
    stored = torch.empty_like(source, dtype=fmt.dtype)
    pieces = list(_pieces(source, stored))

    def encode(scale: Tensor) -> None:
        for piece, target in pieces:
            target.copy_(fmt.encode(piece.float(), stored.dtype, scale, None))

    if saved_scale is not None and not source.is_meta:
        scale = torch.as_tensor(saved_scale).reshape(()).to(source.device, torch.float32, copy=True)
        encode(scale)
        if all(torch.equal(fmt.decode(target, scale), piece.float()) for piece, target in pieces):
            return spread_like(values, stored), scale
    amax = [magnitudes(piece).max() for piece, _ in pieces]
    scale = fmt.scale_for(torch.stack([stored.new_zeros((), dtype=torch.float32), *amax]).max())
    encode(scale)
    return spread_like(values, stored), scale


def _pieces(source: Tensor, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    if source.numel() > _PIECE:
        rows = max(1, _PIECE * source.shape[0] // source.numel())
        yield from zip(source.split(rows), target.split(rows), strict=True)
    elif source.numel():
        yield source, target


def decoded_blocks(fmt: Format, stored: Tensor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
    source = local(stored)
    values = source.new_empty(source.shape, dtype=dtype)
    for piece, piece_offsets, target in _block_pieces(source, offsets, values):
        target.copy_(fmt.decode(piece, piece_offsets))
    return spread_like(stored, torch.empty_like(source, dtype=dtype).copy_(values))


def encoded_blocks(fmt: Format, values: Tensor) -> tuple[Tensor, Tensor]:
    """The stored tensor and its offsets."""
    source = local(values)
    stored, offsets = source.new_empty(source.shape, dtype=torch.int8), zero_offsets(values)
    for piece, piece_offsets, target in _block_pieces(source, offsets, stored):
        for tensor, new in zip(
            (target, piece_offsets), blocks.encode(piece.float(), not fmt.second_moment, None), strict=True
        ):
            tensor.copy_(new)
    return spread_like(values, torch.empty_like(source, dtype=torch.int8).copy_(stored)), offsets


def zero_offsets(param: Tensor) -> Tensor:
    """Zero block offsets for this rank's part of a parameter. Offsets are never saved."""
    return torch.zeros(block_count(local(param).numel()), dtype=torch.int16, device=param.device)


def _block_pieces(source: Tensor, offsets: Tensor, target: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    pieces = source.reshape(-1).split(_PIECE), offsets.split(_PIECE // BLOCK), target.view(-1).split(_PIECE)
    return zip(*pieces, strict=True)
