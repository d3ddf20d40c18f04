"""Converts between the types that arrays store and the float32 or float64 of a kernel's sums."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anyattn._core import dtypes
from anyattn._core.dtypes import DType
from anyattn._jit import avx512
from anyattn._jit.ir import F16, F32, F64, I8, I16, I32, I64, Type, Value, absolute, current, select
from anyattn._jit.vectors import joined, shuffle, zip_lanes

_FLOAT8_FORMATS = {
    dtypes.FLOAT8_E4M3FN: (3, 7),
    dtypes.FLOAT8_E4M3FNUZ: (3, 8),
    dtypes.FLOAT8_E5M2: (2, 15),
}
"""Each one's fraction bits and exponent bias."""
_LOOKED_UP = 64
"""The bytes that one instruction looks up in a table."""


def stored_type(dtype: DType) -> Type:
    """What a load of `dtype` gives: the narrow floating types come as their bits."""
    return {dtypes.FLOAT32: F32, dtypes.FLOAT64: F64}.get(dtype, Type("int", 8 * dtype.size))


def best_widened(dtype: DType) -> int:
    """How many elements are widened fastest together."""
    has_table = dtype in (dtypes.FLOAT8_E4M3FN, dtypes.FLOAT8_E5M2)
    return _LOOKED_UP if has_table and avx512.looks_up_bytes(current().target) else 1


def widen(stored: Value, dtype: DType, element: Type) -> Value:
    if stored.type.lanes == best_widened(dtype) > 1:
        order = [first + at + half for first in (0, 32) for at in range(16) for half in (0, 16)]
        pairs = (it.reinterpreted(I32.vector(16)) for it in _look_up_float8(stored, dtype, order))
        stored = _from_bits(joined([one for it in pairs for one in (it << 16, it & -(1 << 16))]))
    elif dtype == dtypes.BFLOAT16:
        stored = _from_bits(stored.zero_extended(I32) << 16)
    elif dtype == dtypes.FLOAT16:
        stored = _from_float16(stored)
    elif dtype == dtypes.FLOAT8_E5M2:
        stored = _from_float16(stored.zero_extended(I16) << 8)
    elif dtype in (dtypes.FLOAT8_E4M3FN, dtypes.FLOAT8_E4M3FNUZ):
        stored = _from_e4m3(stored, dtype)
    elif dtype in dtypes.UNSIGNED and dtype.size < 8:
        stored = stored.zero_extended(I64)
    return stored.to(element)


def byte_as_bfloat16(stored: Value, dtype: DType) -> Value:
    """Every 8-bit number is exact there."""
    if stored.type.lanes == best_widened(dtype) > 1:
        halves = joined(_look_up_float8(stored, dtype, range(_LOOKED_UP)))
        return halves.reinterpreted(I16.vector(_LOOKED_UP))
    halves = widen(stored, dtype, F32).reinterpreted(I16.vector(2 * stored.type.lanes))
    return shuffle(halves, halves, range(1, halves.type.lanes, 2))


def narrow(value: Value, dtype: DType) -> Value:
    """Rounds to the nearest number of `dtype`, ties to even. A quantised one must hold it."""
    if dtype.kind == "int":
        return _to_integer(value, stored_type(dtype))
    if dtype in _FLOAT8_FORMATS:
        return _to_float8(_rounded_to_odd(value), dtype)
    if dtype == dtypes.BFLOAT16:
        return _to_bfloat16(_rounded_to_odd(value))
    if dtype == dtypes.FLOAT16:
        return _to_float16(_rounded_to_odd(value))
    return value.to(stored_type(dtype))


def _bits(value: Value) -> Value:
    return value.reinterpreted(value.type.as_int)


def _from_bits(bits: Value) -> Value:
    return bits.reinterpreted(F32.vector(bits.type.lanes))


def _rounded_to_odd(value: Value) -> Value:
    """As a float32 whose last bit says that something was lost, so that it can be rounded again."""
    near = value.to(F32)
    if value.type.bits == 32:
        return near
    is_beyond, is_inexact = absolute(near.to(F64)) > absolute(value), near.to(F64).differs(value)
    return _from_bits((_bits(near) - is_beyond.to(I32)) | is_inexact.to(I32))


