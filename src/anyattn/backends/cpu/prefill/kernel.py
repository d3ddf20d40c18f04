"""The prefill kernel's loops over tasks, key tiles and strips."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from anyattn.backends.cpu.addressing import HeadGroup
from anyattn.backends.cpu.arguments import attention_job
from anyattn.backends.cpu.prefill import arithmetic, masking, panels
from anyattn.backends.cpu.prefill.layout import Layout, PrefillSpec, Scratch, Strip
from anyattn.backends.cpu.prefill.strips import close_strip, describe_strip, open_strip
from anyattn.backends.cpu.rows import MAX_LENGTH
from anyattn.codegen.flow import Variable, loop, subroutine, when
from anyattn.codegen.ir import Index, Value, maximum, minimum, select
from anyattn.runtime.worker import claimed_units, define_worker, still_wanted


@dataclass(frozen=True)
class PrefillProgram:
    """A unit of work is `unit_size` rows of one group of heads."""

    spec: PrefillSpec

    def emit(self) -> None:
        define_worker(self._work)

    def _work(self, address: Value, scratch: Value) -> None:
        job = attention_job(address)
        with claimed_units(job, boundary=job.units_per_head) as (first, count):
            task = _Task(Layout(self.spec), address, scratch, first // job.units_per_head)
            # Last rows first: under a causal mask they are the heaviest.
            end = job.units_per_head - first % job.units_per_head
            rows = ((end - count) * job.unit_size, minimum(end * job.unit_size, task.group.rows))
            task.attend(*rows, minimum(first + count, job.units - 1) // job.units_per_head)


class _Task:
    def __init__(self, layout: Layout, job: Value, scratch: Value, group: Value) -> None:
        self.layout, self.spec = layout, layout.spec
        self.job = attention_job(job)
        self.scratch = Scratch(layout, scratch)
        self.group = HeadGroup(self.job, group)

    def attend(self, first_row: Value, stop_row: Value, next_group: Value) -> None:
        """Attends a block of rows to every key tile that it can see."""
        size = self.spec.block_kv
        strips, start, stop = self._describe_strips(first_row, stop_row)
        # Tiles lie at fixed keys, whatever the block.
        with loop(start - start % size, stop, size) as tile, when(still_wanted(self.job)):
            is_last = tile + size >= stop
            next_start = select(next_group.equals(self.group.number), start, 0)
            coming = select(is_last, next_start, tile + size)
            self.scratch.notes.put("coming_group", select(is_last, next_group, self.group.number))
            self.scratch.notes.put("coming_start", coming)
            self.scratch.notes.put("coming_stop", minimum(coming + size, self.job.keys))
            self._attend_tile(strips, maximum(tile, start), minimum(tile + size, stop))

    def _describe_strips(self, first_row: Value, stop_row: Value) -> tuple[Value, Value, Value]:
        """Returns the number of strips, and the range of keys that they see."""
        spec = self.spec
        strips = (stop_row - first_row + (spec.strip_rows - 1)) // spec.strip_rows
        start, stop = Variable(MAX_LENGTH), Variable(0)
        with loop(0, strips) as number:
            strip, row = self.scratch.strip(number), first_row + number * spec.strip_rows
            self._call(
                "describe_strip",
                lambda task, strip, *rows: describe_strip(spec, task.group, strip, *rows),
                strip,
                row,
                minimum(stop_row - row, spec.strip_rows),
            )
            summary = strip.rows.summary
            start.set(minimum(start.value, summary.any_start))
            stop.set(maximum(stop.value, summary.any_stop))
            with when(summary.any_start >= summary.any_stop):
                self._call_on_strip(open_strip, strip)
                self._call_on_strip(close_strip, strip)
        return strips, start.value, stop.value

    def _attend_tile(self, strips: Value, tile_start: Value, tile_stop: Value) -> None:
        """A strip opens at its first tile and closes at its last, between others' arithmetic."""
        packed, notes = Variable(0), self.scratch.notes
        with loop(0, strips) as number:
            strip = self.scratch.strip(number)
            start, stop = strip.rows.visible_part(tile_start, tile_stop)
            with when(start < stop):
                following = self.scratch.strip(minimum(number + 1, strips - 1))
                opens = following.rows.summary.any_start >= tile_start
                closes = stop.equals(strip.rows.summary.any_stop)
                notes.put("strip_to_open", select(opens, following.address, 0))
                notes.put("strip_to_close", select(closes, strip.address, 0))
                with when(start.equals(strip.rows.summary.any_start)):
                    self._call_on_strip(open_strip, strip)
                with when(self._mask_shows_keys(strip, start, stop)):
                    with when(packed.value.equals(0)):
                        self._pack_tile(strip, tile_start, tile_stop)
                        packed.set(1)
                    self._attend_strip(strip, start - tile_start, start, stop)
                with when(closes):
                    self._call_on_strip(close_strip, strip)

    def _pack_tile(self, strip: Strip, start: Value, stop: Value) -> None:
        self._call(
            "pack_tile",
            lambda task, _, *keys: panels.pack_tile(task.group, task.scratch, *keys),
            strip,
            start,
            stop,
        )

    def _call_on_strip(self, step: Callable[..., None], strip: Strip) -> None:
        self._call(step.__name__, lambda task, strip: step(self.spec, task.job, strip), strip)

    def _mask_shows_keys(self, strip: Strip, start: Value, stop: Value) -> Value:
        shows = Variable(1)
        if self.spec.mask:
            with when(strip.rows.summary.irregular.differs(0)):
                self._call(
                    "read_mask",
                    lambda task, *part: masking.read_mask(task.job, task.scratch, *part),
                    strip,
                    start,
                    stop,
                )
                shows.set(self.scratch.notes.mask_shows_keys)
        return shows.value.differs(0)

    def _attend_strip(self, strip: Strip, panel_row: Value, start: Value, stop: Value) -> None:
        count = stop - start
        self._call_at_width(arithmetic.multiply_keys, strip, panel_row, count)
        if self.spec.mask:
            with when(strip.rows.summary.irregular.differs(0)):
                self._call(
                    "add_mask",
                    lambda task, *part: masking.add_mask(task.scratch, *part),
                    strip,
                    count,
                )
        masking.hide_outside_ranges(self.scratch, strip, start, stop)
        with when(self.scratch.notes.values_not_finite.differs(0)):
            panels.add_lost_values(self.group, self.scratch, strip, start, stop)
        self._call_at_width(arithmetic.weigh_scores, strip, count)
        self._call_at_width(arithmetic.multiply_values, strip, panel_row, count)

    def _call_at_width(self, step: Callable[..., None], strip: Strip, *arguments: Index) -> None:
        for width in range(1, self.spec.strip_vectors + 1):

            def at_width(task: _Task, *rest: Value, width: int = width) -> None:
                step(width, task.job, task.scratch, *rest)

            with when(strip.width.get(0).equals(width)):
                self._call(f"{step.__name__}_{width}", at_width, strip, *arguments)

    def _call(self, name: str, step: Callable[..., None], strip: Strip, *arguments: Index) -> None:
        """Runs `step(task, strip, *arguments)` as a subroutine."""

        def body(job: Value, scratch: Value, group: Value, strip: Value, *rest: Value) -> None:
            step(_Task(self.layout, job, scratch, group), Strip(self.layout, strip), *rest)

        state = (self.job.address, self.scratch.address, self.group.number, strip.address)
        subroutine(name, body, *state, *arguments)
