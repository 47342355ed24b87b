"""The buckets of the last native scan, for steps that differ from it only in addresses and scalars.

Every option and every tensor is still checked on each step. This only saves building the same buckets and
launches again, which is most of a step on a few small tensors.
"""

import ctypes
import threading
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from compiled_optim.ir.kernel import Scalar
from compiled_optim.state.bookkeeping import Bookkeeping
from compiled_optim.state.empty_master import holds_master
from compiled_optim.state.scalars import as_scalar, as_scalars
from compiled_optim.state.spec import OptimizerSpec, StateSpec
from compiled_optim.step.plan import Plan
from compiled_optim.step.scaling import GradScaling
from compiled_optim.targets.base import Bucket


class SteadyRun(NamedTuple):
    bucket: Bucket
    # Its group's place among those that have parameters.
    group: int
    spec: StateSpec
    weight_dtype: torch.dtype
    scalar_names: tuple[str, ...]
    # Each row's place in the optimizer.
    places: "array[float]"


def scalar_sets(values: tuple[Scalar, ...], places: Sequence[float] | None) -> list[tuple[Scalar, ...]]:
    """One set of scalars for all rows. With `places`, one per row, ending in the seed of its rounding."""
    return [values] if places is None else list(map(values.__add__, zip(places)))


class SteadyStep:
    def __init__(
        self,
        rescan: Callable[..., int],
        arguments: tuple[Any, ...],
        found: Any,
        runs: list[SteadyRun],
        commit: Callable[[torch.Tensor | None], None],
    ) -> None:
        """`arguments` are the scan's keys, samples and shapes, and `found` is a copy of its runs."""
        for native, run in zip(found, runs, strict=True):
            native.sizes = run.bucket.sizes.buffer_info()[0]  # type: ignore[attr-defined]
            native.indices, native.addresses = (
                run.places.buffer_info()[0],
                run.bucket.addresses.buffer_info()[0],
            )
        keys, samples, shapes = arguments
        self._rescan, self._commit, self._groups = rescan, commit, len(keys)
        self._arguments = ctypes.py_object(keys), ctypes.py_object(samples), shapes, found, len(runs)
        self._runs = [(run, native.numbers) for run, native in zip(runs, found, strict=True)]
        self._buckets = [run.bucket for run in runs]
        # A kernel reads the buckets' tables without the GIL, so no other thread may write them.
        self._thread = threading.get_ident()

    def plan(
        self, optimizer: Any, spec: OptimizerSpec, bookkeeping: Bookkeeping, scaling: GradScaling
    ) -> Plan | None:
        """This step's plan, or None if it needs other buckets."""
        groups, params, state = [], [], optimizer.state
        for group in optimizer.param_groups:
            if listed := list(group["params"]):
                groups.append(group)
                params.append(listed)
        if (
            len(groups) != self._groups
            or self._thread != threading.get_ident()
            or spec.rule_type._asks_params
        ):
            return None
        if not self._rescan(ctypes.py_object(params), ctypes.py_object(state), *self._arguments):
            return None
        for (bucket, number, state_spec, dtype, names, places), counts in self._runs:
            group, first = groups[number], params[number][0]
            options = spec.options(group)
            if spec.state_spec_from(options, dtype) is not state_spec:
                return None
            if state_spec.storage.master is None and holds_master(state.get(first, {}), first):
                return None
            scalars = as_scalars({**state_spec.scalars(options), **scaling.scalars})
            if tuple(scalars) != names:
                return None
            taken = bookkeeping.steps_taken(group)
            values = *scalars.values(), counts[0] if taken is None else as_scalar("step", taken)
            bucket.scalar_sets = scalar_sets(values, places if bucket.key.positioned else None)
        return Plan(scaling, self._buckets, counts=[self._commit], is_scanned=True, is_steady=True)
