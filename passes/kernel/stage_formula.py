"""A stage, and a sequence of stages that a target runs in one go."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim.ir.kernel import KernelKey
from compiled_optim.ir.stages import REDUCED, Extent, Result, Value

_RUN = 128


class Place(NamedTuple):
    """An argument that is an input of the formula, or the result of an earlier op."""

    number: int


class Op(NamedTuple):
    target: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # As in the rule: the dtype that mixed floats are promoted to, the result's, and whether it is 0-d.
    common: torch.dtype | None
    dtype: torch.dtype | None
    is_0d: bool
    # Whether it depends only on the update's scalars.
    is_shared: bool = False


@dataclass(frozen=True)
class StageFormula:
    """Element-wise ops without the views between them, so that stages of all shapes print alike.

    Dropping a view changes which tensors are 0-d, and so how torch promotes. Each op has its dtypes with it.
    """

    signature: str
    ops: tuple[Op, ...] = field(compare=False)
    writes: tuple[tuple[int, int], ...] = field(compare=False)
    results: tuple[tuple[int, torch.dtype], ...] = field(compare=False)
    # If set, a tensor's 0-d values are not promoted to fp64 when they meet the scalars.
    avoids_fp64: bool = False

    def __call__(self, *inputs: Tensor, shared: dict[int, Tensor] | None = None) -> tuple[Tensor, ...] | None:
        """Run the ops.

        `shared` caches results that depend only on the scalars, for calls with the same ones.
        """
        values = list(inputs)
        for op in self.ops:
            if shared is None or not op.is_shared:
                values.append(self._apply(op, values))
                continue
            if id(op) not in shared:
                shared[id(op)] = self._apply(op, values)
            values.append(shared[id(op)])

        def unwritten(index: int) -> Tensor:
            is_written = any(values[index] is inputs[target] for target, _ in self.writes)
            return values[index].clone() if is_written else values[index]

        results = [unwritten(index).to(dtype) for index, dtype in self.results]
        for target, value in [(target, unwritten(index)) for target, index in self.writes]:
            inputs[target].copy_(value)
        return tuple(results) or None

    def _apply(self, op: Op, values: list[Tensor]) -> Tensor:
        is_free = self.avoids_fp64 and op.is_0d

        args = [values[given.number] if type(given) is Place else given for given in op.args]
        kwargs = op.kwargs and {k: values[v.number] if type(v) is Place else v for k, v in op.kwargs.items()}
        if op.common is not None and not is_free:
            args = [_widened(argument, op.common) for argument in args]
        result = op.target(*args, **kwargs)
        if op.dtype in (None, result.dtype) or (is_free and op.dtype == torch.float64):
            return result
        return result.to(op.dtype)

    def __str__(self) -> str:
        return f"stage of {len(self.ops)} ops"


def _widened(argument: Any, dtype: torch.dtype) -> Any:
    is_narrower = (
        isinstance(argument, Tensor) and argument.is_floating_point() and argument.itemsize < dtype.itemsize
    )
    return argument.to(dtype) if is_narrower else argument


class Stage(NamedTuple):
    """An element-wise kernel over one extent of the grid. Values are given by their index."""

    key: KernelKey
    domain: Extent
    # Values with one number for the tensor. They are the key's last scalars, so its prologue works on them.
    numbers: tuple[int, ...]
    # The key's operands. Those of a smaller extent are broadcast.
    operands: tuple[int, ...]
    results: tuple[Result, ...]

    @property
    def reads(self) -> tuple[int, ...]:
        return (*self.operands, *self.numbers)

    @property
    def writes(self) -> tuple[int, ...]:
        return (*(self.operands[index] for index in self.key.writes), *(r.value for r in self.results))

    def renumbered(self, new: dict[int, int]) -> "Stage":
        return self._replace(
            numbers=tuple([new[index] for index in self.numbers]),
            operands=tuple([new[index] for index in self.operands]),
            results=tuple([Result(op, new[index]) for op, index in self.results]),
        )


# From a stage's index and the tensors that it `reads` to what it returns.
CallStage = Callable[[int, list[Tensor]], Sequence[Tensor] | None]


@dataclass(frozen=True)
class Stages:
    """A sequence of stages that a target runs in one launch, as the formula of a `KernelKey`."""

    stages: tuple[Stage, ...]
    # The key's operands, and then the values that never leave these stages, which the target keeps.
    values: tuple[Value, ...]
    operand_count: int
    # Whether all rows count as one tensor, as for the gradient norm. There are then two stages: one sums over
    # all rows, and one uses that sum with the first row's operands.
    is_joined: bool = False
    name: str = ""

    def __call__(self, *inputs: Tensor) -> None:
        raise TypeError("Stages run only on a target, which knows each row's grid")

    def run(self, row: Sequence[Any], call: CallStage, is_ordered: bool = False) -> dict[int, Tensor]:
        """Run the stages on one row, with torch ops for the reductions.

        torchair converts those unless `is_ordered`.

        The row is viewed on its grid. If the stages are flat, it may have any shape. It may have None for a
        result that need not be stored. All values are returned, by index.
        """
        values = dict(enumerate(row))
        for index, stage in enumerate(self.stages):
            tensors = [values[value] for value in stage.reads]
            for (op, value), found in zip(stage.results, call(index, tensors) or (), strict=True):
                dims = list(range(found.dim()) if self.is_flat else REDUCED[self.values[value].extent])
                dims = [dim for dim in dims if found.shape[dim] > 1]
                if op == "sum" and dims:
                    found = ordered_sum(found, dims, True) if is_ordered else found.sum(dims, keepdim=True)
                for dim in dims if op == "max" else ():
                    found = found.max(dim, keepdim=True).values
                # With nothing to reduce it may be an operand itself, which a later stage overwrites.
                values[value] = found.clone() if any(found is tensor for tensor in tensors) else found
                if value < len(row) and row[value] is not None:
                    row[value].copy_(found)
        return values

    def only_reduces(self, stage: Stage) -> bool:
        """Whether a stage writes only one number per tensor for each of its results."""
        return all(self.values[value].extent is Extent.TENSOR is not stage.domain for value in stage.writes)

    def walks_rows(self, stage: Stage) -> bool:
        """Whether a stage needs each element's row or column, to broadcast or to reduce."""
        extents = {self.values[index].extent for index in (*stage.operands, *stage.writes)}
        return not extents <= {stage.domain, Extent.TENSOR}

    @functools.cached_property
    def is_flat(self) -> bool:
        """Whether all reductions are over whole tensors, whose shapes then make no difference."""
        return {value.extent for value in self.values} <= {Extent.TENSOR, Extent.ELEMENT}

    def broadcasting_key(self, stage: Stage) -> KernelKey:
        """A stage's key with its numbers as its last operands, for a target that runs all prologues first."""
        return _broadcasting(stage.key, tuple([self.values[index].dtype for index in stage.numbers]))

    def __str__(self) -> str:
        return self.name or f"{len(self.stages)} stages"


