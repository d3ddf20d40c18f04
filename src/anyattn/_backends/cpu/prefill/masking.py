"""Hides scores in a strip's tile. Row 0 of the scores is key `start`."""

from __future__ import annotations

from functools import partial

from anyattn._backends.cpu.addressing import HeadGroup
from anyattn._backends.cpu.prefill.layout import Scratch, Strip
from anyattn._backends.cpu.rows import within_range
from anyattn._backends.cpu.tensors import masked, widen_masks
from anyattn._jit.flow import Variable, loop
from anyattn._jit.ir import I1, I32, I64, Value, clamp, constant
from anyattn._jit.vectors import any_lane, transpose


def hide_outside_ranges(scratch: Scratch, strip: Strip, start: Value, stop: Value) -> None:
    """Touches only the keys at either end that some row does not see."""
    lanes, rows = scratch.layout.spec.lanes, strip.rows
    shared_start = clamp(rows.summary.all_start, start, stop)
    shared_stop = clamp(rows.summary.all_stop, shared_start, stop)
    with loop(0, strip.extent.width) as vector:
        starts, stops = (ends.get(vector * lanes, lanes) for ends in (rows.starts, rows.stops))
        for edge in ((start, shared_start), (shared_stop, stop)):
            with loop(*edge) as key:
                scores = scratch.scores.get(key - start, vector)
                scores = within_range(scores, key.to(I32), starts, stops)
                scratch.scores.put(key - start, vector, scores)


def read_masks(group: HeadGroup, scratch: Scratch, strip: Strip, start: Value, stop: Value) -> None:
    """Widens the strip's part of the masks, and notes whether they leave any key visible."""
    spec = scratch.layout.spec
    shows = Variable(constant(I1.vector(spec.lanes), 0))
    with loop(0, strip.extent.width * spec.lanes) as slot:
        addends = scratch.addends.from_row(slot).from_column(-start).buffer
        widen_masks(
            spec, group.job, partial(strip.rows.address, slot=slot), (start, stop), addends, shows
        )
    scratch.notes.put("mask_shows_keys", any_lane(shows.value).to(I64))


def add_masks(group: HeadGroup, scratch: Scratch, strip: Strip, count: Value) -> None:
    lanes = scratch.layout.spec.lanes
    with loop(0, strip.extent.width) as vector, loop(0, count, lanes) as first:
        addends = scratch.addends.from_row(vector * lanes).from_column(first)
        scores = scratch.scores.from_row(first).from_column(vector)
        for at, addend in enumerate(transpose([addends.get(at, 0, lanes) for at in range(lanes)])):
            scores.put(at, 0, masked(scores.get(at, 0), addend))
