"""GE ops by type. Operands and attributes follow the op's REG_OP prototype in CANN."""

from tests.ascend.ge.ops import (  # noqa: F401  # Importing a module registers its ops.
    attention,
    collectives,
    convolution,
    dropout,
    elementwise,
    in_place,
    layout,
    model,
    reductions,
)
from tests.ascend.ge.ops.registry import OPS

__all__ = ["OPS"]
