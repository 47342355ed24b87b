"""The ordered pass lists, and the loop that runs one."""

import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from torch.fx import GraphModule

from compiled_optim.ir.kernel import PassReport
from compiled_optim.passes.ascend.decompose_for_torchair import decompose_for_torchair
from compiled_optim.passes.ascend.order_writes import order_writes
from compiled_optim.passes.ascend.recognise_adam import recognise_adam
from compiled_optim.passes.ascend.recognise_momentum import recognise_momentum
from compiled_optim.passes.ascend.reconcile_by_cast import reconcile_by_cast
from compiled_optim.passes.ascend.separate_writes import separate_writes
from compiled_optim.passes.fusion.allocate_outputs import allocate_outputs
from compiled_optim.passes.fusion.fuse_elementwise import fuse_elementwise
from compiled_optim.passes.fusion.fuse_reducing import fuse_reducing
from compiled_optim.passes.fusion.lift_host_scalars import lift_host_scalars
from compiled_optim.passes.fusion.unroll_foreach import unroll_foreach
from compiled_optim.passes.kernel.cancel_step_size import cancel_step_size
from compiled_optim.passes.kernel.canonicalise import canonicalise
from compiled_optim.passes.kernel.expand_reconciled import expand_reconciled
from compiled_optim.passes.kernel.hoist_scalars import hoist_scalars

# A pass edits the module in place and returns how many times it matched.
Pass = Callable[[GraphModule], int]

# For a graph from Dynamo.
GRAPH_PASSES: tuple[Pass, ...] = (
    unroll_foreach,
    allocate_outputs,
    fuse_reducing,  # First, since the next would take the end of each such chain.
    fuse_elementwise,
    lift_host_scalars,  # After the fusion, which takes each chain's scalar work along.
)
# For one tensor's update.
KERNEL_PASSES: tuple[Pass, ...] = (
    expand_reconciled,
    canonicalise,
    cancel_step_size,
    hoist_scalars,  # After canonicalise, whose casts of scalars it hoists too.
    fuse_elementwise,
)
ASCEND_KERNEL_PASSES: tuple[Pass, ...] = (
    canonicalise,
    cancel_step_size,
    recognise_adam,  # Before the hoist, which hides how the scalars relate.
    recognise_momentum,
    reconcile_by_cast,  # After the recognisers, which take the whole op for the old weight.
    expand_reconciled,  # For a kernel that is built without the pass above.
    hoist_scalars,
    decompose_for_torchair,
    separate_writes,
    order_writes,
)

_runs = itertools.count()


def run_passes(gm: GraphModule, passes: Sequence[Pass]) -> tuple[PassReport, ...]:
    """Apply `passes` to `gm` in place. `COMPILED_OPTIM_DUMP_DIR` receives the graph at each stage."""
    stages = [PassReport("input", 0, _code(gm))]
    for apply in passes:
        matches = apply(gm)
        gm.graph.lint()
        gm.recompile()
        stages.append(PassReport(apply.__name__, matches, _code(gm)))
    if root := os.environ.get("COMPILED_OPTIM_DUMP_DIR"):
        folder = Path(root, f"{os.getpid()}-{next(_runs)}")
        folder.mkdir(parents=True, exist_ok=True)
        for index, stage in enumerate(stages):
            (folder / f"{index}-{stage.name}.txt").write_text(stage.graph, encoding="utf-8")
    return tuple(stages[1:])


def _code(gm: GraphModule) -> str:
    graphs = ((name, module) for name, module in gm.named_modules() if isinstance(module, GraphModule))
    return "\n\n".join(f"# {name or 'graph'}\n{module.code.strip()}" for name, module in graphs) + "\n"
