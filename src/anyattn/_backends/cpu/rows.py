"""A table of the query rows at hand: where each one lies, and which keys it can see."""

from __future__ import annotations

from typing import NamedTuple

from anyattn._backends.cpu.abi import DROPOUT, MAX_LENGTH, SPAN
from anyattn._backends.cpu.addressing import HeadGroup, read_number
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


class KeyRange(NamedTuple):
    start: Value
    stop: Value


class RowTable:
    def __init__(self, spec: AttentionSpec, arena: Arena, capacity: int) -> None:
        self._spec = spec
        self.summary = arena.fields(_SUMMARY)
        self.starts, self.stops = arena.buffer(I32, capacity), arena.buffer(I32, capacity)
        self._leaves = {it: arena.buffer(I32, capacity * spec.has_expressions) for it in ("h", "q")}
        self.dropout_keys = [arena.buffer(I32, capacity * spec.dropout) for _ in ("low", "high")]
        self.addresses = {tensor: arena.buffer(POINTER, capacity) for tensor in spec.row_tensors}

    @property
    def keys(self) -> KeyRange:
        """From the first key that any row sees, to past the last."""
        return KeyRange(self.summary.any_start, self.summary.any_stop)

    @property
    def sees_keys(self) -> Value:
        return self.summary.any_start < self.summary.any_stop

    @property
    def is_irregular(self) -> Value:
        """Whether a mask acts within some row's range, and so has to be read."""
        return self.summary.irregular.differs(0)

    def address(self, tensor: str, slot: Index) -> Value:
        return self.addresses[tensor].get(slot)

    def leaves(self, slot: Value, lanes: int | None = None) -> dict[str, Value]:
        """What expressions know of one row, or of a vector of them."""
        return {leaf: numbers.get(slot, lanes) for leaf, numbers in self._leaves.items()}

    def with_query_scale(self, slot: Value, factor: Value) -> Value:
        if dtype := self._spec.scale_of("q"):
            return factor * read_number(self._spec, self.address("q_scale", slot), dtype)
        return factor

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
        length, offset = group.length, group.offset
        left, right, size = job.left, job.right, job.group
        first_row = as_value(first_row, I64)
        query, member = Variable(first_row // size), Variable(first_row % size)
        summary = [Variable(self.summary[name]) for name in _SUMMARY.fields]
        any_start, any_stop, all_start, all_stop, irregular = summary
        with loop(*slots) as slot:
            head = group.kv_head * size + member.value
            for tensor, addresses in self.addresses.items():
                addresses.put(slot, group.query_row(tensor, head, query.value))
            if spec.has_expressions:
                self._leaves["h"].put(slot, head.to(I32))
                self._leaves["q"].put(slot, query.value.to(I32))
            if spec.dropout:
                dropout = DROPOUT.at(job.dropout)
                key = row_key(dropout.seed, group.entry, head, query.value + dropout.first_row)
                halves = (key + dropout.key_shift, key >> 32)
                for half, bits in zip(self.dropout_keys, halves, strict=True):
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
        for name, number in zip(_SUMMARY.fields, summary, strict=True):
            self.summary.put(name, number.value)

    def narrow(self, keys: KeyRange) -> None:
        """Leaves the rows only these keys to walk, which may be none."""
        self.summary.put("any_start", select(keys.start < keys.stop, keys.start, MAX_LENGTH))
        self.summary.put("any_stop", select(keys.start < keys.stop, keys.stop, 0))

    def visible_part(self, keys: KeyRange) -> KeyRange:
        """Those of the keys that some row's range reaches. There may be none."""
        own = self.keys
        return KeyRange(maximum(keys.start, own.start), minimum(keys.stop, own.stop))
