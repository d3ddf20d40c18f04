"""Hides scores in a strip's tile. Row 0 of the scores is key `start`."""

from __future__ import annotations

import math

from anyattn.backends.cpu.prefill.layout import Scratch, Strip
from anyattn.backends.cpu.rows import within_range
from anyattn.backends.cpu.tensors import MaskColumns, masked
from anyattn.codegen.flow import Variable, in_runs, loop
from anyattn.codegen.ir import I1, I32, I64, Value, clamp, constant
from anyattn.codegen.memory import Fields
from anyattn.codegen.vectors import any_lane, transpose


def hide_outside_ranges(scratch: Scratch, strip: Strip, start: Value, stop: Value) -> None:
    """Touches only the keys at either end that some row does not see."""
    lanes, rows = scratch.layout.spec.lanes, strip.rows
    shared_start = clamp(rows.summary.all_start, start, stop)
    shared_stop = clamp(rows.summary.all_stop, shared_start, stop)
    with loop(0, strip.width.get(0)) as vector:
        starts, stops = (ends.get(vector * lanes, lanes) for ends in (rows.starts, rows.stops))
        for edge in ((start, shared_start), (shared_stop, stop)):
            with loop(*edge) as key:
                scores = scratch.scores.get(key - start, vector)
                scores = within_range(scores, key.to(I32), starts, stops)
                scratch.scores.put(key - start, vector, scores)


def read_mask(job: Fields, scratch: Scratch, strip: Strip, start: Value, stop: Value) -> None:
    """Widens the strip's part of the mask, and notes whether it leaves any key visible."""
    spec = scratch.layout.spec
    assert spec.mask
    mask = MaskColumns(job, "mask", spec.mask)
    shows = Variable(constant(I1.vector(spec.lanes), 0))
    with loop(0, strip.width.get(0) * spec.lanes) as slot:
        row = strip.rows.address("mask", slot)

        def widen(key: Value, count: int) -> None:
            addends = mask.addends(row, key, count, spec.scalar)
            shows.set(shows.value | addends.differs(-math.inf))
            scratch.addends.put(slot, key - start, addends)

        in_runs(start, stop, spec.lanes, widen)
    scratch.notes.put("mask_shows_keys", any_lane(shows.value).to(I64))


def add_mask(scratch: Scratch, strip: Strip, count: Value) -> None:
    lanes = scratch.layout.spec.lanes
    with loop(0, strip.width.get(0)) as vector, loop(0, count, lanes) as first:
        addends = scratch.addends.from_row(vector * lanes).from_column(first)
        scores = scratch.scores.from_row(first).from_column(vector)
        for at, addend in enumerate(transpose([addends.get(at, 0, lanes) for at in range(lanes)])):
            scores.put(at, 0, masked(scores.get(at, 0), addend))
