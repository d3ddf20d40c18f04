"""Reads and writes along the last axis of the caller's arrays, converting as it goes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from anyattn._backends.cpu.spec import Access, AttentionSpec
from anyattn._core.dtypes import BOOL, FLOAT64
from anyattn._jit.convert import narrow, stored_type, widen
from anyattn._jit.elementary import format_of
from anyattn._jit.flow import Variable, in_runs
from anyattn._jit.ir import F32, F64, Index, Type, Value, absolute, clamp, constant, select
from anyattn._jit.memory import CACHE_LINE, Buffer, Fields, load, prefetch, store
from anyattn._jit.vectors import from_lanes, lane, resized


class Columns:
    """The last axis of one tensor. No access touches more elements than it is asked for."""

    def __init__(self, job: Fields | Mapping[str, Value], tensor: str, access: Access) -> None:
        self.dtype = access.dtype
        self._contiguous = access.contiguous
        self._stored = stored_type(access.dtype)
        self._step: Index = access.dtype.size if access.contiguous else job[f"{tensor}_column"]

    def raw(self, row: Value, column: Index, count: int) -> Value:
        start = row + column * self._step
        if self._contiguous:
            return load(self._stored.vector(count), start)
        return from_lanes([load(self._stored, start + at * self._step) for at in range(count)])

    def read(self, row: Value, column: Index, count: int, result: Type) -> Value:
        """`count` elements as `result`, whose other lanes are zero."""
        stored = resized(self.raw(row, column, count), result.lanes)
        return widen(stored, self.dtype, result.element)

    def factors(self, row: Value, column: Index, count: int, spec: AttentionSpec) -> Value:
        """`count` elements of Q or K as their product takes them, `spec.per_lane` to a lane."""
        if spec.in_pairs:
            return resized(self.raw(row, column, count), 2 * spec.lanes).reinterpreted(spec.vector)
        return self.read(row, column, count, spec.vector)

    def write(self, row: Value, column: Index, count: int, values: Value) -> None:
        """Stores the first `count` lanes."""
        start, stored = row + column * self._step, narrow(values, self.dtype)
        if self._contiguous:
            store(start, resized(stored, count))
        else:
            for at in range(count):
                store(start + at * self._step, lane(stored, at))

    def lines(self, row: Value, count: int) -> list[Value]:
        """Addresses worth prefetching for a row of `count` elements."""
        size = count * self.dtype.size if self._contiguous else 0
        return [row + offset for offset in range(0, size, CACHE_LINE)]

    def prefetch(self, row: Value, count: int, level: int) -> None:
        for line in self.lines(row, count):
            prefetch(line, level=level)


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


def masked(scores: Value, addends: Value) -> Value:
    """Adds a mask. A hidden score becomes -inf even if it was NaN or +inf."""
    return select(addends.equals(-math.inf), addends, scores + addends)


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
