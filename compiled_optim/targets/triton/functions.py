"""The functions that generated kernels call. Only those kernels import this module.

Narrow floats are converted by their bits: an A100 has no fp8 type, and Triton's interpreter rounds wrongly.
Transcendental functions work in fp64, since the fp32 ones are approximate. None needs libdevice's
interface, so the interpreter runs the code that a GPU runs.
"""

import triton
import triton.language as tl


@triton.jit
def read_scalar(values: tl.tensor, addresses: tl.tensor, live: tl.tensor) -> tl.tensor:
    """A scalar as fp64: by value if its address is 0. An address's lowest two bits give the dtype."""
    tagged = tl.load(addresses, live, 0)
    address, kind = tagged & -4, tl.where(tagged == 0, -1, tagged & 3)
    value = tl.load(values, live, 0).to(tl.float64, bitcast=True)
    single = tl.load(address.to(tl.pointer_type(tl.float32)), kind == 0, 0.0).to(tl.float64)
    double = tl.load(address.to(tl.pointer_type(tl.float64)), kind == 1, 0.0)
    short = tl.load(address.to(tl.pointer_type(tl.int32)), kind == 2, 0).to(tl.float64)
    long = tl.load(address.to(tl.pointer_type(tl.int64)), kind == 3, 0).to(tl.float64)
    found = tl.where(kind < 2, tl.where(kind == 0, single, double), tl.where(kind == 2, short, long))
    return tl.where(tagged == 0, value, found)


@triton.jit
def from_bfloat16(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)


@triton.jit
def from_float16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def to_float16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float16).to(tl.int16, bitcast=True)


@triton.jit
def from_float8(code: tl.tensor) -> tl.tensor:
    """Decode e4m3 by moving its fields into an fp16's, where the value is 256 times too small."""
    bits = code.to(tl.int32)
    half = tl.where((bits & 0x7F) == 0x7F, 0x7E00, (bits & 0x7F) << 7) | ((bits & 0x80) << 8)
    return half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def to_float8(x: tl.tensor) -> tl.tensor:
    """To the nearest e4m3 value, with ties to even. Beyond its range, to the largest."""
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    normal = (size - (120 << 23) + 0x7FFFF + ((size >> 20) & 1)) >> 20
    # Floats near 2**14 are spaced like the subnormals, so the addition does the rounding.
    subnormal = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True) - (141 << 23)
    code = tl.minimum(tl.where(size < (121 << 23), subnormal, normal), 0x7E)
    return (tl.where(x != x, 0x7F, code) | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def root(x: tl.tensor) -> tl.tensor:
    """IEEE's fp32 root. On ROCm, Triton 3.6's is NaN for a subnormal, so small values are scaled, exactly."""
    if tl.target_info.is_cuda():
        return tl.sqrt_rn(x)
    is_small = x < 2.0**-96
    return tl.sqrt_rn(x * tl.where(is_small, 2.0**64, 1.0)) * tl.where(is_small, 2.0**-32, 1.0)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(a != a, a, tl.where(a > b, a, b))


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(a != a, a, tl.where(a < b, a, b))


@triton.jit
def largest(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The maximum along an axis. As in torch, a NaN wins."""
    return tl.max(x, axis) + tl.sum(tl.where(x != x, x, 0.0), axis)


@triton.jit
def first_of_each(x: tl.tensor, groups: tl.constexpr) -> tl.tensor:
    """The first of each eight lanes."""
    four, _ = tl.split(tl.reshape(x, [groups, 2, 2, 2]))
    two, _ = tl.split(four)
    first, _ = tl.split(two)
    return first


@triton.jit
def halves(words: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Each word's lowest `bits`, and then its next. The bits above them are left in."""
    return tl.reshape(tl.join(words, words >> bits), [2 * words.numel])


@triton.jit
def load_in_words(first: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    """Aligned 8-bit or 16-bit elements. Loaded as such, they would take more instructions to widen."""
    kind: tl.constexpr = first.dtype.element_ty
    words = tl.multiple_of(first.to(tl.pointer_type(tl.int32)), 16)
    parts = halves(tl.load(words + tl.arange(0, lanes * kind.primitive_bitwidth // 32)), 16)
    if kind.primitive_bitwidth == 8:
        parts = halves(parts, 8)
    return parts.to(kind)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@triton.jit
def each_remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The remainder, with the sign of the divisor as in torch."""
    rest = (x.to(tl.float64) % y.to(tl.float64)).to(x.dtype)
    return tl.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@triton.jit
def each_exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x.to(tl.float64)).to(x.dtype)


@triton.jit
def each_log(x: tl.tensor) -> tl.tensor:
    return tl.log(x.to(tl.float64)).to(x.dtype)


@triton.jit
def each_expm1(x: tl.tensor) -> tl.tensor:
    """`exp(x) - 1`. Near 0, dividing by the logarithm of the rounded power cancels its rounding error."""
    wide = x.to(tl.float64)
    power = tl.exp(wide)
    near_zero = tl.where(power == 1, wide, (power - 1) * (wide / tl.log(power)))
    return tl.where(tl.abs(wide) < 1, near_zero, power - 1).to(x.dtype)


@triton.jit
def each_log1p(x: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float64)
    total = wide + 1
    near_zero = tl.where(total == 1, wide, tl.log(total) * (wide / (total - 1)))
    return tl.where(tl.abs(wide) < 1, near_zero, tl.log(total)).to(x.dtype)


@triton.jit
def each_tanh(x: tl.tensor) -> tl.tensor:
    less = each_expm1(tl.abs(x).to(tl.float64) * -2)
    size = tl.abs(less / (less + 2)).to(x.dtype)
    return tl.where(x < 0, size * -1, tl.where(x == 0, x, size))


@triton.jit
def each_pow(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    base, exponent = x.to(tl.float64), y.to(tl.float64)
    logarithm = tl.log(tl.abs(base))
    size = tl.exp(tl.where(logarithm == 0, logarithm, exponent * logarithm))
    odd = exponent - tl.floor(exponent * 0.5) * 2
    signed = tl.where(base.to(tl.int64, bitcast=True) < 0, tl.where(odd == 1, size * -1, size), size)
    # A finite negative base has no real fractional power, and its logarithm is the NaN that says so.
    undefined = tl.where(tl.abs(logarithm) < float("inf"), tl.where(base < 0, tl.log(base), signed), signed)
    return tl.where(exponent == 0, 1, tl.where(tl.floor(exponent) == exponent, signed, undefined)).to(x.dtype)
