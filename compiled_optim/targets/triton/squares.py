"""The functions by which kernels sum squares in pairs of fp32 values. Only those kernels import this module.

Consumer GPUs run fp64 at 1/64 of fp32's rate. A pair is a rounded sum and the sum of its rounding errors,
which together have about 47 bits, but only fp32's range.
"""

import triton
import triton.language as tl

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def plus_square(addend: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Rounded once. The interpreter's `fma` rounds the product too."""
    if _IS_INTERPRETED:
        return (x.to(tl.float64) * x.to(tl.float64) + addend.to(tl.float64)).to(tl.float32)
    return tl.fma(x, x, addend)


@triton.jit
def add_square(total: tl.tensor, error: tl.tensor, peak: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Knuth's two-sum with an exact product. `peak` is the largest magnitude so far."""
    new = plus_square(total, x)
    added = new - total
    lost = (total - (new - added)) + plus_square(added * -1, x)
    return new, error + lost, tl.maximum(peak, tl.abs(x))


@triton.jit
def sum_by_thread(total: tl.tensor, error: tl.tensor, threads: tl.constexpr) -> tl.tensor:
    """The pairs of each thread's lanes, joined in fp64."""
    shape: tl.constexpr = [threads, total.numel // threads]
    return tl.sum(tl.reshape(total, shape).to(tl.float64), 1) + tl.sum(tl.reshape(error, shape), 1).to(
        tl.float64
    )


@triton.jit
def is_out_of_range(total: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """Whether a program's pairs have met an inf or a NaN, have overflowed, or may have lost to underflow.

    An underflow loses at most 2**-150. All of a program's lose less than 2**-50 of this least peak's square.
    """
    return ~(total < float("inf")) | ((peak > 0) & (peak < 2.0**-40))
