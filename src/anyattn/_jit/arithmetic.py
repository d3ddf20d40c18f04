"""Division, powers and conversions with Python's meaning. None can trap, whatever it is given."""

from __future__ import annotations

import math

from anyattn._jit import elementary
from anyattn._jit.flow import Variable, repeat
from anyattn._jit.ir import F64, Type, Value, absolute, clamp, constant, emit, fma, matched, select
from anyattn._jit.vectors import any_lane

HASH_FACTOR = 0x61C8864680B583EB
"""From the golden ratio. The high bits of a product with it spread neighbouring numbers evenly."""


def floor_divide(value: Value, divisor: Value) -> Value:
    """An integer divided by zero is 0."""
    value, divisor = matched(value, divisor)
    if value.type.kind == "float":
        # From the remainder, so that 1 // 0.1 is 9 although 1 / 0.1 rounds to 10.
        size = modulo(absolute(value), absolute(divisor))
        rest = select(value < 0, -size, size)
        rounds_down = rest.differs(0) & (rest < 0).differs(divisor < 0)
        near = (value - rest) / divisor - rounds_down.to(value.type.element)
        below = elementary.floor(near)
        exact = select(near - below > 0.5, below + 1, below)
        return select(divisor.equals(0), value / divisor, exact)
    is_special = divisor.equals(0) | divisor.equals(-1)
    safe = select(is_special, 1, divisor)
    if value.type.bits == 32 and value.type.lanes > 1:
        # There is no vector division of integers, and float64 is exact for these.
        quotient = (value.to(F64) / safe.to(F64)).to(value.type.element)
    else:
        quotient = emit(value.type, f"sdiv {value}, {safe.name}")
    rest = value - quotient * safe
    floored = select(rest.differs(0) & ((rest ^ safe) < 0), quotient - 1, quotient)
    return select(is_special, value * divisor, floored)


def modulo(value: Value, divisor: Value) -> Value:
    """Has the sign of the divisor. An integer modulo zero is 0."""
    value, divisor = matched(value, divisor)
    if value.type.kind == "int":
        return select(divisor.equals(0), 0, value - floor_divide(value, divisor) * divisor)
    wide, step = value.to(F64), divisor.to(F64)
    quotient = elementary.round_to_even(wide / step)
    rest = select(quotient.equals(0), wide, fma(-quotient, step, wide))
    return select(rest * step < 0, rest + step, rest).to(value.type.element)


def whole_power(base: Value, exponent: Value) -> Value:
    """By repeated squaring. An integer base takes no negative exponent."""
    lanes = max(base.type.lanes, exponent.type.lanes)
    one = constant(base.type.vector(lanes), 1)
    product, square, bits = Variable(one), Variable(base), Variable(absolute(exponent))
    with repeat() as steps:
        product.set(product.value * select((bits.value & 1).differs(0), square.value, one))
        bits.set(bits.value >> 1)
        steps.only_while(any_lane(bits.value.differs(0)))
        square.set(square.value * square.value)
    if base.type.kind == "int":
        return product.value
    return select(exponent < 0, 1 / product.value, product.value)


def power(base: Value, exponent: Value) -> Value:
    """Computed in float64, since the logarithm's error grows with the exponent."""
    element = base.type.element
    base, exponent = matched(base.to(F64), exponent.to(F64))
    size = elementary.exp2(elementary.log(absolute(base)) * exponent * elementary.LOG2_E)
    is_whole = elementary.round_to_even(exponent).equals(exponent)
    is_even = elementary.round_to_even(exponent * 0.5).equals(exponent * 0.5)
    size = select(exponent.equals(0) | absolute(base).equals(1), 1, size)
    has_minus = base.reinterpreted(base.type.as_int) < 0
    is_complex = (base < 0) & (base > -math.inf) & ~is_whole
    signed = select(has_minus & is_whole & ~is_even, -size, size)
    return select(is_complex, math.nan, signed).to(element)


def to_integer(value: Value, element: Type, largest: float) -> Value:
    """Rounds toward zero, within `largest` either way. NaN gives 0."""
    return clamp(select(value.differs(value), 0, value), -largest, largest).to(element)
