"""The gradients of learned tables: those that `score_mod` captures, and ALiBi's slopes.

Any score may read any element, so tasks cannot take turns by key. Each sums into a *window* of its
own, in float64, and finished windows are added to the gradients in the order of their tasks. So the
bits do not depend on the threads. A few windows serve all the tasks in turn.

Along an axis that is indexed by a bare `b`, `h` or `q_idx`, a window covers only its task's part.
Along any other it notes the span that its task wrote, so that adding it costs no more than that.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from anyattn._backends.cpu.expressions import Captures, Evaluation, evaluating
from anyattn._backends.cpu.spec import AttentionSpec
from anyattn._backends.cpu.strips import Strip
from anyattn._backends.protocol import Gradients
from anyattn._core.arrays import Array, address_of
from anyattn._core.errors import UnsupportedError
from anyattn._expr.derive import derive_by_tables
from anyattn._expr.nodes import Expression
from anyattn._jit.flow import Variable, in_runs, loop, subroutine, when
from anyattn._jit.ir import F64, I32, I64, POINTER, Value, clamp, constant, maximum, minimum, select
from anyattn._jit.memory import CACHE_LINE, Buffer, Fields, Grid, Record, round_up
from anyattn._jit.vectors import fold, goes_by, lane, lane_numbers, reverse

_ORIGIN = Record(b=I64, h=I64, q=I64)
"""A window starts with its task's first batch entry, head and query."""
_SPAN = Record(from_start=I64, from_end=I64)
"""How far an axis has been written, counted from each end. These lie just before a table's sums."""
_WINDOWS_PER_THREAD = 2
_MOST_ELEMENTS = 2**31 - 1


class LearnedTable(NamedTuple):
    role: str
    """The expression that reads it: "adjustment" or "score_mod"."""
    slot: int

    def field(self, name: str) -> str:
        return f"{self.role}{self.slot}_{name}"


def learned_tables(gradients: Gradients) -> dict[LearnedTable, Array]:
    return {LearnedTable(*table): gradient for table, gradient in gradients.learned.items()}


@cache
def _record(tables: tuple[LearnedTable, ...]) -> Record:
    """What the job's `windows` points to. `most_h` and the like bound a task's part."""
    fields = {"first": POINTER, "count": I64, "size": I64}
    fields |= {f"most_{leaf}": I64 for leaf in _ORIGIN.fields}
    for table in tables:
        fields |= {table.field("gradient"): POINTER, table.field("offset"): I64}
    return Record(**fields)


@cache
def _bare_leaves(expression: Expression, slot: int) -> tuple[str | None, ...]:
    """For each axis of a table, the leaf of `_ORIGIN` that alone indexes it, if one does."""
    nodes = expression.nodes
    lookups = [node.arguments for node in nodes if node.op == "lookup" and node.slot == slot]
    indices = ({nodes[at].op for at in axis} for axis in zip(*lookups, strict=True))
    return tuple(
        ops.pop() if len(ops) == 1 and ops <= {*_ORIGIN.fields} else None for ops in indices
    )


