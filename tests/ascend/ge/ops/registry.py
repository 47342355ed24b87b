"""The table of ops that the interpreter knows."""

from collections.abc import Callable
from typing import NamedTuple


class Op(NamedTuple):
    compute: Callable  # (*inputs, **attributes) -> a tensor or a sequence of them
    index_operands: tuple  # positions of the shapes and axes, which arrive as lists of ints
    aliases: bool  # whether the output may be the first input's memory


OPS = {}


def op(op_type, *, index_operands=(), aliases=False):
    def register(compute):
        OPS[op_type] = Op(compute, index_operands, aliases)
        return compute

    return register
