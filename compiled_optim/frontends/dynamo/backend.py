"""`torch.compile(..., backend="compiled_optim")`.

torch imports this module when a program names the backend, which is before Dynamo meets an optimizer.
The package itself does not import it.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from compiled_optim._torch.inductor import LIKE_EAGER, inductor_backend
from compiled_optim._torch.optimizer_variable import patch_optimizer_tracing
from compiled_optim.frontends.dynamo import compiled_graph
from compiled_optim.step.execute import Executor
from compiled_optim.targets.base import is_disabled

patch_optimizer_tracing()


def backend(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Options: `target`, `strict` and `compiler_config` as in `compile_step`; others are Inductor's."""
    options = dict(options or {})
    executor = Executor(
        options.pop("target", "auto"), options.pop("strict", False), options.pop("compiler_config", None)
    )
    inductor = inductor_backend({**LIKE_EAGER, **options}, mode)
    if is_disabled():
        return gm.forward
    return compiled_graph.compile_graph(gm, example_inputs, executor, inductor).run
