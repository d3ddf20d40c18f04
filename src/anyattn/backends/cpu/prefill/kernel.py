"""The prefill kernel's entry point."""

from __future__ import annotations

from dataclasses import dataclass

from anyattn.backends.cpu.arguments import attention_job
from anyattn.backends.cpu.prefill import splits
from anyattn.backends.cpu.prefill.block import Block
from anyattn.backends.cpu.prefill.layout import Layout, PrefillSpec, Strip
from anyattn.backends.cpu.prefill.lookahead import NextTask
from anyattn.backends.cpu.prefill.splits import Split
from anyattn.backends.cpu.prefill.steps import Steps
from anyattn.codegen.flow import loop, when
from anyattn.codegen.ir import Value, maximum, minimum
from anyattn.runtime.worker import claimed_units, define_worker


@dataclass(frozen=True)
class PrefillProgram:
    """A unit of work is `unit_size` rows of one group of heads, over one split of the keys."""

    spec: PrefillSpec

    def emit(self) -> None:
        define_worker(self._work)

    def _work(self, address: Value, scratch: Value) -> None:
        job = attention_job(address)

        def split(unit: Value) -> Split:
            return Split(self.spec, job, unit)

        with claimed_units(job, lambda unit: split(unit).units[1:]) as (first, count):
            own = split(first)
            lowest, beyond = own.in_reach()
            with when((own.number >= lowest) & (own.number < beyond)):
                coming = split(minimum(first + count, job.units - 1))
                (group, _, stop), is_split = own.units, beyond - lowest > 1
                steps = _SplitSteps(Layout(self.spec), address, scratch, group, is_split)
                block = Block(steps, stop - first - count, stop - first)
                next_row = maximum(coming.units.stop - first - 2 * count, 0) * job.unit_size
                block.attend(NextTask(coming.units.group, next_row, coming.keys[0]), own.keys)
                with when(is_split), loop(0, block.strips) as number:
                    steps.hand_in(steps.scratch.strip(number), first)


class _SplitSteps(Steps):
    """A strip closes only once it holds all its splits."""

    def __init__(
        self, layout: Layout, job: Value, scratch: Value, group: Value, is_split: Value
    ) -> None:
        super().__init__(layout, job, scratch, group)
        self._is_split = is_split

    def close(self, strip: Strip) -> None:
        with when(~self._is_split):
            super().close(strip)

    def close_blind(self, strip: Strip) -> None:
        with when(~self._is_split):
            super().close_blind(strip)

    def hand_in(self, strip: Strip, unit: Value) -> None:
        self._call(splits.hand_in, strip, unit)
        with when(self.scratch.notes.holds_all_splits.differs(0)):
            super().close(strip)
