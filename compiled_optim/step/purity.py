"""Runs a rule on stand-in tensors: to refuse one that is not pure, and to learn whether it is element-wise.

Targets cut and join the tensors of an element-wise rule. Any other rule is split into stages.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from compiled_optim._torch.tracing import TorchDispatchMode, is_mutating, isolated, tree_leaves
from compiled_optim.passes.analysis.nodes import is_pointwise
from compiled_optim.rules.rule import Rule
from compiled_optim.storage.formats import Format

_SHAPE_READERS = (
    *(Tensor.shape.__get__, Tensor.ndim.__get__, Tensor.size, Tensor.dim, Tensor.ndimension),  # type: ignore[attr-defined]
    *(Tensor.numel, Tensor.nelement, Tensor.__len__, torch.numel),
)


class _NotElementwise(BaseException):
    pass


@functools.cache
def is_elementwise(rule: Rule) -> bool:
    """Raises `TypeError` for an element-wise rule that is not pure."""
    try:
        if not rule.state_shapes:
            _try_out(rule, (3,), "cpu", only_elementwise=True)
    except (_NotElementwise, RuntimeError, IndexError):  # It may need a matrix. A real fault shows again.
        return False
    return not rule.state_shapes


@functools.cache
def require_pure(rule: Rule, shape: tuple[int, ...]) -> None:
    _try_out(rule, shape, "meta", only_elementwise=False)


def _try_out(rule: Rule, shape: Sequence[int], device: str, only_elementwise: bool) -> None:
    name = f"{type(rule).__name__}.update"
    shapes = [
        tuple(shape),
        *(Format(shape=rule.state_shapes.get(k)).shape_for(shape) for k in rule.state_keys),
    ]
    with isolated():
        tensors = [torch.ones(own, device=device) for own in (shape, *shapes)]
        scalars = {key: torch.full((), 0.5, dtype=torch.float64) for key in rule._keywords["update"]}
        inputs = [*tensors, *scalars.values()]
        with _OnlyPure(name, inputs, only_elementwise), _NoShapes(only_elementwise):
            results = rule.update(*tensors, **scalars)
    if not isinstance(results, tuple | list) or [getattr(own, "shape", None) for own in results] != shapes:
        raise TypeError(
            f"{name} must return a tuple of {len(shapes)} tensors, each in the shape that it came in: "
            "the parameter, then each of state_keys"
        )


class _NoShapes(TorchFunctionMode):
    def __init__(self, is_active: bool) -> None:
        super().__init__()
        self._is_active = is_active

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_active and func in _SHAPE_READERS and args[0].dim():
            raise _NotElementwise
        return func(*args, **(kwargs or {}))


class _OnlyPure(TorchDispatchMode):
    def __init__(self, name: str, inputs: list[Tensor], only_elementwise: bool) -> None:
        super().__init__()
        self._name, self._inputs, self._only_elementwise = name, inputs, only_elementwise

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name == "_local_scalar_dense":
            raise TypeError(f"{self._name} reads a tensor's value; use torch.where, or make it a choice")
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise TypeError(f"{self._name} must not draw random numbers, but calls {name}")
        has_dims = any(isinstance(own, Tensor) and own.dim() for own in tree_leaves(args))
        if self._only_elementwise and has_dims and not is_pointwise(func):
            raise _NotElementwise
        result = func(*args, **(kwargs or {}))
        if is_mutating(func) and any(result is tensor for tensor in self._inputs):
            raise TypeError(f"{self._name} must not change its arguments, but calls {name}")
        if self._only_elementwise and not has_dims and isinstance(result, Tensor) and result.dim():
            raise _NotElementwise
        return result
