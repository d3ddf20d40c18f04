"""Shares a long cache among threads when a group has too few rows to go round.

The keys are split at fixed positions. A segment's buffer holds each strip's partial result in each
split, and then a word for each that says whether the strip saw any key there. If it saw none, its
partial is never touched, so the hidden part of a long cache takes next to no memory.
"""

from __future__ import annotations

from anyattn._backends.cpu.addressing import HeadGroup
from anyattn._backends.cpu.prefill.layout import PrefillSpec, Scratch, Strip
from anyattn._backends.cpu.softmax import Softmax
from anyattn._jit.flow import Variable, loop, when
from anyattn._jit.ir import I64, Value, ceil_divide, constant, fma, maximum, minimum
from anyattn._jit.memory import Buffer, Grid


class Partial:
    """A strip's peak, total and output over one split, if it saw any key there."""

    def __init__(self, spec: PrefillSpec, address: Value) -> None:
        self.peak = Buffer(address, spec.vector)
        self.total = self.peak.shifted(spec.strip_vectors)
        self.output = Grid(self.total.shifted(spec.strip_vectors), spec.strip_vectors)


class _Partials:
    """One strip's, in each split of its segment."""

    def __init__(self, group: HeadGroup, scratch: Scratch, strip: Strip, buffer: Value) -> None:
        self.spec, self.splits = scratch.layout.spec, group.sequence.splits
        unit_rows, strip_rows = group.recipe.unit_rows, self.spec.strip_rows
        unit_strips = ceil_divide(minimum(unit_rows, group.rows), strip_rows)
        row = strip.extent.first_row
        self._first = row // unit_rows * unit_strips + row % unit_rows // strip_rows
        self._stride = group.sequence.row_units * unit_strips
        self._buffer, self._size = buffer, scratch.layout.partial_size
        self._marks = Buffer(buffer + self.splits * self._stride * self._size, I64)

    def mark(self, split: Value, saw_keys: Value) -> None:
        self._marks.put(self._first + self._stride * split, saw_keys.to(I64))

    def saw_keys(self, split: Value) -> Value:
        return self._marks.get(self._first + self._stride * split).differs(0)

    def of_split(self, split: Value) -> Partial:
        return Partial(self.spec, self._buffer + (self._first + self._stride * split) * self._size)


def hand_in(group: HeadGroup, scratch: Scratch, strip: Strip, buffer: Value, split: Value) -> None:
    partials, summary = _Partials(group, scratch, strip, buffer), strip.rows.summary
    partials.mark(split, summary.any_start < summary.any_stop)
    with when(summary.any_start < summary.any_stop):
        own = partials.of_split(split)
        with loop(0, strip.extent.width) as vector:
            own.peak.put(vector, strip.peak.get(vector))
            own.total.put(vector, strip.total.get(vector))
            with loop(0, partials.spec.value_size) as column:
                own.output.put(column, vector, strip.output.get(column, vector))


def merge_strip(group: HeadGroup, scratch: Scratch, strip: Strip, buffer: Value) -> None:
    with loop(0, strip.extent.width) as vector:
        _merge(_Partials(group, scratch, strip, buffer), strip, vector)


def _merge(partials: _Partials, strip: Strip, vector: Value) -> None:
    spec, softmax = partials.spec, Softmax(partials.spec)
    peak = Variable(constant(spec.vector, softmax.first_peak))
    total = Variable(constant(spec.vector, 0))
    with loop(0, spec.value_size) as column:
        strip.output.put(column, vector, 0)
    with loop(0, partials.splits) as number:
        part = partials.of_split(number)
        with when(partials.saw_keys(number)):
            peak.set(maximum(part.peak.get(vector), peak.value))
    with loop(0, partials.splits) as number:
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
