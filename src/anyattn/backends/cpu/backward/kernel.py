"""The backward kernel's entry point, its steps, and the order in which tasks add to shared sums."""

from __future__ import annotations

from dataclasses import dataclass

from anyattn.backends.cpu.addressing import HeadGroup, Segment, segment_of
from anyattn.backends.cpu.arguments import attention_job
from anyattn.backends.cpu.backward import arithmetic, strips, tiles
from anyattn.backends.cpu.backward.layout import BackwardSpec, Layout, StripGradients, TileGradients
from anyattn.backends.cpu.prefill import functions
from anyattn.backends.cpu.prefill.block import Block
from anyattn.backends.cpu.prefill.layout import Scratch, Strip
from anyattn.backends.cpu.prefill.lookahead import NextTask
from anyattn.backends.cpu.prefill.steps import Steps
from anyattn.codegen.flow import Variable, loop, when
from anyattn.codegen.ir import I64, Index, Value, maximum, select
from anyattn.codegen.memory import Atomic, Fields
from anyattn.runtime.waiting import wait_while
from anyattn.runtime.worker import define_worker, still_wanted, units_in_order

_FINISHED = 1 << 40


@dataclass(frozen=True)
class BackwardProgram:
    """A unit of work is `unit_size` rows of one group of heads."""

    spec: BackwardSpec

    def emit(self) -> None:
        define_worker(self._work)

    def _work(self, address: Value, scratch: Value) -> None:
        job, oldest = attention_job(address), Variable(0)
        with units_in_order(job) as unit:
            segment = segment_of(self.spec, job, unit)
            turns = _Turns(job, unit, segment, oldest)
            steps = _BackwardSteps(Layout(self.spec), address, scratch, segment.group, turns)
            Block(steps, segment.stop - unit - 1, segment.stop - unit).attend(
                NextTask(segment.group)
            )
            turns.pass_keys_below(_FINISHED)


class _Turns:
    """Shared memory holds, for each unit, the key below which it will add nothing more.

    A task waits only for earlier ones, which have all started, so none can wait for ever.
    """

    def __init__(self, job: Fields, unit: Value, segment: Segment, oldest: Variable) -> None:
        self._job, self._unit = job, unit
        self._oldest = oldest
        """No rival before this one is still running."""
        first_rival = select(job.units_share_gradients.differs(0), 0, segment.start)
        oldest.set(maximum(oldest.value, first_rival))

    def pass_keys_below(self, key: Index) -> None:
        self._progress(self._unit).exchange(key)

    def wait_for_keys_below(self, key: Value) -> None:
        with loop(self._oldest.value, self._unit) as rival:
            progress = self._progress(rival)
            wait_while(lambda: (progress.get() < key) & still_wanted(self._job), self._job)
            with when(rival.equals(self._oldest.value) & progress.get().equals(_FINISHED)):
                self._oldest.set(rival + 1)

    def _progress(self, unit: Value) -> Atomic:
        return Atomic(self._job.shared + unit * I64.size)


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
        self._call(strips.open_gradients, strip)

    def close(self, strip: Strip) -> None:
        self._call(strips.store_query_gradients, strip)

    def pack_tile(self, strip: Strip, start: Value, stop: Value) -> None:
        self._call(tiles.start_tile, strip, start, stop)

    def attend(
        self, strip: Strip, panel_row: Value, start: Value, stop: Value, shown_from: Value
    ) -> None:
        count, held = stop - start, StripGradients(self._layout, strip).held
        self._score(strip, panel_row, start, stop, shown_from)
        self._call_at_width(arithmetic.multiply_upstream, strip, panel_row, count)
        self._call(arithmetic.differentiate_scores, strip, start, count)
        self._call(arithmetic.multiply_for_values, strip, panel_row, count)
        self._call(arithmetic.multiply_for_keys, strip, panel_row, count)
        self._call_at_width(arithmetic.multiply_for_queries, strip, panel_row, count)
        held.put("start", start)
        held.put("stop", stop)

    def end_tile(self, strip_count: Value, start: Value, stop: Value) -> None:
        self._turns.wait_for_keys_below(stop)
        self._call(tiles.add_key_sums, self.scratch.strip(0), start, stop)
        if self._layout.spec.grad_masks:
            with loop(0, strip_count) as number:
                strip = self.scratch.strip(number)
                held = StripGradients(self._layout, strip).held
                with when(held.stop > 0):
                    self._call(tiles.add_mask_gradients, strip)
                    held.put("stop", 0)
        self._turns.pass_keys_below(stop)

    def _modify_scores(self, name: str, strip: Strip, start: Value, stop: Value) -> None:
        def modify(
            group: HeadGroup, scratch: Scratch, strip: Strip, start: Value, stop: Value
        ) -> None:
            slopes = TileGradients(scratch).slopes[name]
            functions.modify_scores(name, group, scratch, strip, start, stop, slopes)

        self._call(modify, strip, start, stop, name=name)
