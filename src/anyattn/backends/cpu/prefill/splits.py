"""Shares a long cache among threads when a group has too few rows to go round.

The keys are split at fixed positions, and a segment's units are all its rows for one split, then
for the next. Whoever finishes a strip's last split merges them in order. Shared memory holds a
count of finished splits for each strip, then every unit's partials.
"""

from __future__ import annotations

from anyattn.backends.cpu.addressing import HeadGroup, Segment, segment_of
from anyattn.backends.cpu.prefill.layout import PrefillSpec, Scratch, Strip
from anyattn.backends.cpu.rows import MAX_LENGTH
from anyattn.backends.cpu.softmax import Softmax
from anyattn.codegen.flow import Variable, loop, when
from anyattn.codegen.ir import I64, Value, constant, fma, maximum, select
from anyattn.codegen.memory import CACHE_LINE, Atomic, Buffer, Fields, Grid


class Split:
    """The units of one group of heads, over the split that `unit` lies in."""

    def __init__(self, spec: PrefillSpec, job: Fields, unit: Value) -> None:
        segment = segment_of(spec, job, unit)
        rows = HeadGroup(spec, job, segment.group).rows
        self.size = (rows + job.unit_size - 1) // job.unit_size
        self.count = (segment.stop - segment.start) // self.size
        self.number = (unit - segment.start) // self.size
        start = segment.start + self.number * self.size
        self.units = Segment(segment.group, start, start + self.size)
        first_key = self.number * spec.split_keys
        self.keys = (first_key, select(self.count > 1, first_key + spec.split_keys, MAX_LENGTH))


class Partial:
    """A strip's peak, total and output over one split, if it saw any key there."""

    def __init__(self, spec: PrefillSpec, address: Value) -> None:
        self.saw_keys = Buffer(address, I64)
        self.peak = Buffer(address + CACHE_LINE, spec.vector)
        self.total = self.peak.shifted(spec.strip_vectors)
        self.output = Grid(self.total.shifted(spec.strip_vectors), spec.strip_vectors)


class _Partials:
    """One strip's, in each split of its segment."""

    def __init__(self, group: HeadGroup, scratch: Scratch, strip: Strip, unit: Value) -> None:
        job, layout = group.job, scratch.layout
        self.spec, self.split = layout.spec, Split(layout.spec, job, unit)
        row_unit = strip.extent.first_row // job.unit_size
        within = (strip.extent.first_row - row_unit * job.unit_size) // self.spec.strip_rows
        first_unit = self.split.units.start - self.split.number * self.split.size + row_unit
        number = first_unit * (job.partials_size // layout.partial_size) + within
        self.finished = Atomic(job.shared + number * I64.size)
        self._first = job.shared + (job.partials_start + number * layout.partial_size)
        self._stride = self.split.size * job.partials_size

    def of_split(self, number: Value) -> Partial:
        return Partial(self.spec, self._first + number * self._stride)


def hand_in(group: HeadGroup, scratch: Scratch, strip: Strip, unit: Value) -> None:
    """Saves the strip's share. If it was the last, the strip then holds them all, as noted."""
    partials, summary = _Partials(group, scratch, strip, unit), strip.rows.summary
    own, saw_keys = partials.of_split(partials.split.number), summary.any_start < summary.any_stop
    own.saw_keys.put(0, saw_keys.to(I64))
    with when(saw_keys), loop(0, strip.extent.width) as vector:
        own.peak.put(vector, strip.peak.get(vector))
        own.total.put(vector, strip.total.get(vector))
        with loop(0, partials.spec.value_size) as column:
            own.output.put(column, vector, strip.output.get(column, vector))
    is_last = (partials.finished.add(1) + 1).equals(partials.split.count)
    scratch.notes.put("holds_all_splits", is_last.to(I64))
    with when(is_last), loop(0, strip.extent.width) as vector:
        _merge(partials, strip, vector)


def _merge(partials: _Partials, strip: Strip, vector: Value) -> None:
    spec, softmax = partials.spec, Softmax(partials.spec)
    peak = Variable(constant(spec.vector, softmax.first_peak))
    total = Variable(constant(spec.vector, 0))
    with loop(0, spec.value_size) as column:
        strip.output.put(column, vector, 0)
    with loop(0, partials.split.count) as number:
        part = partials.of_split(number)
        with when(part.saw_keys.get(0).differs(0)):
            peak.set(maximum(part.peak.get(vector), peak.value))
    with loop(0, partials.split.count) as number:
        part = partials.of_split(number)
        with when(part.saw_keys.get(0).differs(0)):
            weight = softmax.weight(part.peak.get(vector), peak.value)
            total.set(fma(part.total.get(vector), weight, total.value))
            with loop(0, spec.value_size) as column:
                added = fma(
                    part.output.get(column, vector), weight, strip.output.get(column, vector)
                )
                strip.output.put(column, vector, added)
    strip.peak.put(vector, peak.value)
    strip.total.put(vector, total.value)
