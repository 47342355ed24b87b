"""Muon's Newton-Schulz iteration on a stack of matrices: X <- p(X X^T) X, with p(G) = a + b G + c G^2.

In the Gram form, several rounds act on the small square G alone, and their product is applied to X once.
Rounding can give G negative eigenvalues, which each round multiplies by a^2, so G is then formed anew.
"""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.dynamo import is_being_traced
from compiled_optim.ir.whole_ops import whole_op

# One G is accurate enough for this many rounds, if the product of their a's is no larger than this.
_PER_GRAM = {
    torch.float64: (5, 1e6),
    torch.float32: (5, 1100),
    torch.float16: (2, 35),
    torch.bfloat16: (1, 0),
}
# On a CPU, a symmetric product is computed in strips, which skips one triangle. The width is the first of
# these that gives at least four strips. In bf16, copying the strips costs more than it saves.
_STRIPS = (192, 96)
# How many elements a CPU takes at a time. malloc would fault larger temporaries in page by page.
_CPU_PIECE = 1 << 21


@functools.cache
def _cpu_multiplies_bf16() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and "avx512_bf16" in description.read_text()  # CPUs with AMX have it too.


@torch.compiler.assume_constant_result
def product_dtype(device_type: str) -> torch.dtype:
    """The dtype of the matrix products. On accelerators, fp16 is as fast as bf16 and allows the Gram form."""
    if device_type != "cpu":
        return torch.float16
    return torch.bfloat16 if _cpu_multiplies_bf16() else torch.float32


@whole_op(lambda matrices, *_: matrices.new_empty(matrices.shape))
def orthogonalise(matrices: Tensor, coefficients: list[float], eps: float, gain: float) -> Tensor:
    """Bring the singular values of each matrix in the last two dimensions close to `gain`.

    `coefficients` has a, b and c of each round in turn.
    """
    if not matrices.numel():
        return matrices.clone()
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    rounds = [coefficients[start : start + 3] for start in range(0, len(coefficients), 3)]
    if not _runs_on_cpu(stack):
        result = _iterate(stack, rounds, eps).to(stack.dtype) * gain
    else:
        result, most = stack.new_empty(stack.shape), max(1, _CPU_PIECE // stack[0].numel())
        for piece, place in zip(stack.split(most), result.split(most), strict=True):
            place.copy_(_iterate(piece, rounds, eps)).mul_(gain)
    return result.reshape(matrices.shape).contiguous()


def _runs_on_cpu(tensor: Tensor) -> bool:
    """Whether this is eager code on a CPU. In a trace, pieces and strips would only lengthen the graph."""
    return tensor.is_cpu and not (torch.compiler.is_compiling() or is_being_traced())


def _iterate(x: Tensor, rounds: list[list[float]], eps: float) -> Tensor:
    dtype = torch.float64 if x.dtype == torch.float64 else product_dtype(x.device.type)
    is_tall = x.shape[1] > x.shape[2]
    norms = (x * x).sum(2, keepdim=True).sum(1, keepdim=True).sqrt()
    x = (x / norms.clamp(min=eps)).to(dtype)
    # k rounds on one G save 2(k-1) products with X, and add 3(k-1) square ones.
    most, growth = _PER_GRAM[dtype] if 2 * max(x.shape[1:]) > 3 * min(x.shape[1:]) else (1, 0)
    shift: tuple[Any, ...] = ()
    if dtype == torch.bfloat16:  # Around 0, the terms of p nearly cancel, and 8 bits are too few for that.
        shift = torch.eye(min(x.shape[1:]), dtype=dtype, device=x.device)[None], -0.5
        rounds = [[a + b / 2 + c / 4, b + c, c] for a, b, c in rounds]  # The same polynomial, in G - I/2.
    for run in _runs(rounds, most, growth):
        gram = _symmetric(x.mT, x, *shift) if is_tall else _symmetric(x, x.mT, *shift)
        x = _apply_rounds(x, gram, run, is_tall)
    return x


def _runs(rounds: list[list[float]], most: int, growth: float) -> list[list[list[float]]]:
    """The rounds, cut into runs that can share one G."""
    runs: list[list[list[float]]] = []
    product = 1.0
    for numbers in rounds:
        product *= abs(numbers[0])
        if not runs or len(runs[-1]) == most or product > growth:
            runs.append([])
            product = abs(numbers[0])
        runs[-1].append(numbers)
    return runs


def _apply_rounds(x: Tensor, gram: Tensor, rounds: list[list[float]], is_tall: bool) -> Tensor:
    """Apply rounds that share one Gram matrix to `x`.

    Their product is kept as `scale * I + rest`, since adding the two would round away most of a small `rest`.
    """
    scale, rest = 1.0, gram
    for index, (a, b, c) in enumerate(rounds):
        step = _symmetric(gram, gram, gram, b, c)
        rest = _symmetric(step, rest, (rest * a).add(step, alpha=scale), 1.0) if index else step
        scale *= a
        if index + 1 < len(rounds):
            half = _symmetric(step, gram, gram, a)
            gram = _symmetric(step, half, half, a)
    return torch.baddbmm(x, *((x, rest) if is_tall else (rest, x)), beta=scale)


def _symmetric(
    left: Tensor, right: Tensor, added: Any = None, beta: float = 0.0, alpha: float = 1.0
) -> Tensor:
    """`beta * added + alpha * left @ right`, which is known to be symmetric."""

    def product(rows: slice, columns: slice) -> Tensor:
        factors = left[:, rows], right[:, :, columns]
        if added is None:
            return torch.bmm(*factors)
        return torch.baddbmm(added[:, rows, columns], *factors, beta=beta, alpha=alpha)

    size = left.shape[1]
    takes_strips = _runs_on_cpu(left) and left.dtype != torch.bfloat16
    if not takes_strips or size < 4 * _STRIPS[-1]:
        return product(slice(None), slice(None))
    width = next(width for width in _STRIPS if size >= 4 * width)
    result = left.new_empty(len(left), size, size)
    for start in range(0, size, width):
        end = start + width
        result[:, start:end, start:] = strip = product(slice(start, end), slice(start, None))
        result[:, end:, start:end] = strip[:, :, width:].mT
    return result


@orthogonalise.definition.register_vmap
def _orthogonalise_vmap(info: Any, dims: Any, matrices: Tensor, *options: Any) -> tuple[Tensor, int]:
    return orthogonalise.op(matrices.movedim(dims[0], 0), *options), 0
