"""A dispatch mode that reports each op, and the tensors that it writes, to callbacks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Batch norm writes them, and its schema does not say so.
_UNDECLARED = ("running_mean", "running_var")


class OpWatch(TorchDispatchMode):
    """`before` gets an op's namespace, its arguments and those that it writes. `after` gets new tensors."""

    def __init__(
        self, before: Callable[[str, list[Any], list[Tensor]], None], after: Callable[[list[Tensor]], None]
    ) -> None:
        super().__init__()
        self._before, self._after = before, after

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = op._schema, kwargs or {}
        named = {**dict(zip((formal.name for formal in schema.arguments), args, strict=False)), **kwargs}
        written = [
            named.get(formal.name)
            for formal in schema.arguments
            if formal.name in _UNDECLARED or (formal.alias_info and formal.alias_info.is_write)
        ]
        self._before(op.namespace, tree_leaves(named), _tensors(written))
        results = op(*args, **kwargs)
        if not any(result.alias_info for result in schema.returns):
            self._after(_tensors(results))
        return results


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