def allocate_windows(
    spec: AttentionSpec, gradients: Mapping[LearnedTable, Array], most: dict[str, int], threads: int
) -> tuple[int, Any]:
    """The address for the job's `windows`, and what keeps it alive. Gradients are contiguous."""
    fields, size = {f"most_{leaf}": count for leaf, count in most.items()}, CACHE_LINE
    for table, gradient in gradients.items():
        shape, leaves = gradient.form.shape, _bare_leaves(getattr(spec, table.role), table.slot)
        elements = math.prod(
            max(min(length, most[leaf]) if leaf else length, 1)
            for length, leaf in zip(shape, leaves, strict=True)
        )
        if elements > _MOST_ELEMENTS:
            raise UnsupportedError(f"a table of shape {shape} is too large to have a gradient")
        size += round_up(len(shape) * _SPAN.size, CACHE_LINE)
        fields |= {table.field("gradient"): gradient.address, table.field("offset"): size}
        size += round_up(elements * F64.size, CACHE_LINE)
    count = _WINDOWS_PER_THREAD * threads
    memory = np.zeros(count * size // F64.size)
    fields |= {"first": address_of(memory), "count": count, "size": size}
    record = ctypes.create_string_buffer(_record(tuple(gradients)).pack(fields))
    return ctypes.addressof(record), (record, memory)


class _Axis(NamedTuple):
    length: Value
    first: Value
    extent: Value
    """The window covers `[first, first + extent)`, which may pass the table's end."""
    span: Fields | None

    def take_written(self) -> tuple[Value, Value]:
        """The part to flush. The span is then empty again."""
        stop = minimum(self.extent, self.length - self.first)
        if self.span is None:
            return constant(I64, 0), stop
        start, stop = self.extent - self.span.from_end, minimum(stop, self.span.from_start)
        self.span.update(from_start=0, from_end=0)
        return start, stop


class Window:
    """That of one unit of work."""

    def __init__(
        self, spec: AttentionSpec, tables: tuple[LearnedTable, ...], job: Fields, unit: Value
    ) -> None:
        self._spec, self._tables, self._job = spec, tables, job
        self._fields = fields = _record(tables).at(job.windows, fixed=True)
        self.origin = _ORIGIN.at(fields.first + unit % fields.count * fields.size)
        self.last_user = unit - fields.count

    def add_scores(
        self, strip: Strip, role: str, keys: tuple[Value, Value], inputs: Grid, upstream: Grid
    ) -> None:
        """Adds a strip's shares, given a function's inputs and the gradients of its results."""
        spec, group, (start, count) = self._spec, strip.group, keys
        tables = {table.slot: table for table in self._tables if table.role == role}
        expression, slopes = derive_by_tables(getattr(spec, role), tuple(tables))
        axes = {slot: self._axes(table) for slot, table in tables.items()}
        written = {
            (slot, number): [Variable(constant(I32.vector(spec.lanes), 0)) for _ in _SPAN.fields]
            for slot, each in axes.items()
            for number, axis in enumerate(each)
            if axis.span is not None
        }

        def add(evaluation: Evaluation, lookup: int, shares: Value) -> None:
            slot, place = expression.nodes[lookup].slot, constant(I32.vector(spec.lanes), 0)
            for number, axis in enumerate(axes[slot]):
                first, extent = axis.first.to(I32), axis.extent.to(I32)
                index = clamp(evaluation.indices[lookup][number].to(I32) - first, 0, extent - 1)
                place = place * extent + index
                ends = written.get((slot, number), ())
                for end, count in zip(ends, (index + 1, extent - index), strict=False):
                    end.set(maximum(end.value, select(shares.differs(0), count, 0)))
            subroutine("scatter_add", _scatter_add, self._sums(tables[slot]).address, place, shares)

        def run(evaluation: Evaluation, is_usual: bool) -> None:
            of_call = evaluation.given({"b": group.entry, "offset": group.offset})
            with loop(0, strip.width) as vector:
                of_rows = of_call.given(strip.rows.leaves(vector * spec.lanes, spec.lanes))
                rows_left = (strip.row_count - vector * spec.lanes).to(I32)
                is_real = lane_numbers(I32.vector(spec.lanes)) < rows_left
                # An element that is the same for all keys gets one sum for the whole tile.
                by_row = {
                    lookup: Variable(constant(spec.vector, 0))
                    for lookup in slopes
                    if lookup in of_rows.indices
                }
                # Neighbouring keys of a relative bias would load what has only just been stored.
                with loop(0, spec.lanes) as phase, loop(phase, count, spec.lanes) as row:
                    at_key = of_rows.given({"score": inputs.get(row, vector), "kv": start + row})
                    gradient = upstream.get(row, vector)
                    counts = is_real & gradient.differs(0)  # A hidden score's slope may be NaN.
                    for lookup, slope in slopes.items():
                        shares = select(counts, gradient * at_key.step(slope).to(spec.scalar), 0)
                        if lookup in by_row:
                            by_row[lookup].set(by_row[lookup].value + shares)
                        else:
                            add(at_key, lookup, shares)
                for lookup, shares_of_tile in by_row.items():
                    add(of_rows, lookup, shares_of_tile.value)

        evaluating(expression, self._job[role], spec.vector, run)
        for (slot, number), ends in written.items():
            span = axes[slot][number].span
            assert span is not None
            for name, end in zip(_SPAN.fields, ends, strict=True):
                span.put(name, maximum(span[name], fold(end.value, maximum).to(I64)))

    def flush(self) -> None:
        """Adds the sums to the gradients, and leaves zeros."""
        for table in self._tables:
            with ExitStack() as loops:
                self._flush_table(table, loops)

    def _flush_table(self, table: LearnedTable, loops: ExitStack) -> None:
        *outer, (last, (start, stop)) = [(it, it.take_written()) for it in self._axes(table)]
        source = target = constant(I64, 0)
        for (length, first, extent, _), written in outer:
            index = loops.enter_context(loop(*written))
            source, target = source * extent + index, target * length + first + index
        sums = self._sums(table).shifted(source * last.extent)
        gradient = Buffer(self._fields[table.field("gradient")], self._spec.scalar)
        gradient = gradient.shifted(target * last.length + last.first)

        def move(at: Value, count: int) -> None:
            gradient.put(
                at, (gradient.get(at, count).to(F64) + sums.get(at, count)).to(gradient.type)
            )
            sums.put(at, constant(F64.vector(count), 0))

        with when(stop > start):
            in_runs(start, stop, self._spec.lanes, move)

    def _sums(self, table: LearnedTable) -> Buffer:
        return Buffer(self.origin.address + self._fields[table.field("offset")], F64)

    def _axes(self, table: LearnedTable) -> list[_Axis]:
        expression, found = getattr(self._spec, table.role), list[_Axis]()
        axes = Captures(expression, self._job[table.role]).axes(table.slot)
        for (length, _), leaf in zip(axes, _bare_leaves(expression, table.slot), strict=True):
            most = self._fields[f"most_{leaf}"] if leaf else length
            first = self.origin[leaf] if leaf else constant(I64, 0)
            before = self._sums(table).address + -(len(found) + 1) * _SPAN.size
            span = None if leaf else _SPAN.at(before)
            found.append(_Axis(length, first, maximum(minimum(length, most), 1), span))
        return found


def _scatter_add(address: Value, places: Value, shares: Value) -> None:
    sums, lanes, shares = Buffer(address, F64), places.type.lanes, shares.to(F64)
    first, last = lane(places, 0), lane(places, lanes - 1)
    is_one, rises, falls = (goes_by(places, step) for step in (0, 1, -1))

    def add(place: Value, values: Value) -> None:
        sums.put(place.to(I64), sums.get(place.to(I64), values.type.lanes) + values)

    with when(is_one):
        add(first, fold(shares))
    with when(rises):
        add(first, shares)
    with when(falls):
        add(last, reverse(shares))
    with when(~(is_one | rises | falls)):
        for at in range(lanes):
            add(lane(places, at), lane(shares, at))
