"""Refuses a user's rule that is not element-wise: targets cut and join tensors, so it would go wrong."""

import functools
from typing import Any

import torch

from compiled_optim._torch.tracing import TorchDispatchMode, is_mutating, isolated, tree_leaves
from compiled_optim.rules.rule import Rule, call_rule

_ALSO_ELEMENTWISE = ("_to_copy", "clone", "detach", "alias", "zeros_like", "ones_like", "full_like")
_SIZE = 3


@functools.cache
def require_elementwise(rule: Rule, scalar_names: tuple[str, ...]) -> None:
    if type(rule).update.__module__.startswith("compiled_optim.rules."):
        return
    with isolated():
        tensors = [torch.ones(_SIZE) for _ in range(2 + len(rule.state_keys))]
        scalars = {name: torch.full((), 0.5, dtype=torch.float64) for name in scalar_names}
        with _OnlyElementwise(f"{type(rule).__name__}.update", [*tensors, *scalars.values()]):
            results = call_rule(rule, "update", scalars, *tensors)
    wanted = len(tensors) - 1
    shapes = [getattr(r, "shape", None) for r in results] if isinstance(results, tuple | list) else None
    if shapes != [(_SIZE,)] * wanted:
        raise TypeError(
            f"{type(rule).__name__}.update must return a tuple of {wanted} tensors of the parameter's shape: "
            "the parameter, then each of state_keys"
        )


class _OnlyElementwise(TorchDispatchMode):
    def __init__(self, name: str, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._name, self._inputs = name, inputs

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name == "_local_scalar_dense":
            raise TypeError(f"{self._name} reads a tensor's value; use torch.where, or make it a choice")
        if is_mutating(func) and any(result is tensor for tensor in self._inputs):
            raise TypeError(f"{self._name} must not change its arguments, but calls {name}")
        only_scalars = not any(isinstance(t, torch.Tensor) and t.dim() for t in tree_leaves((args, result)))
        if not (only_scalars or torch.Tag.pointwise in func.tags or name in _ALSO_ELEMENTWISE):
            raise TypeError(f"{self._name} must be element-wise, but calls {name}")
        return result
