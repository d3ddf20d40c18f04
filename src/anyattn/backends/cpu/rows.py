"""A table of the query rows at hand: where each one lies, and which keys it can see."""

from __future__ import annotations

import math

from anyattn.backends.cpu.addressing import HeadGroup
from anyattn.backends.cpu.mask_scan import SPAN
from anyattn.backends.cpu.spec import AttentionSpec
from anyattn.codegen.flow import Variable, loop, when
from anyattn.codegen.ir import I32, I64, POINTER, Index, Value, clamp, maximum, minimum, select
from anyattn.codegen.memory import Arena, Record

MAX_LENGTH = 1 << 30
"""Key numbers are compared in 32-bit lanes."""

# Some row sees a key in [any_start, any_stop), and every row's range covers [all_start, all_stop).
_SUMMARY = Record(any_start=I64, any_stop=I64, all_start=I64, all_stop=I64, irregular=I64)


class RowLayout:
    def __init__(self, arena: Arena, spec: AttentionSpec, capacity: int) -> None:
        self.has_mask = spec.mask is not None
        self.summary = arena.reserve(I64, len(_SUMMARY.fields))
        self.starts = arena.reserve(I32, capacity)
        self.stops = arena.reserve(I32, capacity)
        tensors = ("q", "out", "lse", "mask") if self.has_mask else ("q", "out", "lse")
        self.addresses = {tensor: arena.reserve(POINTER, capacity) for tensor in tensors}


class RowTable:
    def __init__(self, layout: RowLayout, base: Value) -> None:
        self._has_mask = layout.has_mask
        self._addresses = {name: region.within(base) for name, region in layout.addresses.items()}
        self.summary = _SUMMARY.at(layout.summary.within(base).address)
        self.starts = layout.starts.within(base)
        self.stops = layout.stops.within(base)

    def address(self, tensor: str, slot: Index) -> Value:
        return self._addresses[tensor].get(slot)

    def fill(self, group: HeadGroup, first_row: Value, count: Value, slots: Index) -> None:
        """Describes `count` rows. Further slots repeat the last one, and so give its result."""
        job = group.job
        length, offset = group.length_and_offset()
        left, right, size = job.left, job.right, job.group
        query, member = Variable(first_row // size), Variable(first_row % size)
        any_start, any_stop = Variable(MAX_LENGTH), Variable(0)
        all_start, all_stop, irregular = Variable(0), Variable(MAX_LENGTH), Variable(0)
        with loop(0, slots) as slot:
            head = group.kv_head * size + member.value
            for tensor, addresses in self._addresses.items():
                addresses.put(slot, group.query_row(tensor, head, query.value))
            position = query.value + offset
            start = clamp(position - left, 0, length)
            stop = clamp(position + right + 1, 0, length)
            if self._has_mask:
                span = SPAN.at(group.query_row("spans", head, query.value))
                start, stop = maximum(start, span.start), minimum(stop, span.stop)
                irregular.set(irregular.value | span.irregular)
            start, stop = select(start < stop, start, MAX_LENGTH), select(start < stop, stop, 0)
            self.starts.put(slot, start.to(I32))
            self.stops.put(slot, stop.to(I32))
            any_start.set(minimum(any_start.value, start))
            any_stop.set(maximum(any_stop.value, stop))
            all_start.set(maximum(all_start.value, start))
            all_stop.set(minimum(all_stop.value, stop))
            with when(slot + 1 < count):
                wraps = (member.value + 1).equals(size)
                query.set(query.value + wraps.to(I64))
                member.set(select(wraps, 0, member.value + 1))
        totals = (any_start, any_stop, all_start, all_stop, irregular)
        for name, total in zip(_SUMMARY.fields, totals, strict=True):
            self.summary.put(name, total.value)

    def visible_part(self, start: Value, stop: Value) -> tuple[Value, Value]:
        """The keys of `[start, stop)` that some row's range reaches. It may be empty."""
        return maximum(start, self.summary.any_start), minimum(stop, self.summary.any_stop)


def within_range(scores: Value, keys: Value, start: Value, stop: Value) -> Value:
    return select((keys >= start) & (keys < stop), scores, -math.inf)
