"""The rows of a decode task: their queries, their partial results, and the merging of those.

Shared memory holds a count of finished splits for each head group, then every unit's partials.
"""

from __future__ import annotations

from anyattn.backends.cpu.addressing import HeadGroup, Segment, read_number
from anyattn.backends.cpu.decode.layout import Layout, Partials, Scratch
from anyattn.backends.cpu.softmax import Softmax
from anyattn.backends.cpu.tensors import Columns
from anyattn.codegen.flow import Variable, in_runs, loop, when
from anyattn.codegen.ir import I64, Value, constant, fma, maximum, select
from anyattn.codegen.memory import Atomic, Fields, store
from anyattn.codegen.vectors import any_lane, fold, lane


class Task:
    def __init__(self, layout: Layout, job: Fields, scratch: Value, segment: Segment) -> None:
        self.layout, self.spec, self.job = layout, layout.spec, job
        self.scratch = Scratch(layout, scratch)
        self.group = HeadGroup(self.spec, job, segment.group)
        pass_rows = self.spec.pass_rows
        self.head_slots = (self.group.rows + (pass_rows - 1)) // pass_rows * pass_rows
        self._slots = self.head_slots * job.task_heads
        self._segment, self._splits = segment, segment.stop - segment.start
        self._softmax = Softmax(self.spec)
        self._own_partials = Partials(
            layout, self.scratch.queries.from_row(self._slots).buffer.address
        )

    def load_queries(self) -> None:
        spec, scratch = self.spec, self.scratch
        scratch.rows.clear_summary()
        with loop(0, self.job.task_heads) as head:
            group = HeadGroup(spec, self.job, self.group.number + head)
            slots = (head * self.head_slots, (head + 1) * self.head_slots)
            scratch.rows.fill(group, 0, group.rows, slots)
        q = Columns(self.job, "q", spec.q)
        with loop(0, self._slots) as slot:
            row, scale = scratch.rows.address("q", slot), self._softmax.query_scale(self.job)
            if dtype := spec.scale_of("q"):
                scale = scale * read_number(spec, scratch.rows.address("q_scale", slot), dtype)

            def pack(column: Value, count: int) -> None:
                factors = q.factors(row, column, count, spec)
                scaled = factors if spec.in_pairs else factors * scale
                scratch.queries.put(slot, column // spec.per_lane, scaled)

            in_runs(0, spec.head_size, spec.lanes * spec.per_lane, pack)

    def partials(self, split: Value) -> Partials:
        job = self.job
        shared = job.shared + (
            job.partials_start + (self._segment.start + split) * job.partials_size
        )
        return Partials(self.layout, select(self._splits > 1, shared, self._own_partials.address))

    def clear(self, partials: Partials) -> None:
        with loop(0, self._slots) as slot:
            partials.peaks.put(slot, 0, self._softmax.first_peak)
            partials.totals.put(slot, 0, 0)
            with loop(0, self.layout.value_vectors) as vector:
                partials.sums.put(slot, vector, 0)

    def has_faults(self, partials: Partials) -> Value:
        faults = Variable(constant(self.spec.vector.as_int, 0))
        with loop(0, self._slots) as slot, loop(0, self.layout.value_vectors) as vector:
            sums = partials.sums.get(slot, vector)
            faults.set(faults.value | (sums - sums).reinterpreted(faults.type))
        return any_lane(faults.value.differs(0))

    def finishes_segment(self, splits_done: Value) -> Value:
        done = Variable(splits_done)
        with when(splits_done < self._splits):
            counter = Atomic(self.job.shared + self.group.number * I64.size)
            done.set(counter.add(splits_done) + splits_done)
        return done.value.equals(self._splits)

    def merge(self) -> None:
        with loop(0, self._slots, self.head_slots) as first:
            with loop(first, first + self.group.rows) as slot:
                self._merge_row(slot)

    def _merge_row(self, slot: Value) -> None:
        """Adds up the splits that held visible keys, in order, and writes the result."""
        spec, rows, size = self.spec, self.scratch.rows, self.job.unit_size
        splits = (rows.summary.any_start // size, (rows.summary.any_stop + size - 1) // size)
        merged = self._own_partials.from_row(self._slots).sums
        peak = Variable(constant(spec.vector, self._softmax.first_peak))
        total = Variable(constant(spec.vector, 0))
        with loop(*splits) as split:
            peak.set(maximum(self.partials(split).peaks.get(slot, 0), peak.value))
        with loop(0, self.layout.value_vectors) as vector:
            merged.put(0, vector, 0)
        with loop(*splits) as split:
            part = self.partials(split).from_row(slot)
            weight = self._softmax.weight(part.peaks.get(0, 0), peak.value)
            total.set(fma(part.totals.get(0, 0), weight, total.value))
            with loop(0, self.layout.value_vectors) as vector:
                merged.put(0, vector, fma(part.sums.get(0, vector), weight, merged.get(0, vector)))
        sink = spec.sinks and read_number(spec, rows.address("sinks", slot), spec.sinks)
        totals = self._softmax.finish(lane(peak.value, 0), fold(total.value), sink)
        out, address = Columns(self.job, "out", spec.out), rows.address("out", slot)

        def write(column: Value, count: int) -> None:
            out.write(
                address, column, count, merged.get(0, column // spec.lanes) * totals.normaliser
            )

        in_runs(0, spec.value_size, spec.lanes, write)
        with when(self.job.lse.differs(0)):
            store(rows.address("lse", slot), self._softmax.log_sum(totals))
