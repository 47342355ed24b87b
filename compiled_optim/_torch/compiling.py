import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from compiled_optim._torch.features import ISOLATED_RECOMPILES


def compile_apart(function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    """`torch.compile`, with a count of recompilations of its own where torch can keep one."""
    options: dict[str, Any] = {"isolate_recompiles": True} if ISOLATED_RECOMPILES.present else {}
    return torch.compile(function, backend=backend, **options)


def raising_errors(raises: bool) -> Any:
    """A context in which Dynamo raises when it fails or reaches its limit, or else runs the frame eagerly."""
    return torch._dynamo.config.patch(suppress_errors=not raises, fail_on_recompile_limit_hit=raises)


def complaints() -> collections.Counter[str]:
    """Why Dynamo has broken graphs, given up on frames or failed, in this process."""
    counters = torch._dynamo.utils.counters
    failures = [m.fail_reason for m in torch._dynamo.utils.get_compilation_metrics() if m.fail_reason]
    return counters["graph_break"] + counters["unimplemented"] + collections.Counter(failures)


@contextlib.contextmanager
def hiding_floats(examples: Iterable[Any]) -> Iterator[None]:
    """Keep the floats that these graph inputs hold from being specialised.

    AOTAutograd has Dynamo specialise every float of the frame that it does not meet in its graph.
    """
    hidden = []
    for example in examples:
        if isinstance(number := getattr(example, "item_memo", None), torch.SymFloat):
            shapes, symbol = number.node.shape_env, number.node._expr
            known = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
            if symbol in known:
                hidden.append((known, symbol, known.pop(symbol)))
    try:
        yield
    finally:
        for known, symbol, value in hidden:
            known[symbol] = value
