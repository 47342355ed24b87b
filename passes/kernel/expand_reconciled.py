"""Spell the comparison of a master with its weight in arithmetic, which every compiler keeps.

    reconciled(m, w)    ->    where(abs(m - w) <= half of w's spacing at m, m, w)

Other ops that a trace keeps whole are left alone.
"""

from torch.fx import GraphModule

from compiled_optim.ir.whole_ops import reconciled
from compiled_optim.passes.splice import expand_all


def expand_reconciled(gm: GraphModule) -> int:
    """Return the number of comparisons spelled out."""
    return expand_all(gm, reconciled.op, reconciled.function)
