"""The rungs on which a training step can run, and which of them each batch shape takes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from compiled_optim._torch.dynamo import (
    FailOnRecompileLimitHit,
    TorchRuntimeError,
    failing_line,
    takes_gradients,
)
from compiled_optim.frontends.training.call import NotOneGraph
from compiled_optim.targets.base import summary

ONE_GRAPH = "one graph"
BLOCK_GRAPHS = "a graph for each block, between the hooks of FSDP2"
SEPARATE_GRAPHS = "the model and the update as separate graphs"
EAGER_MODEL = "the eager model with the compiled step"
# Where graphs are static, at most this many batch shapes are compiled.
MOST_SHAPES = 8
# A shape is traced again when the model changes its mode, or a Python number its value.
MOST_TRACES = 4 * MOST_SHAPES


class Rung(NamedTuple):
    name: str = ONE_GRAPH
    # Why the rungs above it were not used.
    reason: str = ""


class Ladder:
    def __init__(self, is_static: bool) -> None:
        self._is_static = is_static
        self._rungs: dict[Any, Rung] = {}

    def shape_of(self, batch: Any) -> Any:
        return _shape_of(batch) if self._is_static else None

    def rung_of(self, shape: Any) -> Rung:
        if shape in self._rungs:
            return self._rungs[shape]
        known = list(self._rungs.values())
        if len(known) == MOST_SHAPES and any(rung.name != EAGER_MODEL for rung in known):
            return Rung(EAGER_MODEL, f"{MOST_SHAPES} batch shapes have their graphs. Pad to fewer lengths")
        # If two shapes have failed as one graph and none has worked, a third is not tried.
        return known[-1] if len(known) > 1 and Rung() not in known else Rung()

    def remember(self, shape: Any, rung: Rung) -> None:
        if shape in self._rungs or len(self._rungs) < MOST_SHAPES:
            self._rungs[shape] = rung


def rung_after(error: Exception) -> Rung:
    """The next rung to try when one graph has failed with this error."""
    cause = getattr(error, "inner_exception", error)
    reason, place = str(cause) if isinstance(cause, NotOneGraph) else summary(cause), failing_line(error)
    # Separate graphs would fail on fake tensors too, and meet the same limit. They have no second derivative.
    skips_a_rung = isinstance(error, TorchRuntimeError | FailOnRecompileLimitHit) or takes_gradients(error)
    return Rung(
        EAGER_MODEL if skips_a_rung else SEPARATE_GRAPHS, f"at {place}: {reason}" if place else reason
    )


def _shape_of(batch: Any) -> tuple[Any, ...]:
    if isinstance(batch, Tensor):
        return batch.shape, batch.dtype
    if isinstance(batch, Mapping):  # A tokenizer's batch is no dict.
        return tuple((key, _shape_of(batch[key])) for key in sorted(batch, key=str))
    if dataclasses.is_dataclass(batch):
        return tuple(_shape_of(getattr(batch, field.name, None)) for field in dataclasses.fields(batch))
    return tuple(map(_shape_of, batch)) if isinstance(batch, tuple | list) else ()
