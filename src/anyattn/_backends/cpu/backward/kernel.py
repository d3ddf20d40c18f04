"""The backward kernel's entry point, its steps, and the order in which tasks add to shared sums."""

from __future__ import annotations

from dataclasses import dataclass

from anyattn._backends.cpu.abi import Task, attention_job, define_kernel
from anyattn._backends.cpu.addressing import HeadGroup
from anyattn._backends.cpu.backward import arithmetic, strips, tiles
from anyattn._backends.cpu.backward.layout import (
    BackwardSpec,
    Layout,
    StripGradients,
    TileGradients,
)
from anyattn._backends.cpu.prefill import functions
from anyattn._backends.cpu.prefill.block import Block
from anyattn._backends.cpu.prefill.layout import Scratch, Strip
from anyattn._backends.cpu.prefill.lookahead import NextTask
from anyattn._backends.cpu.prefill.steps import Steps
from anyattn._jit.flow import loop, repeat, when
from anyattn._jit.ir import I64, Index, Value, maximum, select
from anyattn._jit.memory import Atomic, Fields
from anyattn._jit.runtime.waiting import wait_while
from anyattn._jit.runtime.worker import still_wanted

_FINISHED = 1 << 40


@dataclass(frozen=True)
class BackwardProgram:
    """A unit of work is `unit_rows` rows of one group of heads."""

    spec: BackwardSpec

    def emit(self) -> None:
        define_kernel(self._run)

    def _run(self, task: Task) -> None:
        turns = _Turns(attention_job(task.job), task.segment_start, task.first_unit)
        steps = _BackwardSteps(Layout(self.spec), task.job, task.scratch, task.group, turns)
        stop_unit = steps.group.sequence.row_units - task.first_unit
        Block(steps, stop_unit - 1, stop_unit).attend(NextTask(task.group))
        turns.finish()


class _Turns:
    """The job's `progress` holds, for each unit, the key below which it will add nothing more.

    A task waits only for earlier ones, which have all started, so none can wait for ever.
    """

    def __init__(self, job: Fields, segment_start: Value, within_segment: Value) -> None:
        self._job, self._unit = job, segment_start + within_segment
        self._first_rival = select(job.units_share_gradients.differs(0), 0, segment_start)
        self._finished_below = job.atomic("finished_units")

    def pass_keys_below(self, key: Index) -> None:
        self._progress(self._unit).exchange(key)

    def wait_for_keys_below(self, key: Value) -> None:
        with loop(maximum(self._first_rival, self._finished_below.get()), self._unit) as rival:
            progress = self._progress(rival)
            wait_while(lambda: (progress.get() < key) & still_wanted(self._job), self._job)

    def finish(self) -> None:
        self.pass_keys_below(_FINISHED)
        with repeat() as advancing:
            oldest = self._finished_below.get()
            advancing.only_while(self._progress(oldest).get().equals(_FINISHED))
            self._finished_below.replace(oldest, oldest + 1)

    def _progress(self, unit: Value) -> Atomic:
        return Atomic(self._job.progress + unit * I64.size)


class _BackwardSteps(Steps):
    def __init__(
        self, layout: Layout, job: Value, scratch: Value, group: Value, turns: _Turns
    ) -> None:
        super().__init__(layout, job, scratch, group)
        self._layout, self._turns = layout, turns

    def describe(self, strip: Strip, first_row: Value, count: Value) -> None:
        super().describe(strip, first_row, count)
        StripGradients(self._layout, strip).held.put("stop", 0)

    def begin_block(self, first_key: Value) -> None:
        self._turns.pass_keys_below(first_key)

    def open(self, strip: Strip) -> None:
        super().open(strip)
        self.call(strips.open_gradients, strip)

    def close(self, strip: Strip) -> None:
        self.call(strips.store_query_gradients, strip)

    def pack_tile(self, strip: Strip, start: Value, stop: Value) -> None:
        self.call(tiles.start_tile, strip, start, stop)

    def attend(
        self, strip: Strip, panel_row: Value, start: Value, stop: Value, shown_from: Value
    ) -> None:
        count, held = stop - start, StripGradients(self._layout, strip).held
        self._score(strip, panel_row, start, stop, shown_from)
        self._call_at_width(arithmetic.multiply_upstream, strip, panel_row, count)
        self.call(arithmetic.differentiate_scores, strip, start, count)
        self.call(arithmetic.multiply_for_values, strip, panel_row, count)
        self.call(arithmetic.multiply_for_keys, strip, panel_row, count)
        self._call_at_width(arithmetic.multiply_for_queries, strip, panel_row, count)
        held.put("start", start)
        held.put("stop", stop)

    def end_tile(self, strip_count: Value, start: Value, stop: Value) -> None:
        self._turns.wait_for_keys_below(stop)
        self.call(tiles.add_key_sums, self.scratch.strip(0), start, stop)
        if self._layout.spec.grad_masks:
            with loop(0, strip_count) as number:
                strip = self.scratch.strip(number)
                held = StripGradients(self._layout, strip).held
                with when(held.stop > 0):
                    self.call(tiles.add_mask_gradients, strip)
                    held.put("stop", 0)
        self._turns.pass_keys_below(stop)

    def _modify_scores(self, name: str, strip: Strip, start: Value, stop: Value) -> None:
        def modify(
            group: HeadGroup, scratch: Scratch, strip: Strip, start: Value, stop: Value
        ) -> None:
            slopes = TileGradients(scratch).slopes[name]
            functions.modify_scores(name, group, scratch, strip, start, stop, slopes)

        self.call(modify, strip, start, stop, name=name)
