"""Shares a long cache among threads when a group has too few rows to go round.

The keys are split at fixed positions, and a segment's units are all its rows for one split, then
for the next. Whoever finishes a strip's last split merges them in order. Shared memory holds a
word of marks for each strip in each split, and then their partials. Splits out of reach are passed
over and never touch theirs, so the hidden part of a long cache takes next to no time or memory.
"""

from __future__ import annotations

from anyattn.backends.cpu.addressing import HeadGroup, Segment, segment_of
from anyattn.backends.cpu.prefill.layout import PrefillSpec, Scratch, Strip
from anyattn.backends.cpu.rows import MAX_LENGTH
from anyattn.backends.cpu.softmax import Softmax
from anyattn.codegen.flow import Variable, loop, when
from anyattn.codegen.ir import I64, Index, Value, clamp, constant, fma, maximum, minimum, select
from anyattn.codegen.memory import Atomic, Buffer, Fields, Grid

_SAW_KEYS, _FINISHED = 1, 2
"""What a split adds to its own marks, and to those of the strip's first split."""


class Split:
    """The units of one group of heads, over the split that `unit` lies in."""

    def __init__(self, spec: PrefillSpec, job: Fields, unit: Value) -> None:
        segment = segment_of(spec, job, unit)
        self._group, self._keys = HeadGroup(spec, job, segment.group), spec.split_keys
        self.size = (self._group.rows + job.unit_size - 1) // job.unit_size
        self.count = (segment.stop - segment.start) // self.size
        self.number = (unit - segment.start) // self.size
        start = segment.start + self.number * self.size
        self.units = Segment(segment.group, start, start + self.size)
        first_key = self.number * spec.split_keys
        self.keys = (first_key, select(self.count > 1, first_key + spec.split_keys, MAX_LENGTH))

    def in_reach(self) -> tuple[Value, Value]:
        """The range of splits that the group's length and window leave. It is never empty."""
        group, job, size = self._group, self._group.job, self._keys
        offset, length = group.offset(), group.length()
        start = clamp(offset - job.left, 0, length)
        stop = clamp(offset + group.queries + job.right, 0, length)
        first = minimum(start // size, self.count - 1)
        return first, clamp((stop + (size - 1)) // size, first + 1, self.count)


class Partial:
    """A strip's peak, total and output over one split, if it saw any key there."""

    def __init__(self, spec: PrefillSpec, address: Value) -> None:
        self.peak = Buffer(address, spec.vector)
        self.total = self.peak.shifted(spec.strip_vectors)
        self.output = Grid(self.total.shifted(spec.strip_vectors), spec.strip_vectors)


class _Partials:
    """One strip's, in each split of its segment."""

    def __init__(self, group: HeadGroup, scratch: Scratch, strip: Strip, unit: Value) -> None:
        job, layout = group.job, scratch.layout
        self.spec, self.split = layout.spec, Split(layout.spec, job, unit)
        self.in_reach = self.split.in_reach()
        row_unit = strip.extent.first_row // job.unit_size
        within = (strip.extent.first_row - row_unit * job.unit_size) // self.spec.strip_rows
        first_unit = self.split.units.start - self.split.number * self.split.size + row_unit
        unit_strips = job.partials_size // layout.partial_size
        self._job, self._size = job, layout.partial_size
        self._first, self._stride = first_unit * unit_strips + within, self.split.size * unit_strips

    def marks(self, number: Index) -> Atomic:
        return Atomic(self._job.shared + (self._first + self._stride * number) * I64.size)

    def saw_keys(self, number: Value) -> Value:
        return (self.marks(number).get() & _SAW_KEYS).differs(0)

    def of_split(self, number: Value) -> Partial:
        offset = self._job.partials_start + (self._first + self._stride * number) * self._size
        return Partial(self.spec, self._job.shared + offset)


def hand_in(group: HeadGroup, scratch: Scratch, strip: Strip, unit: Value) -> None:
    """Saves the strip's share. If it was the last, the strip then holds them all, as noted."""
    partials, summary = _Partials(group, scratch, strip, unit), strip.rows.summary
    with when(summary.any_start < summary.any_stop):
        own = partials.of_split(partials.split.number)
        with loop(0, strip.extent.width) as vector:
            own.peak.put(vector, strip.peak.get(vector))
            own.total.put(vector, strip.total.get(vector))
            with loop(0, partials.spec.value_size) as column:
                own.output.put(column, vector, strip.output.get(column, vector))
        partials.marks(partials.split.number).add(_SAW_KEYS)
    first, stop = partials.in_reach
    is_last = (partials.marks(0).add(_FINISHED) // _FINISHED + 1).equals(stop - first)
    scratch.notes.put("holds_all_splits", is_last.to(I64))
    with when(is_last), loop(0, strip.extent.width) as vector:
        _merge(partials, strip, vector)


def _merge(partials: _Partials, strip: Strip, vector: Value) -> None:
    spec, softmax = partials.spec, Softmax(partials.spec)
    peak = Variable(constant(spec.vector, softmax.first_peak))
    total = Variable(constant(spec.vector, 0))
    with loop(0, spec.value_size) as column:
        strip.output.put(column, vector, 0)
    with loop(*partials.in_reach) as number:
        part = partials.of_split(number)
        with when(partials.saw_keys(number)):
            peak.set(maximum(part.peak.get(vector), peak.value))
    with loop(*partials.in_reach) as number:
        part = partials.of_split(number)
        with when(partials.saw_keys(number)):
            weight = softmax.weight(part.peak.get(vector), peak.value)
            total.set(fma(part.total.get(vector), weight, total.value))
            with loop(0, spec.value_size) as column:
                added = fma(
                    part.output.get(column, vector), weight, strip.output.get(column, vector)
                )
                strip.output.put(column, vector, added)
    strip.peak.put(vector, peak.value)
    strip.total.put(vector, total.value)
