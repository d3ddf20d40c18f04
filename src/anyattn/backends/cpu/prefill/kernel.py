"""The prefill kernel's loops over tasks, key tiles and strips."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from anyattn.backends.cpu.addressing import HeadGroup
from anyattn.backends.cpu.arguments import attention_job
from anyattn.backends.cpu.prefill import arithmetic, masking, panels
from anyattn.backends.cpu.prefill.layout import Layout, PrefillSpec, Scratch, Strip
from anyattn.backends.cpu.prefill.strips import close_strip, open_strip
from anyattn.backends.cpu.rows import MAX_LENGTH
from anyattn.codegen.flow import Variable, loop, subroutine, when
from anyattn.codegen.ir import Index, Value, maximum, minimum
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
            task.attend(
                (end - count) * job.unit_size, minimum(end * job.unit_size, task.group.rows)
            )


class _Task:
    def __init__(self, layout: Layout, job: Value, scratch: Value, group: Value) -> None:
        self.layout, self.spec = layout, layout.spec
        self.job = attention_job(job)
        self.scratch = Scratch(layout, scratch)
        self.group = HeadGroup(self.job, group)

    def attend(self, first_row: Value, stop_row: Value) -> None:
        """Attends a block of rows to every key tile that it can see."""
        spec = self.spec
        strips = (stop_row - first_row + (spec.strip_rows - 1)) // spec.strip_rows
        start, stop = Variable(MAX_LENGTH), Variable(0)
        with loop(0, strips) as number:
            strip, row = self.scratch.strip(number), first_row + number * spec.strip_rows
            self._call(
                "open_strip",
                lambda task, strip, *rows: open_strip(spec, task.group, strip, *rows),
                strip,
                row,
                minimum(stop_row - row, spec.strip_rows),
            )
            start.set(minimum(start.value, strip.rows.summary.any_start))
            stop.set(maximum(stop.value, strip.rows.summary.any_stop))
        # Tiles lie at fixed keys, whatever the block.
        with loop(start.value - start.value % spec.block_kv, stop.value, spec.block_kv) as tile:
            with when(still_wanted(self.job)):
                tile_stop = minimum(tile + spec.block_kv, stop.value)
                self._attend_tile(strips, maximum(tile, start.value), tile_stop)
        with loop(0, strips) as number:
            self._call(
                "close_strip",
                lambda task, strip: close_strip(spec, task.job, strip),
                self.scratch.strip(number),
            )

    def _attend_tile(self, strips: Value, tile_start: Value, tile_stop: Value) -> None:
        packed = Variable(0)
        with loop(0, strips) as number:
            strip = self.scratch.strip(number)
            start, stop = strip.rows.visible_part(tile_start, tile_stop)
            with when(start < stop), when(self._mask_shows_keys(strip, start, stop)):
                with when(packed.value.equals(0)):
                    self._call(
                        "pack_tile",
                        lambda task, _, *keys: panels.pack_tile(task.group, task.scratch, *keys),
                        strip,
                        tile_start,
                        tile_stop,
                    )
                    packed.set(1)
                self._attend_strip(strip, start - tile_start, start, stop)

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
                shows.set(self.scratch.mask_shows_keys.get(0))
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
        with when(self.scratch.values_not_finite.get(0).differs(0)):
            panels.add_lost_values(self.group, self.scratch, strip, start, stop)
        self._call_at_width(arithmetic.weigh_scores, strip, count)
        self._call_at_width(arithmetic.multiply_values, strip, panel_row, count)

    def _call_at_width(self, step: Callable[..., None], strip: Strip, *arguments: Index) -> None:
        for width in range(1, self.spec.strip_vectors + 1):

            def at_width(task: _Task, *rest: Value, width: int = width) -> None:
                step(width, task.scratch, *rest)

            with when(strip.width.get(0).equals(width)):
                self._call(f"{step.__name__}_{width}", at_width, strip, *arguments)

    def _call(self, name: str, step: Callable[..., None], strip: Strip, *arguments: Index) -> None:
        """Runs `step(task, strip, *arguments)` as a subroutine."""

        def body(job: Value, scratch: Value, group: Value, strip: Value, *rest: Value) -> None:
            step(_Task(self.layout, job, scratch, group), Strip(self.layout, strip), *rest)

        state = (self.job.address, self.scratch.address, self.group.number, strip.address)
        subroutine(name, body, *state, *arguments)
