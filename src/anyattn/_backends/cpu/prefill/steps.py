"""The steps that a strip goes through, each as a subroutine of the kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from anyattn._backends.cpu.abi import attention_job
from anyattn._backends.cpu.addressing import HeadGroup
from anyattn._backends.cpu.prefill import (
    arithmetic,
    dropout,
    functions,
    masking,
    pairs,
    panels,
    strips,
)
from anyattn._backends.cpu.prefill.layout import Layout, Scratch, Strip
from anyattn._jit.flow import subroutine, when
from anyattn._jit.ir import Value

Step = Callable[..., None]
"""Takes the head group, the scratch memory, a strip, and then its own arguments."""


class Steps:
    def __init__(self, layout: Layout, job: Value, scratch: Value, group: Value) -> None:
        self.spec = layout.spec
        self.scratch = Scratch(layout, scratch)
        self.group = HeadGroup(self.spec, attention_job(job), group)

    def attend(
        self, strip: Strip, panel_row: Value, start: Value, stop: Value, shown_from: Value
    ) -> None:
        """Adds the keys `[start, stop)`, which begin at `panel_row` of the packed tile."""
        count = stop - start
        self._score(strip, panel_row, start, stop, shown_from)
        with when(self.scratch.notes.values_not_finite.differs(0)):
            panels.add_lost_values(self.group, self.scratch, strip, start, stop)
        self._call_at_width(arithmetic.weigh_scores, strip, count)
        if self.spec.dropout:
            self.call(dropout.drop_weights, strip, start, count)
        if self.spec.in_pairs:
            self.call(pairs.pair_weights, strip, start, count)
            panel_row, count = pairs.between(start - panel_row, start), pairs.covering(start, stop)
        self._call_at_width(arithmetic.multiply_values, strip, panel_row, count)

    def begin_block(self, first_key: Value) -> None:
        """Before a block's first tile."""

    def end_tile(self, strip_count: Value, start: Value, stop: Value) -> None:
        """After the last strip of a tile that was packed."""

    def _score(
        self, strip: Strip, panel_row: Value, start: Value, stop: Value, shown_from: Value
    ) -> None:
        """The final scores, with -inf for every hidden key."""
        spec, count = self.spec, stop - start
        self._call_at_width(
            arithmetic.multiply_keys, strip, start if spec.keys_in_place else panel_row, count
        )
        if spec.adjustment:
            self._modify_scores("adjustment", strip, start, stop)
        if spec.masks:
            with when(strip.rows.summary.irregular.differs(0)):
                self.call(masking.add_masks, strip, count)
        if spec.mask_mod:
            with when(shown_from >= 0):
                functions.hide_unshown(self.scratch, strip, shown_from, count)
        masking.hide_outside_ranges(self.scratch, strip, start, stop)
        # After all hiding, so that an index out of range counts only at a visible key.
        if spec.score_mod:
            self._modify_scores("score_mod", strip, start, stop)

    def describe(self, strip: Strip, first_row: Value, count: Value) -> None:
        self.call(strips.describe_strip, strip, first_row, count)

    def open(self, strip: Strip) -> None:
        self.call(strips.open_strip, strip)

    def close(self, strip: Strip) -> None:
        self.call(strips.close_strip, strip)

    def close_blind(self, strip: Strip) -> None:
        """For a strip that sees no key."""
        self.open(strip)
        self.close(strip)

    def pack_tile(self, strip: Strip, start: Value, stop: Value) -> None:
        self.call((pairs if self.spec.in_pairs else panels).pack_tile, strip, start, stop)

    def read_masks(self, strip: Strip, start: Value, stop: Value) -> None:
        self.call(masking.read_masks, strip, start, stop)

    def find_shown_keys(self, strip: Strip, start: Value, stop: Value) -> None:
        self.call(functions.find_shown_keys, strip, start, stop)

    def _modify_scores(self, name: str, strip: Strip, start: Value, stop: Value) -> None:
        self.call(partial(functions.modify_scores, name), strip, start, stop, name=name)

    def _call_at_width(self, step: Step, strip: Strip, *arguments: Value) -> None:
        for width in range(1, self.spec.strip_vectors + 1):
            with when(strip.extent.width.equals(width)):
                self.call(partial(step, width), strip, *arguments, name=f"{step.__name__}_{width}")

    def call(self, step: Step, strip: Strip, *arguments: Value, name: str = "") -> None:
        layout = self.scratch.layout

        def body(job: Value, scratch: Value, group: Value, strip: Value, *rest: Value) -> None:
            inner = Steps(layout, job, scratch, group)
            step(inner.group, inner.scratch, Strip(layout, strip), *rest)

        state = (self.group.job.address, self.scratch.address, self.group.number, strip.address)
        subroutine(name or step.__name__, body, *state, *arguments)
