"""Elementary functions in plain arithmetic, so that kernels need no maths library."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

from anyattn._jit import avx512
from anyattn._jit.ir import (
    F64,
    Type,
    Value,
    absolute,
    clamp,
    constant,
    current,
    fma,
    intrinsic,
    maximum,
    minimum,
    select,
)

LOG2_E = math.log2(math.e)
LN_2 = math.log(2)
_PI_HIGH = math.floor(math.pi * 2**22) / 2**22
_PI_LOW = (math.pi - _PI_HIGH) + math.sin(math.pi)


class FloatFormat(NamedTuple):
    fraction_bits: int
    bias: int
    largest: float


_FORMATS = {
    32: FloatFormat(23, 127, (2 - 2**-23) * 2**127),
    64: FloatFormat(52, 1023, sys.float_info.max),
}

# 2**f on [-1/2, 1/2]. The constant term is exactly 1: otherwise rescaling by exp2(0) would drift
# with every tile. float32 has the minimax fit (relative error 1e-7), float64 the Taylor series.
_EXP2 = {
    32: (
        1.0,
        0.6931470036506653,
        0.24022242426872253,
        0.05550733581185341,
        0.009671512991189957,
        0.001326472731307149,
    ),
    64: tuple(LN_2**power / math.factorial(power) for power in range(13)),
}


def format_of(type: Type) -> FloatFormat:
    return _FORMATS[type.bits]


def polynomials(points: Sequence[Value], coefficients: Sequence[float]) -> list[Value]:
    """Horner's rule, one step for all the points at a time, so that their latencies overlap."""
    sums = [constant(point.type, coefficients[-1]) for point in points]
    for coefficient in reversed(coefficients[:-1]):
        sums = [fma(total, point, coefficient) for total, point in zip(sums, points, strict=True)]
    return sums


def _split_powers(exponents: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    """Each x as 2**round(x), which is 0 below the normal range, and x - round(x)."""
    type = exponents[0].type
    fraction_bits, bias, _ = format_of(type)
    # Adding this rounds to a whole number and leaves its biased exponent in the lowest bits.
    rounder = 1.5 * 2**fraction_bits + bias
    bounded = [maximum(-bias, x) for x in exponents]
    rounded = [x + rounder for x in bounded]
    fractions = [x - (whole - rounder) for x, whole in zip(bounded, rounded, strict=True)]
    powers = [(x.reinterpreted(type.as_int) << fraction_bits).reinterpreted(type) for x in rounded]
    return powers, fractions


def exp2_each(exponents: Sequence[Value]) -> list[Value]:
    """2**x for x below the type's overflow. It is exactly 0 below the normal range; NaN stays."""
    type = exponents[0].type
    if avx512.scales(current().target, type):
        fractions = list(map(avx512.beyond_nearest_integer, exponents))
        wholes = [x - fraction for x, fraction in zip(exponents, fractions, strict=True)]
        factors = polynomials(fractions, _EXP2[type.bits])
        return list(map(avx512.times_power_of_two, factors, wholes))
    powers, fractions = _split_powers(exponents)
    factors = polynomials(fractions, _EXP2[type.bits])
    return [factor * power for factor, power in zip(factors, powers, strict=True)]


def exp2(exponent: Value) -> Value:
    """2**x for any x."""
    bias = format_of(exponent.type).bias
    is_large = exponent > bias
    halved = exp2_each([select(is_large, minimum(bias, exponent - 1), exponent)])[0]
    return select(is_large, halved + halved, halved)


def exp(x: Value) -> Value:
    return exp2(x * LOG2_E)


def _exp2_less_one(exponent: Value) -> Value:
    """2**x - 1 below the overflow, with a small relative error near 0."""
    (power,), (fraction,) = _split_powers([exponent])
    (slope,) = polynomials([fraction], _EXP2[exponent.type.bits][1:])
    return fma(power, slope * fraction, power - 1)


def expm1(x: Value) -> Value:
    return select(x > 1, exp2(x * LOG2_E) - 1, _exp2_less_one(minimum(1, x) * LOG2_E))


def tanh(x: Value) -> Value:
    grown = _exp2_less_one(minimum(64, x * (2 * LOG2_E)))
    return grown / (grown + 2)


def sqrt(x: Value) -> Value:
    return intrinsic(f"llvm.sqrt.{x.type.suffix}", x.type, x)


def round_to_even(x: Value) -> Value:
    whole_from = 2.0 ** format_of(x.type).fraction_bits
    rounder = select(x < 0, constant(x.type, -whole_from), whole_from)
    return select(absolute(x) < whole_from, (x + rounder) - rounder, x)


def floor(x: Value) -> Value:
    nearest = round_to_even(x)
    return select(nearest > x, nearest - 1, nearest)


def sin(x: Value) -> Value:
    return _sine(x, 0)


def cos(x: Value) -> Value:
    return _sine(x, 0.5)


def _sine(x: Value, half_turns_ahead: float) -> Value:
    """Reduces the angle in float64, by pi in two parts, which is accurate up to about 1e8."""
    wide = x.to(F64)
    half_turns = round_to_even(wide * (1 / math.pi) + half_turns_ahead)
    steps = half_turns - half_turns_ahead
    angle = ((wide - steps * _PI_HIGH) - steps * _PI_LOW).to(x.type.element)
    terms = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7 if x.type.bits == 32 else 11)]
    sine = clamp(angle * polynomials([angle * angle], terms)[0], -1, 1)
    return select(round_to_even(half_turns * 0.5).differs(half_turns * 0.5), -sine, sine)


def split_exponent(x: Value) -> tuple[Value, Value]:
    """The e and m of x = m * 2**e, with m in [sqrt(1/2), sqrt(2))."""
    type = x.type
    fraction_bits, bias, _ = format_of(type)
    root_half = constant(type, math.sqrt(0.5)).reinterpreted(type.as_int)
    shifted = x.reinterpreted(type.as_int) + ((bias << fraction_bits) - root_half)
    exponent = ((shifted >> fraction_bits) - bias).to(type)
    return exponent, ((shifted & ((1 << fraction_bits) - 1)) + root_half).reinterpreted(type)


def log(x: Value, base: float = math.e) -> Value:
    """Denormal numbers are taken as zero. In base 2 a power of two gives a whole number."""
    exponent, mantissa = split_exponent(x)
    # log(m) = 2 atanh((m - 1) / (m + 1)).
    ratio, unit = (mantissa - 1) / (mantissa + 1), math.log(base)
    terms = [2 / (2 * power + 1) / unit for power in range(5 if x.type.bits == 32 else 11)]
    fraction = ratio * polynomials([ratio * ratio], terms)[0]
    return log_at_edges(x, fma(exponent, LN_2 / unit, fraction))


def log_at_edges(x: Value, result: Value) -> Value:
    """`result` where x is positive and finite, and what any logarithm gives elsewhere."""
    special = select(x.equals(0), -math.inf, select(x > 0, x, math.nan))
    return select((x > 0) & (x <= format_of(x.type).largest), result, special)
