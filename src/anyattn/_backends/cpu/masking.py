"""Hides scores, whichever way a kernel lays them out, and keeps what is hidden out of the sums."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from anyattn._backends.cpu.abi import SPAN, VIEW, shape_of
from anyattn._backends.cpu.addressing import Columns
from anyattn._backends.cpu.spec import Access, AttentionSpec
from anyattn._core.dtypes import BOOL, FLOAT64
from anyattn._jit.elementary import format_of
from anyattn._jit.flow import Variable, define, in_runs, loop, repeat
from anyattn._jit.ir import (
    F32,
    F64,
    I64,
    POINTER,
    Index,
    Type,
    Value,
    absolute,
    clamp,
    constant,
    current,
    minimum,
    select,
)
from anyattn._jit.memory import Buffer, Fields
from anyattn._jit.vectors import any_lane


def within_range(scores: Value, keys: Value, start: Value, stop: Value) -> Value:
    return select((keys >= start) & (keys < stop), scores, -math.inf)


def masked(scores: Value, addends: Value) -> Value:
    """Adds a mask. A hidden score becomes -inf even if it was NaN or +inf."""
    return select(addends.equals(-math.inf), addends, scores + addends)


def finite_or_zero(values: Value) -> Value:
    return select(absolute(values) < math.inf, values, 0)


class FiniteCheck:
    """Finds an infinity or a NaN among many vectors: for no other x has `x - x` a bit set."""

    def __init__(self, spec: AttentionSpec) -> None:
        self._bits = Variable(constant(spec.vector.as_int, 0))

    def watch(self, values: Value) -> Value:
        self._bits.set(self._bits.value | (values - values).reinterpreted(self._bits.type))
        return values

    @property
    def failed(self) -> Value:
        return any_lane(self._bits.value.differs(0))


class MaskColumns(Columns):
    def hides(self, row: Value, column: Index, count: int) -> Value:
        if self.dtype == BOOL:
            return self.raw(row, column, count).equals(0)
        return self._exact(row, column, count).equals(-math.inf)

    def alters(self, row: Value, column: Index, count: int) -> Value:
        """Where the mask does anything at all to a score."""
        if self.dtype == BOOL:
            return self.hides(row, column, count)
        return self._exact(row, column, count).differs(0)

    def addends(self, row: Value, column: Index, count: int, element: Type) -> Value:
        """What the mask adds to the scores: -inf where it hides a key, and only there."""
        if self.dtype == BOOL:
            return select(self.hides(row, column, count), -math.inf, constant(element, 0))
        addends = self._exact(row, column, count)
        if addends.type.bits > element.bits:
            largest = format_of(element).largest
            finite = absolute(addends) < math.inf
            addends = select(finite, clamp(addends, -largest, largest), addends)
        return addends.to(element)

    def _exact(self, row: Value, column: Index, count: int) -> Value:
        return self.read(row, column, count, (F64 if self.dtype == FLOAT64 else F32).vector(count))


def widen_masks(
    spec: AttentionSpec,
    job: Fields,
    row_of: Callable[[str], Value],
    keys: tuple[Value, Value],
    addends: Buffer,
    shows: Variable,
) -> None:
    """Puts one row's mask plus bias at `addends[key]`, and ors its visible keys into `shows`."""
    masks = [(MaskColumns(job, name, access), row_of(name)) for name, access in spec.masks]
    largest = format_of(spec.scalar).largest

    def widen_run(key: Value, count: int) -> None:
        total, *others = (mask.addends(row, key, count, spec.scalar) for mask, row in masks)
        for other in others:
            # Two finite numbers must not add up to the -inf that hides a key.
            finite = (absolute(total) < math.inf) & (absolute(other) < math.inf)
            unbounded = select(total.equals(-math.inf), total, masked(total, other))
            total = select(finite, clamp(total + other, -largest, largest), unbounded)
        shows.set(shows.value | total.differs(-math.inf))
        addends.put(key, total)

    in_runs(*keys, spec.lanes, widen_run)


@dataclass(frozen=True)
class MaskScan:
    """One pass over a dense mask, shared by every head that it is broadcast to.

    Each row is summed up as a `SPAN`. Padding, causal, window and document masks have plain spans,
    so the kernels treat them as ranges and never read them again.
    """

    mask: Access

    def emit(self) -> None:
        define("scan", [POINTER, POINTER, I64, I64], self._scan, exported=True)

    def _scan(self, address: Value, spans: Value, first_row: Value, stop_row: Value) -> None:
        """Rows are numbered as if the axes along which the mask is broadcast were not there."""
        view = VIEW.at(address, fixed=True)
        mask = MaskColumns({"mask_column": view.column}, "mask", self.mask)
        _, heads, queries, all_keys = shape_of(view)
        heads = select(view.head.differs(0), heads, 1)
        queries = select(view.row.differs(0), queries, 1)
        keys = select(view.column.differs(0), all_keys, minimum(all_keys, 1))
        repeats = select(view.column.differs(0), 1, all_keys)
        with loop(first_row, stop_row) as index:
            head = index // queries
            offset = head // heads * view.batch + head % heads * view.head
            row = view.data + (offset + index % queries * view.row)
            start = self._skip(0, keys, lambda at, n: ~mask.hides(row, at, n))
            stop = keys - self._skip(
                0, keys - start, lambda at, n: ~mask.hides(row, keys - at - n, n)
            )
            plain_until = self._skip(start, stop, lambda at, n: mask.alters(row, at, n))
            SPAN.at(spans + index * SPAN.size).update(
                start=start * repeats, stop=stop * repeats, irregular=(plain_until < stop).to(I64)
            )

    def _skip(self, start: Index, stop: Value, found: Callable[[Value, int], Value]) -> Value:
        """The first index from `start` at which `found` holds, or `stop`."""
        index = Variable(start)
        width = current().target.vector_bytes // self.mask.dtype.size if self.mask.contiguous else 1
        for count in sorted({width, min(width, 4), 1}, reverse=True):
            with repeat() as search:
                search.only_while(index.value + count <= stop)
                search.only_while(~any_lane(found(index.value, count)))
                index.set(index.value + count)
        return index.value
