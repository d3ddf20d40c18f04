"""Instructions of AVX-512 that LLVM never picks by itself."""

from __future__ import annotations

from collections.abc import Sequence

from anyattn._jit.ir import I32, Type, Value, constant, intrinsic, matched
from anyattn._jit.target import Target

_BITS = 512
_CURRENT_ROUNDING = constant(I32, 4)
_TO_NEAREST_QUIETLY = constant(I32, 8)


def scales(target: Target, type: Type) -> bool:
    """Whether `beyond_nearest_integer` and `times_power_of_two` take this type."""
    return 8 * type.size == _BITS and target.has("avx512dq")


def beyond_nearest_integer(x: Value) -> Value:
    """x - round(x), or 0 for an infinity. On Intel it costs half as much as the rounding alone."""
    return _on_every_lane("reduce", x, _TO_NEAREST_QUIETLY)


def times_power_of_two(factor: Value, exponent: Value) -> Value:
    """factor * 2**exponent. An exponent of -inf gives 0."""
    return _on_every_lane("scalef", factor, exponent)


def _on_every_lane(operation: str, first: Value, second: Value) -> Value:
    type = first.type
    name = f"llvm.x86.avx512.mask.{operation}.p{'s' if type.bits == 32 else 'd'}.{_BITS}"
    every_lane = constant(Type("int", type.lanes), -1)
    return intrinsic(name, type, first, second, first, every_lane, _CURRENT_ROUNDING)


def looks_up_bytes(target: Target) -> bool:
    return target.has("avx512vbmi")


def look_up_bytes(table: Sequence[int], indices: Value) -> Value:
    """64 of the table's 128 bytes. The highest bit of an index is ignored."""
    first, second = (constant(indices.type, table[at : at + 64]) for at in (0, 64))
    name = f"llvm.x86.avx512.vpermi2var.qi.{_BITS}"
    return intrinsic(name, indices.type, first, indices, second)


def multiplies_pairs(target: Target) -> bool:
    """Whether to use `add_pair_products`. It is known to beat two multiply-adds only on AMD."""
    return target.has("avx512bf16") and target.cpu.startswith("znver")


def add_pair_products(left: Value, right: Value, sums: Value) -> Value:
    """Each float32 lane of `left` and `right` holds two bfloat16. Adds both exact products."""
    pairs = Type("bfloat", 16, 2 * sums.type.lanes)
    factors = (each.reinterpreted(pairs) for each in matched(left, right, sums)[:2])
    return intrinsic(f"llvm.x86.avx512bf16.dpbf16ps.{_BITS}", sums.type, sums, *factors)
