"""A plan as part of a larger graph, which also makes its gradients.

`describe` runs on every step. It lists the plan's tensors among the graph's inputs, and returns what is left
of the plan without them. Steps with equal descriptions share a graph, into which `emit_update` is traced.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim.ir.kernel import Kernel, KernelKey, Row, positions_if
from compiled_optim.ir.whole_ops import spelled_out
from compiled_optim.step.emit import as_tensor, real_row
from compiled_optim.step.plan import Plan
from compiled_optim.step.scaling import GradScaling
from compiled_optim.step.stage_parts import spans_params
from compiled_optim.targets.base import Bucket
from compiled_optim.targets.coefficients import upload


class Inputs:
    """A graph's inputs. Each tensor is listed once, so that the graph sees every reader of what it writes."""

    def __init__(self, first: Sequence[Any]) -> None:
        self.values = list(first)
        self._places = {id(value): place for place, value in enumerate(first)}

    def place(self, tensor: Tensor) -> int:
        if (place := self._places.setdefault(id(tensor), len(self.values))) == len(self.values):
            self.values.append(tensor)
        return place


class PlacedBucket(NamedTuple):
    """A bucket whose tensors are replaced by their indices among the graph's inputs."""

    key: KernelKey
    # None for an update with reductions, whose formula is traced as it is.
    kernel: Kernel | None
    # An fp64 table with a line for each scalar and an entry for each row.
    scalars: int
    # The weights, and then each piece of state.
    columns: tuple[tuple[int, ...], ...]


def describe(plan: Plan, inputs: Inputs, kernel_for: Callable[[Bucket], Kernel]) -> tuple[PlacedBucket, ...]:
    def places(column: list[Tensor]) -> tuple[int, ...]:
        return tuple(map(inputs.place, column))

    for bucket in (bucket for bucket in plan.buckets if spans_params(bucket.key, bucket.shapes)):
        raise NotImplementedError(f"{bucket.key} has a total or state for a group, which a graph cannot hold")
    return tuple(
        PlacedBucket(
            bucket.key,
            kernel_for(bucket) if not bucket.key.reduces else None,
            inputs.place(_scalar_table(bucket)),
            tuple(map(places, (bucket.columns[0], *bucket.columns[2:]))),
        )
        for bucket in plan.buckets
    )


def _scalar_table(bucket: Bucket) -> Tensor:
    """The bucket's scalars with an entry per row, so the graph does not depend on which counts are equal."""
    sets, device = bucket.scalar_sets, bucket.device
    on_host = [[0.0 if isinstance(value, Tensor) else value for value in values] for values in sets]
    by_set = torch.tensor(on_host, dtype=torch.float64, device="cpu")
    table = upload(by_set[list(bucket.set_of_row)].t().contiguous(), device)
    for index, values in enumerate(zip(*sets, strict=True)):
        if any(isinstance(value, Tensor) for value in values):
            tensors = [value if isinstance(value, Tensor) else as_tensor(value) for value in values]
            table[index].copy_(torch.stack([tensors[chosen].to(device) for chosen in bucket.set_of_row]))
    return table


def emit_update(
    bucket: PlacedBucket, inputs: Sequence[Any], grads: dict[int, Tensor], scaling: GradScaling
) -> None:
    """Update a bucket's rows with torch ops. `grads` has each gradient by the place of its weight."""
    key, kernel, count = bucket.key, bucket.kernel, len(bucket.columns[0])
    rows = [
        real_row((inputs[weight], grads[weight], *(inputs[place] for place in state)), lambda: key.keeps_0d)
        for weight, *state in zip(*bucket.columns, strict=True)
    ]
    # The plan was made before the graph had found the clip factor and the skip flag.
    found = {name: as_tensor(value) for name, value in scaling.scalars.items()}
    lines = zip(key.formula.scalar_names, inputs[bucket.scalars].unbind(), strict=False)  # type: ignore[attr-defined]
    scalars = [found.get(name, line) for name, line in lines]
    update = key.formula
    if kernel is not None:
        # Run the prologue on all rows at once, so that the number of fp64 nodes does not grow with them.
        scalars = kernel.prologue(*(scalars[index] for index in kernel.scalars))
        update = spelled_out(kernel.body)
    for values, row in zip(_by_row(scalars, count), rows, strict=True):
        operands = row if kernel is None else [row[index] for index in kernel.operands]
        update(*values, *operands, *positions_if(key.positioned, row[:1]))


def _by_row(scalars: Sequence[Tensor], count: int) -> list[Row]:
    columns = [line.unbind() if line.dim() else [line] * count for line in scalars]
    return list(zip(*columns, strict=True)) or [()] * count
