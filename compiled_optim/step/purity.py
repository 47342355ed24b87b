"""Runs a rule on stand-in tensors: to refuse one that is not pure, and to learn whether it is element-wise.

Targets may split and concatenate the tensors of an element-wise rule. Any other rule is split into stages.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from compiled_optim._torch.tracing import TorchDispatchMode, is_mutating, isolated, tree_leaves
from compiled_optim.ir.stages import Shape, stand_in_shape
from compiled_optim.ir.whole_ops import kept_whole, sum_over_params
from compiled_optim.passes.analysis.nodes import is_pointwise
from compiled_optim.rules.rule import Rule
from compiled_optim.storage.formats import Format

_RANK_READERS = (Tensor.ndim.__get__, Tensor.dim, Tensor.ndimension)  # type: ignore[attr-defined]
_SIZE_READERS = (Tensor.shape.__get__, Tensor.nbytes.__get__, Tensor.squeeze, torch.squeeze)  # type: ignore[attr-defined]
# Any other function that returns no tensor, such as `numel` or `is_same_size`, is taken to read sizes.
_READS_NO_SIZES = ("__get__", "__hash__", "is_floating_point", "is_complex", "element_size", "result_type")


class _NotElementwise(BaseException):
    pass


@functools.cache
def is_elementwise(rule: Rule) -> bool:
    """Whether the rule is element-wise. Raises `TypeError` if it is, but is not pure."""
    if rule.state_shapes or rule.group_keys:
        return False
    try:
        _probe(rule, (3,), torch.float32, only_elementwise=True)
        with contextlib.suppress(Exception):  # It may branch on its dtype, and need not suit this one.
            _probe(rule, (3,), torch.float64, only_elementwise=True)
    # The rule may need a matrix. A real fault will be raised again later.
    except (_NotElementwise, RuntimeError, IndexError):
        return False
    return True


@functools.cache
def stand_in_for(rule: Rule, dtype: torch.dtype, shape: Shape) -> Shape | None:
    """A shape whose trace also serves `shape`, or None if sizes matter. Raises if the rule is not pure."""
    reads = _reads(rule, dtype, len(shape) or 1)
    if reads is not None and "sizes" not in reads and (shape or "rank" not in reads):
        return stand_in_shape(len(shape) or 1)
    _probe(rule, shape, dtype, only_elementwise=False)
    return None


@functools.cache
def takes_totals(rule: Rule, shape: Shape) -> bool:
    if is_elementwise(rule) or 0 in shape:
        return False
    return _probe(rule, shape, torch.float32, only_elementwise=False).takes_totals


@functools.cache
def _reads(rule: Rule, dtype: torch.dtype, rank: int) -> set[str] | None:
    """Which of "rank" and "sizes" the rule reads. None if it works only on some shapes of this rank."""
    shapes: Any = stand_in_shape(rank), stand_in_shape(rank, 1)
    if None in shapes or any(map(callable, rule.state_shapes.values())):
        return None
    try:
        first, second = (_probe(rule, shape, dtype, only_elementwise=False) for shape in shapes)
    except (Warning, MemoryError):
        raise
    except Exception:  # A real fault shows again on the real shape.
        return None
    # A torch function may read a size unseen by our modes. The numbers in the two runs then differ.
    return first.reads | second.reads | ({"sizes"} if first.numbers != second.numbers else set())


class _Seen(NamedTuple):
    # "rank" and "sizes".
    reads: set[str]
    # The Python numbers that the rule has computed with.
    numbers: list[str]
    takes_totals: bool


def _probe(rule: Rule, shape: Sequence[int], dtype: torch.dtype, only_elementwise: bool) -> _Seen:
    name = f"{type(rule).__name__}.update"
    shapes = [
        tuple(shape),
        *(Format(shape=rule.state_shapes.get(k)).shape_for(shape) for k in rule.state_keys),
    ]
    with isolated(), kept_whole():
        scalars = {key: torch.full((), 0.5, dtype=torch.float64) for key in rule._keywords["update"]}
        with torch.device("cpu" if only_elementwise else "meta"):
            tensors = [torch.ones(size, dtype=dtype) for size in (shape, *shapes)]
            inputs = [*tensors, *scalars.values()]
            varying = [*tensors, *(scalars[key] for key in ("step", *rule.number_keys) if key in scalars)]
            with (
                _OnlyPure(name, inputs, varying, only_elementwise) as ops,
                _ShapeReads(only_elementwise) as mode,
            ):
                results = rule.update(*tensors, **scalars)
    shapes += [()] * len(rule.group_keys)
    if (
        not isinstance(results, tuple | list)
        or [getattr(result, "shape", None) for result in results] != shapes
    ):
        raise TypeError(
            f"{name} must return a tuple of {len(shapes)} tensors, each in the shape that it came in: "
            "the parameter, then each of state_keys" + ", then each of group_keys" * bool(rule.group_keys)
        )
    for key, value in zip(reversed(rule.group_keys), reversed(results), strict=False):
        if any(value is tensor for tensor in varying):
            raise TypeError(f"{name} must make {key!r} of options and totals, which all parameters share")
    return _Seen(mode.reads, ops.numbers, ops.takes_totals)


class _ShapeReads(TorchFunctionMode):
    def __init__(self, only_elementwise: bool) -> None:
        super().__init__()
        self._only_elementwise, self.reads = only_elementwise, set[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        has_dims = any(isinstance(leaf, Tensor) and leaf.dim() for leaf in tree_leaves((args, kwargs)))
        if has_dims and (func in _RANK_READERS or _reads_sizes(func, args, result)):
            if self._only_elementwise:
                raise _NotElementwise
            self.reads.add("rank" if func in _RANK_READERS else "sizes")
        return result


def _reads_sizes(func: Any, args: Any, result: Any) -> bool:
    # Indexing skips a slice that covers its dimension, so it reads the size without an op.
    if func is Tensor.__getitem__:
        indices = args[1] if isinstance(args[1], tuple) else args[1:]
        return any(isinstance(index, slice) and index != slice(None) for index in indices)
    has_tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
    return func in _SIZE_READERS or not (has_tensors or func.__name__ in _READS_NO_SIZES)


class _OnlyPure(TorchDispatchMode):
    def __init__(
        self, name: str, inputs: list[Tensor], varying: list[Tensor], only_elementwise: bool
    ) -> None:
        """`varying` has the tensors that differ between parameters. All derived from them are appended."""
        super().__init__()
        self._varying, self.numbers, self.takes_totals = varying, list[str](), False
        self._name, self._inputs, self._only_elementwise = name, inputs, only_elementwise

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name == "_local_scalar_dense":
            raise TypeError(f"{self._name} reads a tensor's value; use torch.where, or make it a choice")
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise TypeError(f"{self._name} must not draw random numbers, but calls {name}")
        has_dims = any(isinstance(leaf, Tensor) and leaf.dim() for leaf in tree_leaves(args))
        if self._only_elementwise and (func is sum_over_params.op or (has_dims and not is_pointwise(func))):
            raise _NotElementwise
        self.takes_totals |= func is sum_over_params.op
        result = torch.empty_like(args[0]) if func is sum_over_params.op else func(*args, **(kwargs or {}))
        if is_mutating(func) and any(result is tensor for tensor in self._inputs):
            raise TypeError(f"{self._name} must not change its arguments, but calls {name}")
        if self._only_elementwise and not has_dims and isinstance(result, Tensor) and result.dim():
            raise _NotElementwise
        if is_pointwise(func) or not has_dims:
            self.numbers += [
                repr(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, int | float)
            ]
        if func is not sum_over_params.op and set(map(id, self._varying)) & set(map(id, tree_leaves(args))):
            self._varying += [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        return result
