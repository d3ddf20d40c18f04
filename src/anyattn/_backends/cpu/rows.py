"""A table of the query rows at hand: where each one lies, and which keys it can see."""

from __future__ import annotations

import math

from anyattn._backends.cpu.abi import DROPOUT, MAX_LENGTH, SPAN
from anyattn._backends.cpu.addressing import HeadGroup
from anyattn._backends.cpu.spec import AttentionSpec
from anyattn._jit.flow import Variable, loop, when
from anyattn._jit.ir import (
    I32,
    I64,
    POINTER,
    Index,
    Value,
    as_value,
    clamp,
    maximum,
    minimum,
    select,
)
from anyattn._jit.memory import Arena, Record
from anyattn._problem.dropout import row_key

# Some row sees a key in [any_start, any_stop), and every row's range covers [all_start, all_stop).
_SUMMARY = Record(any_start=I64, any_stop=I64, all_start=I64, all_stop=I64, irregular=I64)


class RowLayout:
    def __init__(self, arena: Arena, spec: AttentionSpec, capacity: int) -> None:
        self.spec = spec
        self.summary = arena.reserve(I64, len(_SUMMARY.fields))
        self.starts = arena.reserve(I32, capacity)
        self.stops = arena.reserve(I32, capacity)
        self.heads = arena.reserve(I32, capacity * spec.has_expressions)
        self.queries = arena.reserve(I32, capacity * spec.has_expressions)
        self.dropout_keys = [arena.reserve(I32, capacity * spec.dropout) for _ in ("low", "high")]
        self.addresses = {tensor: arena.reserve(POINTER, capacity) for tensor in spec.row_tensors}


class RowTable:
    def __init__(self, layout: RowLayout, base: Value) -> None:
        self._spec = layout.spec
        self._addresses = {name: region.within(base) for name, region in layout.addresses.items()}
        self.summary = _SUMMARY.at(layout.summary.within(base).address)
        self.starts = layout.starts.within(base)
        self.stops = layout.stops.within(base)
        self.heads = layout.heads.within(base)
        self.queries = layout.queries.within(base)
        self.dropout_keys = [half.within(base) for half in layout.dropout_keys]

    def address(self, tensor: str, slot: Index) -> Value:
        return self._addresses[tensor].get(slot)

    def clear_summary(self) -> None:
        for name in _SUMMARY.fields:
            self.summary.put(name, MAX_LENGTH if name in ("any_start", "all_stop") else 0)

    def fill(
        self, group: HeadGroup, first_row: Index, count: Value, slots: tuple[Index, Value]
    ) -> None:
        """Describes `count` rows in a range of slots, and adds them to the summary.

        Further slots repeat the last row, and so give its result.
        """
        job, spec = group.job, self._spec
        length, offset = group.length(), group.offset()
        left, right, size = job.left, job.right, job.group
        first_row = as_value(first_row, I64)
        query, member = Variable(first_row // size), Variable(first_row % size)
        totals = [Variable(self.summary[name]) for name in _SUMMARY.fields]
        any_start, any_stop, all_start, all_stop, irregular = totals
        with loop(*slots) as slot:
            head = group.kv_head * size + member.value
            for tensor, addresses in self._addresses.items():
                addresses.put(slot, group.query_row(tensor, head, query.value))
            if spec.has_expressions:
                self.heads.put(slot, head.to(I32))
                self.queries.put(slot, query.value.to(I32))
            if spec.dropout:
                key = row_key(DROPOUT.at(job.dropout).seed, group.entry, head, query.value)
                for half, bits in zip(self.dropout_keys, (key, key >> 32), strict=True):
                    half.put(slot, bits.to(I32))
            position = query.value + offset
            start = clamp(position - left, 0, length)
            stop = clamp(position + right + 1, 0, length)
            for name, _ in spec.masks:
                span = SPAN.at(group.query_row(f"{name}_spans", head, query.value))
                start, stop = maximum(start, span.start), minimum(stop, span.stop)
                irregular.set(irregular.value | span.irregular)
            start, stop = select(start < stop, start, MAX_LENGTH), select(start < stop, stop, 0)
            self.starts.put(slot, start.to(I32))
            self.stops.put(slot, stop.to(I32))
            any_start.set(minimum(any_start.value, start))
            any_stop.set(maximum(any_stop.value, stop))
            all_start.set(maximum(all_start.value, start))
            all_stop.set(minimum(all_stop.value, stop))
            with when(slot + 1 < count + slots[0]):
                wraps = (member.value + 1).equals(size)
                query.set(query.value + wraps.to(I64))
                member.set(select(wraps, 0, member.value + 1))
        for name, total in zip(_SUMMARY.fields, totals, strict=True):
            self.summary.put(name, total.value)

    def narrow(self, start: Value, stop: Value) -> None:
        """Leaves the rows only the keys `[start, stop)` to walk, which may be none."""
        self.summary.put("any_start", select(start < stop, start, MAX_LENGTH))
        self.summary.put("any_stop", select(start < stop, stop, 0))

    def visible_part(self, start: Value, stop: Value) -> tuple[Value, Value]:
        """The keys of `[start, stop)` that some row's range reaches. It may be empty."""
        return maximum(start, self.summary.any_start), minimum(stop, self.summary.any_stop)


def within_range(scores: Value, keys: Value, start: Value, stop: Value) -> Value:
    return select((keys >= start) & (keys < stop), scores, -math.inf)
