"""FX graph in, FX graph out. docs/architecture.md lists the passes."""

from compiled_optim.passes.ascend.decompose_for_torchair import decompose_for_torchair
from compiled_optim.passes.ascend.order_writes import order_writes
from compiled_optim.passes.ascend.recognise_adam import recognise_adam
from compiled_optim.passes.ascend.recognise_momentum import recognise_momentum
from compiled_optim.passes.ascend.reconcile_by_cast import reconcile_by_cast
from compiled_optim.passes.ascend.separate_writes import separate_writes
from compiled_optim.passes.fusion.allocate_outputs import allocate_outputs
from compiled_optim.passes.fusion.fuse_elementwise import fuse_elementwise
from compiled_optim.passes.fusion.lift_host_scalars import lift_host_scalars
from compiled_optim.passes.fusion.unroll_foreach import unroll_foreach
from compiled_optim.passes.kernel.cancel_step_size import cancel_step_size
from compiled_optim.passes.kernel.canonicalise import canonicalise
from compiled_optim.passes.kernel.expand_reconciled import expand_reconciled
from compiled_optim.passes.kernel.hoist_scalars import hoist_scalars
from compiled_optim.passes.pipeline import GRAPH_PASSES, KERNEL_PASSES, run_passes

__all__ = [
    "GRAPH_PASSES",
    "KERNEL_PASSES",
    "allocate_outputs",
    "cancel_step_size",
    "canonicalise",
    "decompose_for_torchair",
    "expand_reconciled",
    "fuse_elementwise",
    "hoist_scalars",
    "lift_host_scalars",
    "order_writes",
    "recognise_adam",
    "recognise_momentum",
    "reconcile_by_cast",
    "run_passes",
    "separate_writes",
    "unroll_foreach",
]