def _rounded_shift(bits: Value, count: int) -> Value:
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count


def _to_bfloat16(value: Value) -> Value:
    return select(value.differs(value), 0x7FC0, _rounded_shift(_bits(value), 16)).to(I16)


def _to_integer(value: Value, element: Type) -> Value:
    """Where floats are one apart, a sum rounds itself, and its low bits are the integer."""
    return _bits(value + 1.5 * 2.0 ** (23 if value.type.bits == 32 else 52)).to(element)


def _to_float8(value: Value, dtype: DType) -> Value:
    fraction, bias = _FLOAT8_FORMATS[dtype]
    magnitude, sign = absolute(value), (_bits(value) >> 24) & 0x80
    normal = _rounded_shift(_bits(magnitude) - ((127 - bias) << 23), 23 - fraction)
    # Next to this power of two, float32 numbers are as far apart as the denormal ones are.
    power = 24 - bias - fraction
    denormal = _bits(magnitude + 2.0**power) - ((127 + power) << 23)
    unsigned = select(magnitude < 2.0 ** (1 - bias), denormal, normal)
    if dtype == dtypes.FLOAT8_E4M3FNUZ:  # Its NaN has the bits of a negative zero.
        sign = select(unsigned.equals(0), 0, sign)
    return (unsigned | sign).to(I8)


def _look_up_float8(stored: Value, dtype: DType, order: Sequence[int]) -> list[Value]:
    """The numbers at these places as two vectors of bfloat16, by a table for each of its bytes."""
    # The order is settled first, so that the cheapest shuffle can join the bytes.
    blocks = range(0, _LOOKED_UP // 2, 8)
    picks = [order[half + block + at] for block in blocks for half in (0, 32) for at in range(8)]
    stored = shuffle(stored, stored, picks)
    table = np.arange(128, dtype=np.uint8).view(dtype.numpy).astype(np.float32).view(np.uint32)
    low, high = (avx512.look_up_bytes((table >> at & 0xFF).tolist(), stored) for at in (16, 24))
    return list(zip_lanes(low, high | (stored & 0x80), 1, 16))


def _from_e4m3(stored: Value, dtype: DType) -> Value:
    """As a float16 with the same fields the number is off by a power of two, denormals too."""
    bits = stored.to(I16)
    half = (bits << 7) & 0xBFFF
    if dtype == dtypes.FLOAT8_E4M3FN:  # Only its NaN carries into the highest bit of the exponent.
        half = half | ((half + 0x80) & 0x4000)
    else:
        half = select(bits.equals(-0x80), 0x7E00, half)
    return _from_float16(half) * 2.0 ** (15 - _FLOAT8_FORMATS[dtype][1])


def _from_float16(stored: Value) -> Value:
    if current().target.converts_float16:
        return stored.reinterpreted(F16.vector(stored.type.lanes)).to(F32)
    bits = stored.zero_extended(I32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + ((127 - 15) << 23)
    special = (magnitude << 13) | (0xFF << 23)
    denormal = _bits(magnitude.to(F32) * 2.0**-24)
    unsigned = select(magnitude < 0x400, denormal, select(magnitude < 0x7C00, normal, special))
    return _from_bits(unsigned | ((bits & 0x8000) << 16))


def _to_float16(value: Value) -> Value:
    if current().target.converts_float16:
        return _bits(value.to(F16))
    magnitude = absolute(value)
    normal = _rounded_shift(_bits(magnitude) - ((127 - 15) << 23), 13)
    # Next to 0.5, float32 numbers are 2**-24 apart, as float16's denormal ones are.
    denormal = _bits(magnitude + 0.5) - (126 << 23)
    unsigned = select(magnitude < 2.0**-14, denormal, select(magnitude < 65520, normal, 0x7C00))
    unsigned = select(value.differs(value), 0x7E00, unsigned)
    return (unsigned | ((_bits(value) >> 16) & 0x8000)).to(I16)
