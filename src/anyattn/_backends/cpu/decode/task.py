"""The rows of a decode task: their queries, their partial results, and the merging of those."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from anyattn._backends.cpu.abi import attention_job
from anyattn._backends.cpu.addressing import HeadGroup, read_number
from anyattn._backends.cpu.block_mask import Verdict, box_of_rows, classify
from anyattn._backends.cpu.decode.layout import Layout, Partials, Scratch
from anyattn._backends.cpu.softmax import Softmax
from anyattn._backends.cpu.tensors import Columns
from anyattn._jit.flow import Variable, in_runs, loop, subroutine, when
from anyattn._jit.ir import I1, Value, ceil_divide, constant, fma, maximum, select
from anyattn._jit.memory import store
from anyattn._jit.vectors import any_lane, fold, lane


class Task:
    def __init__(
        self, layout: Layout, job: Value, scratch: Value, group: Value, partials: Value
    ) -> None:
        self.layout, self.spec, self.job = layout, layout.spec, attention_job(job)
        self.scratch = Scratch(layout, scratch)
        self.group = HeadGroup(self.spec, self.job, group)
        self.heads = self.group.sequence.task_heads
        pass_rows = self.spec.pass_rows
        self.head_slots = (self.group.rows + (pass_rows - 1)) // pass_rows * pass_rows
        self._slots = self.head_slots * self.heads
        self._softmax = Softmax(self.spec)
        self._own_partials = Partials(
            layout, self.scratch.queries.from_row(self._slots).buffer.address
        )
        is_split = self.group.sequence.splits > 1
        self._partials = Partials(layout, select(is_split, partials, self._own_partials.address))

    def describe_rows(self) -> None:
        subroutine(
            "describe_rows",
            self._describe,
            self.job.address,
            self.scratch.address,
            self.group.number,
        )

    def _describe(self, job: Value, scratch: Value, number: Value) -> None:
        task = Task(self.layout, job, scratch, number, scratch)
        task.scratch.rows.clear_summary()
        with loop(0, task.heads) as head:
            group = HeadGroup(self.spec, task.job, number + head)
            slots = (head * task.head_slots, (head + 1) * task.head_slots)
            task.scratch.rows.fill(group, 0, group.rows, slots)

    def keys_of(self, split: Value) -> tuple[Value, Value]:
        size = self.spec.split_keys
        return self.scratch.rows.visible_part(split * size, (split + 1) * size)

    def classify(self, start: Value, stop: Value) -> Verdict:
        if not self.spec.mask_mod:
            return Verdict(constant(I1, 1), constant(I1, 1))
        rows = box_of_rows(self.group, 0, self.group.rows, self.heads)
        return classify(self.group, rows, start, stop)

    @contextmanager
    def if_shown(self, split: Value) -> Iterator[None]:
        """A hidden split never touches its partials, and so takes no memory."""
        start, stop = self.keys_of(split)
        with when(start < stop), when(self.classify(start, stop).shows_any):
            yield

    def load_queries(self) -> None:
        spec, scratch = self.spec, self.scratch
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
        return self._partials.from_row((split - self.group.sequence.first_split) * self._slots)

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

    def merge(self) -> None:
        with loop(0, self._slots, self.head_slots) as first:
            with loop(first, first + self.group.rows) as slot:
                self._merge_row(slot)

    def _merge_row(self, slot: Value) -> None:
        """Adds up the splits that held visible keys, in order, and writes the result."""
        spec, rows, size = self.spec, self.scratch.rows, self.spec.split_keys
        splits = (rows.summary.any_start // size, ceil_divide(rows.summary.any_stop, size))
        merged = self._own_partials.from_row(self._slots).sums
        peak = Variable(constant(spec.vector, self._softmax.first_peak))
        total = Variable(constant(spec.vector, 0))
        with loop(*splits) as split, self.if_shown(split):
            peak.set(maximum(self.partials(split).peaks.get(slot, 0), peak.value))
        with loop(0, self.layout.value_vectors) as vector:
            merged.put(0, vector, 0)
        with loop(*splits) as split, self.if_shown(split):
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