@functools.cache
def _broadcasting(key: KernelKey, numbers: tuple[torch.dtype, ...]) -> KernelKey:
    count = key.scalar_count - len(numbers)
    formula = dataclasses.replace(key.formula, avoids_fp64=True)  # type: ignore[type-var]
    moved = _NumbersLast(formula, count, count + len(key.dtypes), len(numbers))
    return dataclasses.replace(key, formula=moved, scalar_count=count, dtypes=(*key.dtypes, *numbers))


@dataclass(frozen=True)
class _NumbersLast:
    formula: Callable[..., Any]
    # Where the operands start and end among the inputs, and how many numbers follow them.
    start: int
    end: int
    count: int

    def __call__(self, *inputs: Tensor) -> Any:
        start, end, last = self.start, self.end, self.end + self.count
        return self.formula(*inputs[:start], *inputs[end:last], *inputs[start:end], *inputs[last:])

    def __str__(self) -> str:
        return str(self.formula)


def stages_of(key: KernelKey) -> Stages | None:
    return key.formula if isinstance(key.formula, Stages) else None


def ordered_sum(values: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """A sum on the CPU whose result, unlike `Tensor.sum`'s, is the same for any number of threads."""
    total, dims = values, [dim % values.dim() for dim in dims or range(values.dim()) if values.dim()]
    if values.dim() - 1 in dims and values.shape[-1] >= 2 * _RUN:
        # torch gives each of several sums to one thread, and is faster than `cumsum`.
        whole = values.shape[-1] // _RUN * _RUN
        total = torch.cat([values[..., :whole].unflatten(-1, (-1, _RUN)).sum(-1), values[..., whole:]], -1)
    for dim in (dim for dim in dims if values.shape[dim] > 1):
        total = total.double().cumsum(dim).narrow(dim, -1, 1)
    return (total if keepdim else total.squeeze(dims)).to(
        values.dtype if values.is_floating_point() else torch.long
    )
