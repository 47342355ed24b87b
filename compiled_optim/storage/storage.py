"""How a parameter and all its state are kept: the load and the store around every rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from compiled_optim.storage import blocks, masters
from compiled_optim.storage.formats import Format, magnitudes
from compiled_optim.storage.noise import LINEAR_BITS, Noise

MASTER = "master_param"
EMA = "ema"
NORMS = ("update_norm", "weight_norm")
REMAINDER = Format(torch.int16)
# A distributed run saves it as int32, and some wrappers put what was saved straight into the state.
REMAINDER_DTYPES = (torch.int16, torch.int32)
# Far below any gradient whose square overflows, and far above any that trains.
_HUGE = 2.0**40


def scale_key(key: str) -> str:
    return f"{key}_scale"


def offsets_key(key: str) -> str:
    return f"{key}_offsets"


def unless_skipped(skip: Tensor | None, old: Tensor, new: Tensor) -> Tensor:
    return new if skip is None else torch.where(skip != 0, old, new)


@dataclass(frozen=True)
class Storage:
    weight: Format
    # The rule's state, and then any of `EMA`, `NORMS` and `MASTER`.
    keys: tuple[str, ...]
    formats: tuple[Format, ...]
    # The keys that `ema_decay` and `track_norms` add. A rule's state of the same name is not among them.
    tracked: tuple[str, ...] = ()

    @property
    def master(self) -> Format | None:
        return self.formats[-1] if MASTER in self.keys else None

    @property
    def scaled(self) -> dict[str, Format]:
        return {key: fmt for key, fmt in zip(self.keys, self.formats, strict=True) if fmt.scaled}

    @property
    def blocked(self) -> list[str]:
        return [key for key, fmt in zip(self.keys, self.formats, strict=True) if fmt.blocked]

    @property
    def tensor_keys(self) -> tuple[str, ...]:
        """The state that a kernel takes as operands."""
        return (
            *self.keys,
            *[scale_key(key) for key in self.scaled],
            *[offsets_key(key) for key in self.blocked],
        )

    @property
    def operand_formats(self) -> tuple[Format, ...]:
        """The formats of `tensor_keys`, less the block offsets."""
        return (*self.formats, *[Format(torch.float32, shape="tensor")] * len(self.scaled))

    @property
    def stochastic(self) -> bool:
        return any(fmt.stochastic for fmt in (self.weight, *self.formats))

    @property
    def _rounds_only_second_moments(self) -> bool:
        return all(fmt.second_moment for fmt in (self.weight, *self.formats) if fmt.stochastic)

    @property
    def rounds_as_torch(self) -> bool:
        """Whether the weight and the rule's state have torch's dtypes and rounding."""
        formats = [fmt for key, fmt in zip(self.keys, self.formats, strict=True) if key not in self.tracked]
        return not any(fmt.dtype or fmt.stochastic for fmt in (self.weight, *formats))

    @property
    def is_plain_torch(self) -> bool:
        """Whether the state is exactly what torch.optim would keep, with no extra keys."""
        return self.rounds_as_torch and not self.tracked

    def load(self, weight: Tensor, stored: Sequence[Tensor]) -> list[Tensor]:
        """The parameter and its state, in fp32 or fp64. `stored` has the tensors of `tensor_keys`."""
        count, scales = len(self.keys), self._scales(stored)
        values = [
            tensor if fmt == REMAINDER else fmt.decode(tensor, scales.get(key))
            for key, fmt, tensor in zip(self.keys, self.formats, stored[:count], strict=True)
        ]
        if self.master is None:
            return [self.weight.decode(weight, None), *values]
        master = values.pop()
        if self.master == REMAINDER:
            return [masters.joined(weight, master), *values]
        return [masters.reconciled(master, weight), *values]

    def _scales(self, stored: Sequence[Tensor]) -> dict[str, Tensor]:
        """The scale or the offsets of each key that has them."""
        if len(stored) == len(self.keys):
            return {}
        return dict(zip((*self.scaled, *self.blocked), stored[len(self.keys) :], strict=True))

    def store(
        self,
        weight: Tensor,
        stored: Sequence[Tensor],
        values: Sequence[Tensor],
        skip: Tensor | None,
        noise: Noise | None,
    ) -> None:
        ordered = values[1:] if self.master is None else (*values[1:], values[0])
        by_key, old, scales = dict(zip(self.keys, ordered, strict=True)), self._scales(stored), {}
        if old:
            self._clear_dead_moments(by_key)
        for key, fmt in self.scaled.items() if old else ():
            scale = fmt.scale_for(magnitudes(by_key[key]).max()) if weight.numel() else old[key]
            scales[key] = unless_skipped(skip, old[key], scale)
        # Weights get evenly spread noise, so errors cancel over steps. State feeds back into itself, so it
        # gets independent noise.
        for_weight, for_state = (noise.even, noise.independent) if noise else (None, None)
        if noise and self._rounds_only_second_moments:  # Such a kernel then needs no hash.
            for_state = noise.linear
        # An element's moments share one number. That is quicker, and in their ratio the errors partly cancel.
        for_blocks = noise.linear(LINEAR_BITS) if noise and self.blocked else None
        results, offsets = [], []
        for key, fmt, tensor in zip(self.keys, self.formats, stored[: len(self.keys)], strict=True):
            if fmt.blocked:
                encoded = blocks.encode(by_key[key].float(), not fmt.second_moment, for_blocks)
                results.append(encoded[0])
                offsets.append(encoded[1])
            elif fmt != REMAINDER:
                dither = for_weight if key == MASTER else for_state
                results.append(fmt.encode(by_key[key], tensor.dtype, scales.get(key), dither))
        if self.master is None:
            new_weight = self.weight.encode(values[0], weight.dtype, None, for_weight)
        elif self.master == REMAINDER:
            new_weight, remainder = masters.split(values[0].float())
            results.append(remainder)
        else:
            new_weight = self.master.decode(results[-1], scales.get(MASTER)).to(weight.dtype)
        targets = (weight, *stored)
        # A rule may return an argument, such as the old weight as state, which is about to be overwritten.
        pairs = zip(targets, (new_weight, *results, *scales.values(), *offsets), strict=True)
        writes = [
            (t, r.clone() if any(r is other for other in targets) else r) for t, r in pairs if r is not t
        ]
        for tensor, result in writes:
            tensor.copy_(result)

    def _clear_dead_moments(self, by_key: dict[str, Tensor]) -> None:
        squares = [key for key, fmt in zip(self.keys, self.formats, strict=True) if fmt.second_moment]
        for key in [
            key for key in (*self.scaled, *self.blocked) if squares and key not in (*squares, MASTER)
        ]:
            # Once its second moment has overflowed, an element's updates are 0. Its huge first moment would
            # only set a scale in which those of the other elements are noise.
            is_dead = (by_key[squares[0]] == math.inf) & (by_key[key].abs() > _HUGE)
            by_key[key] = torch.where(is_dead, 0.0, by_key[key])

    def __str__(self) -> str:
        parts = [f"{fmt} {key}" for key, fmt in self.scaled.items() if key != MASTER]
        parts += [f"int8 {key}" for key in self.blocked] + list(self.tracked)
        if self.master is not None:
            parts.append("remainder" if self.master == REMAINDER else f"{self.master} master")
        return ", ".join([*parts, "stochastic rounding"] if self.stochastic else parts)
