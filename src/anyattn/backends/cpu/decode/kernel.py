"""The decode kernel's loops over splits, key tiles and passes, and the merging of splits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from anyattn.backends.cpu.addressing import HeadGroup
from anyattn.backends.cpu.arguments import attention_job
from anyattn.backends.cpu.decode import arithmetic
from anyattn.backends.cpu.decode.arithmetic import Pass
from anyattn.backends.cpu.decode.layout import DecodeSpec, Layout, Partials, Scratch
from anyattn.backends.cpu.softmax import Softmax
from anyattn.backends.cpu.tensors import Columns
from anyattn.codegen.flow import Variable, in_runs, loop, repeat, subroutine, when
from anyattn.codegen.ir import I64, Index, Value, as_value, constant, fma, maximum, minimum, select
from anyattn.codegen.memory import CACHE_LINE, Atomic, store
from anyattn.codegen.vectors import any_lane, fold, lane
from anyattn.runtime.worker import claimed_units, define_worker


@dataclass(frozen=True)
class DecodeProgram:
    """A unit of work is one split: `unit_size` keys of one group of heads.

    Shared memory holds a count of finished splits for each group, then every split's partials.
    """

    spec: DecodeSpec

    def emit(self) -> None:
        define_worker(self._work)

    def _work(self, address: Value, scratch: Value) -> None:
        job = attention_job(address)
        splits = job.units_per_head
        with claimed_units(job, boundary=splits) as (first, count):
            task = _Task(Layout(self.spec), address, scratch, first // splits)
            task.load_queries()
            with loop(first % splits, first % splits + count) as split:
                task.attend(split)
            with when(task.finishes_group(count)):
                task.merge()


class _Task:
    def __init__(self, layout: Layout, job: Value, scratch: Value, group: Value) -> None:
        self.layout, self.spec = layout, layout.spec
        self.job = attention_job(job)
        self.scratch = Scratch(layout, scratch)
        self.group = HeadGroup(self.job, group)
        self.softmax = Softmax(self.spec)
        pass_rows = self.spec.pass_rows
        self.slots = (self.group.rows + (pass_rows - 1)) // pass_rows * pass_rows

    def load_queries(self) -> None:
        spec, scratch = self.spec, self.scratch
        scratch.rows.fill(self.group, as_value(0, I64), self.group.rows, self.slots)
        q, scale = Columns(self.job, "q", spec.q), self.softmax.query_scale(self.job)
        with loop(0, self.slots) as slot:
            row = scratch.rows.address("q", slot)

            def pack(column: Value, count: int) -> None:
                scratch.queries.put(slot, column, q.read(row, column, count, spec.vector) * scale)

            in_runs(0, spec.head_size, spec.lanes, pack)

    def attend(self, split: Value) -> None:
        """A zero weight lets a hidden NaN through, so a result that is not finite is redone."""
        partials, size = self._partials(split), self.job.unit_size
        start, stop = self.scratch.rows.visible_part(split * size, (split + 1) * size)
        careful = Variable(0)
        with when(start < stop), repeat() as attempts:
            self._clear(partials)
            with loop(start - start % self.spec.block_kv, stop, self.spec.block_kv) as tile:
                keys = (tile, maximum(tile, start), minimum(tile + self.spec.block_kv, stop))
                with loop(0, self.slots, self.spec.pass_rows) as row:
                    step = Pass(self.group, self.scratch, partials.from_row(row), row, *keys)
                    self._attend_pass(step, careful.value.differs(0))
            attempts.only_while(careful.value.equals(0) & self._has_faults(partials))
            careful.set(1)

    def _attend_pass(self, step: Pass, careful: Value) -> None:
        shows = Variable(1)
        if self.spec.mask:
            with when(self.scratch.rows.summary.irregular.differs(0)):
                self._call(arithmetic.read_mask, step)
                shows.set(self.scratch.mask_shows_keys.get(0))
        with when(shows.value.differs(0)):
            self._call(arithmetic.multiply_keys, step)
            self._call(arithmetic.weigh_scores, step)
            with when(~careful):
                self._call(arithmetic.multiply_values, step)
            with when(careful):
                self._call(arithmetic.multiply_values_carefully, step)

    def finishes_group(self, splits_done: Value) -> Value:
        splits, done = self.job.units_per_head, Variable(splits_done)
        with when(splits_done < splits):
            counter = Atomic(self.job.shared + self.group.number * I64.size)
            done.set(counter.add(splits_done) + splits_done)
        return done.value.equals(splits)

    def merge(self) -> None:
        """Adds up the splits that held visible keys, in order, and writes the results."""
        spec, rows, size = self.spec, self.scratch.rows, self.job.unit_size
        splits = (rows.summary.any_start // size, (rows.summary.any_stop + size - 1) // size)
        out, merged = Columns(self.job, "out", spec.out), self._own_partials(self.slots).sums
        with loop(0, self.group.rows) as row:
            peak = Variable(constant(spec.vector, self.softmax.first_peak))
            total = Variable(constant(spec.vector, 0))
            with loop(*splits) as split:
                peak.set(maximum(self._partials(split).peaks.get(row, 0), peak.value))
            with loop(0, self.layout.value_vectors) as vector:
                merged.put(0, vector, 0)
            with loop(*splits) as split:
                part = self._partials(split).from_row(row)
                weight = self.softmax.weight(part.peaks.get(0, 0), peak.value)
                total.set(fma(part.totals.get(0, 0), weight, total.value))
                with loop(0, self.layout.value_vectors) as vector:
                    merged.put(
                        0, vector, fma(part.sums.get(0, vector), weight, merged.get(0, vector))
                    )
            denominator = fold(total.value)
            normaliser, address = self.softmax.normaliser(denominator), rows.address("out", row)

            def write(column: Value, count: int) -> None:
                out.write(address, column, count, merged.get(0, column // spec.lanes) * normaliser)

            in_runs(0, spec.value_size, spec.lanes, write)
            with when(self.job.lse.differs(0)):
                log_sum = self.softmax.log_sum(lane(peak.value, 0), denominator)
                store(rows.address("lse", row), log_sum)

    def _own_partials(self, row: Index) -> Partials:
        after_queries = self.scratch.queries.from_row(self.slots).buffer.address
        return Partials(self.layout, after_queries).from_row(row)

    def _partials(self, split: Value) -> Partials:
        job, splits = self.job, self.job.units_per_head
        counters = (job.units // splits * I64.size + (CACHE_LINE - 1)) & -CACHE_LINE
        number = self.group.number * splits + split
        shared = Partials(self.layout, job.shared + counters).from_row(number * self.slots)
        return Partials(
            self.layout, select(splits > 1, shared.address, self._own_partials(0).address)
        )

    def _clear(self, partials: Partials) -> None:
        with loop(0, self.slots) as row:
            partials.peaks.put(row, 0, self.softmax.first_peak)
            partials.totals.put(row, 0, 0)
            with loop(0, self.layout.value_vectors) as vector:
                partials.sums.put(row, vector, 0)

    def _has_faults(self, partials: Partials) -> Value:
        faults = Variable(constant(self.spec.vector.as_int, 0))
        with loop(0, self.slots) as row, loop(0, self.layout.value_vectors) as vector:
            sums = partials.sums.get(row, vector)
            faults.set(faults.value | (sums - sums).reinterpreted(faults.type))
        return any_lane(faults.value.differs(0))

    def _call(self, function: Callable[[Pass], None], step: Pass) -> None:
        def body(job: Value, scratch: Value, group: Value, partials: Value, *rest: Value) -> None:
            task = _Task(self.layout, job, scratch, group)
            function(Pass(task.group, task.scratch, Partials(self.layout, partials), *rest))

        state = (self.job.address, self.scratch.address, self.group.number, step.partials.address)
        subroutine(function.__name__, body, *state, *step[3:])
