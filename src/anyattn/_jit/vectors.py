"""Moving numbers between the lanes of vectors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from anyattn._jit.ir import I32, Type, Value, constant, emit

# Shuffles that stay within 128 bits are the cheap ones on x86.
_BLOCK_BITS = 128


def lane_numbers(type: Type) -> Value:
    return constant(type, range(type.lanes))


def lane(vector: Value, index: int) -> Value:
    if vector.type.lanes == 1:
        return vector
    return emit(vector.type.element, f"extractelement {vector}, i32 {index}")


def from_lanes(scalars: Sequence[Value]) -> Value:
    if len(scalars) == 1:
        return scalars[0]
    vector = constant(scalars[0].type.vector(len(scalars)), 0)
    for index, scalar in enumerate(scalars):
        vector = emit(vector.type, f"insertelement {vector}, {scalar}, i32 {index}")
    return vector


def shuffle(first: Value, second: Value, picks: Sequence[int]) -> Value:
    """The chosen lanes of two vectors laid end to end."""
    lanes = first.type.lanes
    if lanes == 1 or len(picks) == 1:
        return from_lanes([lane((first, second)[pick // lanes], pick % lanes) for pick in picks])
    indices = constant(I32.vector(len(picks)), picks)
    return emit(first.type.vector(len(picks)), f"shufflevector {first}, {second}, {indices}")


def part(vector: Value, start: int, count: int) -> Value:
    return shuffle(vector, vector, range(start, start + count))


def split(vector: Value, lanes: int) -> list[Value]:
    return [part(vector, at, lanes) for at in range(0, vector.type.lanes, lanes)]


def joined(vectors: Sequence[Value]) -> Value:
    """A power of two of them, end to end."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return shuffle(low, high, range(2 * low.type.lanes))


def resized(vector: Value, lanes: int) -> Value:
    """The vector cut short, or padded with zeros."""
    have = vector.type.lanes
    if have == lanes:
        return vector
    return shuffle(vector, constant(vector.type, 0), [min(index, have) for index in range(lanes)])


def fold(vector: Value, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    """Combines the lanes, halves at a time, into a scalar."""
    while vector.type.lanes > 1:
        half = vector.type.lanes // 2
        vector = combine(part(vector, 0, half), part(vector, half, half))
    return vector


def any_lane(flags: Value) -> Value:
    if flags.type.lanes == 1:
        return flags
    return flags.reinterpreted(Type("int", flags.type.lanes)).differs(0)


def goes_by(integers: Value, step: int) -> Value:
    """Whether each lane is `step` more than the one before."""
    expected = constant(integers.type, [step * at for at in range(integers.type.lanes)])
    return ~any_lane(integers.differs(expected + lane(integers, 0)))


def reverse(vector: Value) -> Value:
    return shuffle(vector, vector, range(vector.type.lanes)[::-1])


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transposes as many vectors as each has lanes: within 128-bit blocks, then between them."""
    lanes = len(rows)
    block = min(lanes, _BLOCK_BITS // rows[0].type.bits)
    squares = [_interleave(rows[at : at + block], 1, block) for at in range(0, lanes, block)]
    columns = [_interleave(same_row, block, lanes) for same_row in zip(*squares, strict=True)]
    return [columns[index % block][index // block] for index in range(lanes)]


def _interleave(rows: Sequence[Value], unit: int, span: int) -> list[Value]:
    """Transposes, within each `span` lanes, a square of items that are `unit` lanes wide."""
    half = len(rows) // 2
    for _ in range(half.bit_length()):
        rows = [row for i in range(half) for row in zip_lanes(rows[i], rows[i + half], unit, span)]
    return list(rows)


def zip_lanes(first: Value, second: Value, unit: int, span: int) -> tuple[Value, Value]:
    """Items of the two in turn, from the low and from the high half of each `span` lanes."""
    lanes = first.type.lanes
    low = [
        start + item + source + offset
        for start in range(0, lanes, span)
        for item in range(0, span // 2, unit)
        for source in (0, lanes)
        for offset in range(unit)
    ]
    return shuffle(first, second, low), shuffle(first, second, [pick + span // 2 for pick in low])


def sum_each(vectors: Sequence[Value]) -> Value:
    """A vector whose lane i is the sum of `vectors[i]`. Every sum is added in the same order."""
    type = vectors[0].type
    block = min(type.lanes, _BLOCK_BITS // type.bits)
    level = [*vectors, *[constant(type, 0)] * (type.lanes - len(vectors))]
    while len(level) > 1:
        unit = type.lanes // len(level)
        pairs = zip(level[::2], level[1::2], strict=True)
        halves = [zip_lanes(a, b, unit, block if unit < block else type.lanes) for a, b in pairs]
        level = [low + high for low, high in halves]
    return level[0]
