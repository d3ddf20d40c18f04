"""What interval arithmetic proves about a function over a whole call."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from anyattn._core.arrays import Array
from anyattn._core.dtypes import DType
from anyattn._expr.intervals import Arithmetic, Interval, prove, within_64_bits
from anyattn._expr.nodes import Function

LARGEST_TABLE_SCANNED = 1 << 22


class Bounded(NamedTuple):
    function: Function
    magnitude: int
    """No integer step is larger than this, either way."""
    stays_in_range: bool
    """Whether every index is proven to be in range. If not, back ends check as they go."""
    table_ranges: tuple[Interval, ...]

    @property
    def fits_32_bits(self) -> bool:
        return self.magnitude < 2**31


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
    return prove(function.expression, dict(box), Arithmetic(function.numbers, table_ranges), shapes)


def widest_range(dtype: DType) -> Interval:
    """Of a table that has not been read."""
    if dtype.kind != "int":
        return Interval(0, 1)
    return within_64_bits(Interval(-(256**dtype.size), 256**dtype.size))


def _value_range(table: Array) -> Interval:
    form = table.form.without_repeats()
    is_scanned = form.device == "cpu" and 0 < math.prod(form.shape) <= LARGEST_TABLE_SCANNED
    if form.dtype.kind != "int" or not is_scanned:
        return widest_range(form.dtype)
    values = table.to_numpy(form)
    return within_64_bits(Interval(int(values.min()), int(values.max())))
