"""Compare a master with its weight by a cast, which takes four GE nodes.

    reconciled(m, w)    ->    where(m.to(w.dtype) == w, m, w.float())

It differs from the arithmetic form only for a master halfway between two 16-bit values. The cast keeps such
a master only if the weight is the even value, which is the one that a step stores.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule

from compiled_optim.ir.whole_ops import reconciled
from compiled_optim.passes.splice import expand_all


def reconcile_by_cast(gm: GraphModule) -> int:
    """Return the number of comparisons rewritten."""
    return expand_all(gm, reconciled.op, _by_cast)


def _by_cast(master: Tensor, weight: Tensor) -> Tensor:
    return torch.where(master.to(weight.dtype) == weight, master, weight.float())
