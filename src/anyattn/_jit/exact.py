"""Logarithms and powers that give every result which their type can hold, as 3 is log10(1000).

Float32 goes through float64. Float64 carries a second number, which holds what the first one lost.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

from anyattn._jit import arithmetic, elementary
from anyattn._jit.ir import F64, Value, absolute, constant, matched, select


class _Pair(NamedTuple):
    """The number `high + low`."""

    high: Value
    low: Value


def _parts(number: Decimal) -> tuple[float, float]:
    return float(number), float(number - Decimal(float(number)))


_LN_2, _LOG2_E, _LOG10_E = map(_parts, (Decimal(2).ln(), 1 / Decimal(2).ln(), 1 / Decimal(10).ln()))
_ATANH_TAIL = [2 / (2 * power + 1) for power in range(1, 13)]


def _sum(x: Value, y: Value) -> _Pair:
    total = x + y
    share = total - x
    return _Pair(total, (x - (total - share)) + (y - share))


def _product(x: Value, y: Value) -> _Pair:
    """Halves of 26 bits multiply without rounding."""

    def halves(value: Value) -> _Pair:
        scaled = value * (2.0**27 + 1)
        high = scaled - (scaled - value)
        return _Pair(high, value - high)

    (a, b), (c, d), product = halves(x), halves(y), x * y
    return _Pair(product, ((a * c - product) + a * d + b * c) + b * d)


def _scaled(x: Value, factor: tuple[float, float]) -> _Pair:
    high, low = _product(x, constant(x.type, factor[0]))
    return _Pair(high, low + x * factor[1])


def _log(x: Value) -> _Pair:
    """Of a positive, finite x, by the series of `elementary.log`."""
    exponent, mantissa = elementary.split_exponent(x)
    above, below = mantissa - 1, _sum(mantissa, constant(x.type, 1))
    ratio = above / below.high
    back = _product(ratio, below.high)
    lost = (((above - back.high) - back.low) - ratio * below.low) / below.high
    square = ratio * ratio
    tail = ratio * square * elementary.polynomials([square], _ATANH_TAIL)[0]
    whole = _scaled(exponent, _LN_2)
    high, low = _sum(whole.high, ratio + ratio)
    return _sum(high, low + whole.low + (tail + 2 * lost / (1 - square)))


def _logarithm(factor: tuple[float, float]) -> Callable[[Value], Value]:
    def compute(x: Value) -> Value:
        natural = _log(x)
        high, low = _scaled(natural.high, factor)
        return elementary.log_at_edges(x, high + (low + natural.low * factor[0]))

    return compute


def _corrected(rough: Value, logarithm: _Pair) -> Value:
    """One step of Newton's method, toward the number whose size has this logarithm."""
    found = _log(absolute(rough))
    step = (logarithm.high - found.high) + (logarithm.low - found.low)
    # At zero, infinity and NaN the step means nothing.
    is_close = (absolute(step) < 1e-9) & (absolute(rough) < math.inf) & rough.differs(0)
    return select(is_close, rough + rough * step, rough)


def _power(base: Value, exponent: Value) -> Value:
    base, exponent = matched(base, exponent)
    size = _log(absolute(base))
    high, low = _product(size.high, exponent)
    return _corrected(arithmetic.power(base, exponent), _Pair(high, low + size.low * exponent))


_IN_FLOAT64: dict[str, Callable[..., Value]] = {
    "log": _logarithm((1, 0)),
    "log2": _logarithm(_LOG2_E),
    "log10": _logarithm(_LOG10_E),
    "exp": lambda x: _corrected(elementary.exp(x), _Pair(x, constant(x.type, 0))),
    "exp2": lambda x: _corrected(elementary.exp2(x), _scaled(x, _LN_2)),
    "pow": _power,
    "power": lambda base, exponent: _power(base, exponent.to(F64)),
}
FUNCTIONS = (*_IN_FLOAT64, "expm1", "tanh", "sin", "cos")


def compute(name: str, quick: Callable[..., Value], *operands: Value) -> Value:
    """One of `FUNCTIONS`, given the quick way to compute it."""
    element = operands[0].type.element
    if element == F64:
        return _IN_FLOAT64.get(name, quick)(*operands)
    return quick(*(x.to(F64) if x.type.kind == "float" else x for x in operands)).to(element)
