"""FX graph in, FX graph out. docs/passes.md shows each pass."""

from compiled_optim.passes.canonicalise import canonicalise
from compiled_optim.passes.fuse_elementwise import fuse_elementwise
from compiled_optim.passes.hoist_scalars import hoist_scalars
from compiled_optim.passes.pipeline import KERNEL_PASSES, run_passes

__all__ = ["KERNEL_PASSES", "canonicalise", "fuse_elementwise", "hoist_scalars", "run_passes"]
