"""What interval arithmetic proves about a function over a whole call."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from anyattn._core.arrays import Array
from anyattn._core.dtypes import DType
from anyattn._expr.intervals import UNKNOWN, Interval, intervals
from anyattn._expr.nodes import Function, Node

LARGEST_TABLE_SCANNED = 1 << 22


class Bounded(NamedTuple):
    function: Function
    magnitude: int
    """No integer step is larger than this, either way."""
    stays_in_range: bool
    """Whether every index is proven to be in range. If not, back ends check as they go."""
    table_ranges: tuple[Interval, ...]


def bound(function: Function, box: Mapping[str, Interval]) -> Bounded:
    table_ranges = tuple(map(_value_range, function.tables))
    shapes = tuple(table.form.shape for table in function.tables)
    proof = _prove(function._replace(tables=()), shapes, table_ranges, tuple(box.items()))
    return Bounded(function, *proof, table_ranges)


@lru_cache(maxsize=64)
def _prove(
    function: Function,
    shapes: tuple[tuple[int, ...], ...],
    table_ranges: tuple[Interval, ...],
    box: tuple[tuple[str, Interval], ...],
) -> tuple[int, bool]:
    """A call may ask twice, and a model asks once in each layer. No table is kept alive."""
    expression = function.expression
    found: list[Any] = intervals(expression, dict(box), _Exact(function, table_ranges))
    used = {position for node in expression.nodes for position in node.arguments}
    magnitude = max((max(-found[at].low, found[at].high) for at in used if found[at]), default=0)
    stays_in_range = all(
        -length <= found[position].low and found[position].high < length
        for node in expression.nodes
        if node.op == "lookup"
        for position, length in zip(node.arguments, shapes[node.slot], strict=True)
    )
    return magnitude, stays_in_range


def widest_range(dtype: DType) -> Interval:
    """Of a table that has not been read."""
    if dtype.kind != "int":
        return Interval(0, 1)
    return _within_64_bits(Interval(-(256**dtype.size), 256**dtype.size))


def _value_range(table: Array) -> Interval:
    form = table.form.without_repeats()
    is_scanned = form.device == "cpu" and 0 < math.prod(form.shape) <= LARGEST_TABLE_SCANNED
    if form.dtype.kind != "int" or not is_scanned:
        return widest_range(form.dtype)
    values = table.to_numpy(form)
    return _within_64_bits(Interval(int(values.min()), int(values.max())))


def _within_64_bits(interval: Interval) -> Interval:
    return interval if UNKNOWN.low <= interval.low and interval.high <= UNKNOWN.high else UNKNOWN


class _Exact:
    def __init__(self, function: Function, table_ranges: Sequence[Interval]) -> None:
        self._numbers = function.numbers
        self._table_ranges = table_ranges

    def constant(self, number: int) -> int:
        return number

    def choose(self, condition: bool, chosen: int, otherwise: int) -> int:
        return chosen if condition else otherwise

    def floor_divide(self, value: int, divisor: int) -> int:
        return value // divisor if divisor else 0

    def power(self, base: int, exponent: int) -> int:
        return int(base ** max(0, min(exponent, 64)))  # Any higher one has overflowed as well.

    def number(self, node: Node) -> int:
        return int(self._numbers[node.slot])

    def look_up(self, node: Node, indices: Sequence[Interval]) -> Interval:
        return self._table_ranges[node.slot]

    def wrapped(self, interval: Interval) -> Interval:
        return _within_64_bits(interval)
