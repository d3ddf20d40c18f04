"""The operators of expressions that Triton lacks, or gives another meaning than NumPy."""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from anyattn._backends.triton.kernels.elements import (
    INFINITY,
    LOG2_E,
    decoded,  # noqa: F401
)
from anyattn._expr.evaluate import LARGEST_CAST

FARTHEST_CAST = tl.constexpr(LARGEST_CAST)
LOG10_E = tl.constexpr(math.log10(math.e))


@triton.jit
def int_mod(a, b):
    rest = a % tl.where((b == 0) | (b == -1), 1, b)
    return tl.where((rest != 0) & ((rest ^ b) < 0), rest + b, rest)


@triton.jit
def int_floordiv(a, b):
    divisor = tl.where((b == 0) | (b == -1), 1, b)
    quotient = a // divisor
    quotient -= ((quotient * divisor != a) & ((a ^ b) < 0)).to(quotient.dtype)
    return tl.where(b == 0, 0, tl.where(b == -1, -a, quotient))


@triton.jit
def float_div(a, b):
    """On a GPU `/` is approximate, and may miss a whole quotient."""
    a, b = tl.broadcast(a, b)
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def remainder_of(a, b):
    """On a GPU `%` comes from a rounded quotient."""
    a, b = tl.broadcast(a, b)
    return libdevice.fmod(a, b)


@triton.jit
def float_mod(a, b):
    rest = remainder_of(a, b)
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def float_floordiv(a, b):
    rest = remainder_of(a, b)
    rounds_down = (rest != 0) & ((rest < 0) != (b < 0))
    quotient = nearest(float_div(a - rest, b)) - rounds_down.to(rest.dtype)
    return tl.where(b == 0, a / b, quotient)


@triton.jit
def nearest(x):
    """Rounds halves to even."""
    below = tl.floor(x)
    is_odd = tl.floor(below * 0.5) * 2 != below
    return tl.where((x - below > 0.5) | ((x - below == 0.5) & is_odd), below + 1, below)


@triton.jit
def expm1(x):
    series = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040)))
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * series))
    return tl.where(tl.abs(x) < 0.35, series, tl.exp2(x * LOG2_E) - 1)


@triton.jit
def quick_tanh(x):
    """Its error is absolute, and so large beside a result near zero."""
    root = tl.rsqrt(tl.fma(tl.exp2(x * (-2 * LOG2_E)), 0.5, 0.5))
    return tl.fma(root, root, -1.0)


@triton.jit
def tanh(x):
    """The series keeps the relative accuracy near zero that a wide softcap needs."""
    square = x * x
    series = tl.fma(square, tl.fma(square, 62 / 2835, -17 / 315), 2 / 15)
    series = tl.fma(x * square, tl.fma(square, series, -1 / 3), x)
    # A plain division also guards against quotients so small that they would be lost here anyway.
    share = libdevice.fast_dividef(1.0, tl.exp2(x * (2 * LOG2_E)) + 1)
    return tl.where(square < 0.1, series, tl.fma(share, -2.0, 1.0))


@triton.jit
def float_pow(base, exponent):
    size = tl.where(tl.abs(base) == 1, 1.0, tl.exp2(exponent * tl.log2(tl.abs(base))))
    is_whole = tl.floor(exponent) == exponent
    is_odd = is_whole & (tl.floor(exponent * 0.5) * 2 != exponent)
    signed = tl.where((base < 0) & is_odd, -size, size)
    is_complex = (base < 0) & (base > -INFINITY) & ~is_whole
    return tl.where(exponent == 0, 1.0, tl.where(is_complex, float("nan"), signed))


@triton.jit
def whole_power(base, exponent):
    square, left = tl.broadcast(base, tl.abs(exponent))
    result = tl.full(square.shape, 1, square.dtype)
    while tl.max(left) > 0:
        result = tl.where((left & 1) == 1, result * square, result)
        square, left = square * square, left >> 1
    if base.dtype.is_floating():
        result = tl.where(exponent < 0, 1 / result, result)
    return result


@triton.jit
def unfused(product):
    """The choice keeps the compiler from adding to a product before it is rounded."""
    return tl.where(product == product, product, float("nan"))


@triton.jit
def snapped(x, within: tl.constexpr):
    """The whole number that x misses by no more than its own error, or else x."""
    whole = nearest(x)
    return tl.where(tl.abs(x - whole) <= tl.abs(x) * within, whole, x)


@triton.jit
def double_log2(x):
    """CUDA's own is just below 3 at 8."""
    return snapped(tl.log2(x), 2.0**-52)


@triton.jit
def double_log10(x):
    return snapped(tl.log(x) * LOG10_E, 2.0**-52)


@triton.jit
def double_expm1(x):
    """The quotient undoes the rounding of the exponential."""
    grown = tl.exp(x)
    near_zero = tl.where(grown == 1, x, (grown - 1) * x / tl.log(grown))
    return tl.where(tl.abs(x) < 1, near_zero, grown - 1)


@triton.jit
def double_tanh(x):
    grown = double_expm1(2 * tl.where(x > 32, 32, x))
    return grown / (grown + 2)


@triton.jit
def double_pow(base, exponent):
    base, exponent = tl.broadcast(base, exponent)
    is_count = (tl.floor(exponent) == exponent) & (tl.abs(exponent) <= 64)
    product = whole_power(base, tl.where(is_count, exponent, 0).to(tl.int32))
    general = snapped(float_pow(base, exponent), 2.0**-49)
    return tl.where(
        is_count, product, tl.where((exponent == 0.5) & (base > 0), tl.sqrt(base), general)
    )


@triton.jit
def truncated(x):
    return tl.where(x == x, tl.minimum(tl.maximum(x, -FARTHEST_CAST), FARTHEST_CAST), 0.0)


@triton.jit
def checked_index(index, length, matters, fault, slot: tl.constexpr):
    """An index in range. If it was not and that matters, the table's number is left in `fault`."""
    index = tl.where(index < 0, index + length, index)
    inside = (index >= 0) & (index < length)
    if fault is not None:
        failed = matters & ~inside
        tl.store(fault.base + tl.zeros(failed.shape, tl.int32), slot + 1, failed)
    return tl.where(inside, index, 0).to(tl.int64)


@triton.jit
def add_to_table(addresses, gradient, slope):
    """Scores along an axis that share one element are summed first. Sums come in no fixed order."""
    shares = tl.where(gradient != 0, gradient * slope.to(tl.float32), 0.0)
    for axis in tl.static_range(2):
        if addresses.shape[axis] == 1:
            shares = tl.sum(shares, axis, keep_dims=True)
    tl.atomic_add(addresses, shares, shares != 0, sem="relaxed")


@triton.jit
def as_tile(value):
    return tl.broadcast(value, tl.zeros((1, 1), tl.int1))[0]
