"""The prefill kernel's entry point."""

from __future__ import annotations

from dataclasses import dataclass

from anyattn._backends.cpu.abi import MAX_LENGTH, Task, define_kernel
from anyattn._backends.cpu.addressing import HeadGroup
from anyattn._backends.cpu.prefill import splits
from anyattn._backends.cpu.prefill.block import Block
from anyattn._backends.cpu.prefill.layout import Layout, PrefillSpec, Strip
from anyattn._backends.cpu.prefill.lookahead import NextTask
from anyattn._backends.cpu.prefill.steps import Steps
from anyattn._jit.flow import loop, when
from anyattn._jit.ir import Value, maximum, minimum, select


@dataclass(frozen=True)
class PrefillProgram:
    """A unit of work is `unit_rows` rows of one group of heads, over one split of the keys."""

    spec: PrefillSpec

    def emit(self) -> None:
        define_kernel(self._run, self._merge)

    def _run(self, task: Task) -> None:
        steps = _SplitSteps(Layout(self.spec), task.job, task.scratch, task.group)
        split, stop_unit, keys = self._locate(steps.group, task.first_unit)
        block = Block(steps, stop_unit - task.unit_count, stop_unit)
        coming = HeadGroup(self.spec, steps.group.job, task.next_group)
        _, next_stop, next_keys = self._locate(coming, task.next_unit)
        next_row = maximum(next_stop - task.unit_count, 0) * coming.recipe.unit_rows
        block.attend(NextTask(task.next_group, next_row, next_keys[0]), keys)
        with when(steps.is_split), loop(0, block.strips) as number:
            steps.call(splits.hand_in, steps.scratch.strip(number), task.partials, split)

    def _locate(self, group: HeadGroup, unit: Value) -> tuple[Value, Value, tuple[Value, Value]]:
        """A unit's split, the block of rows after its own, and its keys. Last rows come first."""
        sequence, size = group.sequence, self.spec.split_keys
        split = unit // sequence.row_units
        start = (sequence.first_split + split) * size
        keys = (start, select(sequence.splits > 1, start + size, MAX_LENGTH))
        return split, (split + 1) * sequence.row_units - unit, keys

    def _merge(self, job: Value, scratch: Value, group: Value, partials: Value) -> None:
        steps = Steps(Layout(self.spec), job, scratch, group)
        strip, rows, size = steps.scratch.strip(0), steps.group.rows, steps.group.recipe.unit_rows
        with loop(0, rows, size) as first:
            stop = minimum(first + size, rows)
            with loop(first, stop, self.spec.strip_rows) as row:
                steps.describe(strip, row, minimum(stop - row, self.spec.strip_rows))
                steps.call(splits.merge_strip, strip, partials)
                steps.close(strip)


class _SplitSteps(Steps):
    """A strip closes only once it holds all its splits."""

    @property
    def is_split(self) -> Value:
        return self.group.sequence.splits > 1

    def close(self, strip: Strip) -> None:
        with when(~self.is_split):
            super().close(strip)

    def close_blind(self, strip: Strip) -> None:
        with when(~self.is_split):
            super().close_blind(strip)
