"""One strip's final scores against one tile of keys, in prefill and backward.

Row 0 of the scores is the first key that the strip sees.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

from anyattn._backends.cpu.abi import DROPOUT
from anyattn._backends.cpu.block_mask import box_of_rows, classify, steps_of
from anyattn._backends.cpu.expressions import Evaluation, evaluating
from anyattn._backends.cpu.masking import masked, widen_masks, within_range
from anyattn._backends.cpu.outlining import outlined
from anyattn._backends.cpu.products import dot_rows
from anyattn._backends.cpu.register_tiles import Scalars
from anyattn._backends.cpu.rows import KeyRange
from anyattn._backends.cpu.softmax import score_scale
from anyattn._backends.cpu.strips import Strip, trimmed
from anyattn._expr.derive import derive
from anyattn._expr.nodes import Expression
from anyattn._jit.flow import Variable, in_runs, loop, when
from anyattn._jit.ir import I1, I32, Index, Type, Value, clamp, constant, minimum, select, splat
from anyattn._jit.memory import load
from anyattn._jit.vectors import any_lane, transpose
from anyattn._problem.dropout import score_hash

_MOST_NODES_UNROLLED = 32


class Shown(NamedTuple):
    """The keys `[start, stop)` of a tile that a strip has to score."""

    start: Value
    stop: Value
    panel_row: Value
    mask_row: Value
    """The row of `tile.shown` for `start`, or -1 if `mask_mod` hides nothing here."""

    @property
    def size(self) -> Value:
        return self.stop - self.start


@contextmanager
def unless_hidden(
    strip: Strip, tile_keys: KeyRange, seen: KeyRange, *, at_once: bool = False
) -> Iterator[Shown]:
    """Runs the body for each step of `seen` that shows any key, or `at_once` for them all."""
    with nullcontext(seen) if at_once else steps_of(strip.group, seen) as step:
        with _narrowed(strip, tile_keys, step) as shown:
            yield shown


@contextmanager
def _narrowed(strip: Strip, tile_keys: KeyRange, seen: KeyRange) -> Iterator[Shown]:
    """Narrows `seen` by `mask_mod`, and skips the body if that or the masks leave no key."""
    spec = strip.spec
    start, stop, mask_row = Variable(seen.start), Variable(seen.stop), Variable(-1)
    if spec.mask_mod:
        verdict = classify(strip.group, strip.box, seen)
        stop.set(select(verdict.shows_any, seen.stop, seen.start))
        with when(verdict.shows_any & ~verdict.shows_all):
            _apply_mask_mod(strip, *seen)
            kept = trimmed(seen, 1, lambda key: _is_hidden(strip, key - seen.start))
            start.set(kept.start)
            stop.set(kept.stop)
            mask_row.set(kept.start - seen.start)
    shows = Variable(start.value < stop.value)
    if spec.masks:
        with when(shows.value & strip.rows.is_irregular):
            shows.set(_read_masks(strip, start.value, stop.value))
    with when(shows.value):
        yield Shown(start.value, stop.value, start.value - tile_keys.start, mask_row.value)


def compute_scores(strip: Strip, keys: Shown) -> None:
    """The final scores, with -inf for every hidden key."""
    spec, first = strip.spec, keys.start if strip.spec.keys_in_place else keys.panel_row
    strip.at_its_width(_multiply_keys, first, keys.size)
    if spec.adjustment:
        _modify_scores(strip, keys.start, keys.stop, name="adjustment")
    if spec.masks:
        with when(strip.rows.is_irregular):
            _add_masks(strip, keys.size)
    if spec.mask_mod:
        with when(keys.mask_row >= 0):
            _hide_unshown(strip, keys.mask_row, keys.size)
    _hide_outside_ranges(strip, keys.start, keys.stop)
    # After all hiding, so that an index out of range counts only at a visible key.
    if spec.score_mod:
        _modify_scores(strip, keys.start, keys.stop, name="score_mod")


@outlined
def _multiply_keys(strip: Strip, first: Value, count: Value, *, width: int) -> None:
    """scores = K Q^T, from key `first` if K is read in place, or else that row of its panel."""
    spec, tile = strip.spec, strip.tile
    fetch = tile.prefetcher.take_keys("k", spec.tile_rows_at(width))
    scale = score_scale(spec, tile.group.job)

    def keys_from(key: Value) -> Scalars:
        if not spec.keys_in_place:
            return tile.keys.from_row(first + key)
        rows, height = tile.group.key_rows("k"), spec.tile_rows_at(width)
        addresses = [rows.at(first + minimum(key + at, count - 1)) for at in range(height)]
        return _RowsInPlace(addresses, spec.scalar)

    def finish(sums: Value, key: Value, vector: int) -> Value:
        scores = spec.mma.scale_scores(sums, scale)
        return scores * tile.scales["k"].get(first + key) if "k" in tile.scales else scores

    shape = (count, spec.key_words)
    dot_rows(tile, width, shape, keys_from, strip.queries, tile.scores, finish, fetch)


class _RowsInPlace(NamedTuple):
    addresses: list[Value]
    scalar: Type

    def get(self, row: Index, column: Index) -> Value:
        assert isinstance(row, int)
        return load(self.scalar, self.addresses[row] + column * self.scalar.size)


# Masks


def _hide_outside_ranges(strip: Strip, start: Value, stop: Value) -> None:
    """Touches only the keys at either end that some row does not see."""
    lanes, rows, scores = strip.spec.lanes, strip.rows, strip.tile.scores
    shared_start = clamp(rows.summary.all_start, start, stop)
    shared_stop = clamp(rows.summary.all_stop, shared_start, stop)
    with loop(0, strip.width) as vector:
        ends = [it.get(vector * lanes, lanes) for it in (rows.starts, rows.stops)]
        for edge in ((start, shared_start), (shared_stop, stop)):
            with loop(*edge) as key:
                kept = within_range(scores.get(key - start, vector), key.to(I32), *ends)
                scores.put(key - start, vector, kept)


@outlined
def _read_masks(strip: Strip, start: Value, stop: Value) -> Value:
    """Widens the strip's part of the masks, and says whether they leave any key visible."""
    shows = Variable(constant(I1.vector(strip.spec.lanes), 0))
    with loop(0, strip.width * strip.spec.lanes) as slot:
        addends = strip.tile.addends.from_row(slot).from_column(-start).buffer
        row_of = partial(strip.rows.address, slot=slot)
        widen_masks(strip.spec, strip.group.job, row_of, (start, stop), addends, shows)
    return any_lane(shows.value)


@outlined
def _add_masks(strip: Strip, count: Value) -> None:
    lanes = strip.spec.lanes
    with loop(0, strip.width) as vector, loop(0, count, lanes) as first:
        addends = strip.tile.addends.from_row(vector * lanes).from_column(first)
        scores = strip.tile.scores.from_row(first).from_column(vector)
        for at, addend in enumerate(transpose([addends.get(at, 0, lanes) for at in range(lanes)])):
            scores.put(at, 0, masked(scores.get(at, 0), addend))


@outlined
def _apply_mask_mod(strip: Strip, start: Value, stop: Value) -> None:
    """Computes `mask_mod` into `tile.shown`."""
    spec, rows, lanes = strip.spec, strip.rows, strip.spec.lanes

    def as_flags(shown: Value) -> Value:
        return select(shown, constant(spec.vector.as_int, -1), 0)

    def decide(evaluation: Evaluation, vector: Value, key: Value, row: Value) -> None:
        starts, stops = (it.get(vector * lanes, lanes) for it in (rows.starts, rows.stops))
        in_range = (key.to(I32) >= starts) & (key.to(I32) < stops)
        shown = evaluation.given({"kv": key}).result(in_range) & in_range
        strip.tile.shown.put(row, vector, as_flags(shown))

    assert spec.mask_mod
    keys, first_row = KeyRange(start, stop), strip.extent.first_row
    # A table's blocks may be lower than the strip, and so settle each vector of rows.
    with loop(0, strip.width) as vector:
        stop_row = minimum(first_row + (vector + 1) * lanes, strip.extent.stop_row)
        box = box_of_rows(strip.group, first_row + vector * lanes, stop_row)
        verdict = classify(strip.group, box, keys)
        is_mixed = verdict.shows_any & ~verdict.shows_all
        with when(is_mixed):
            _over_scores(strip, "mask_mod", spec.mask_mod, keys, decide, (vector, vector + 1))
        with when(~is_mixed), loop(0, stop - start) as row:
            strip.tile.shown.put(row, vector, as_flags(verdict.shows_all))


def _is_hidden(strip: Strip, mask_row: Value) -> Value:
    seen = Variable(constant(strip.spec.vector.as_int, 0))
    with loop(0, strip.width) as vector:
        seen.set(seen.value | strip.tile.shown.get(mask_row, vector))
    return ~any_lane(seen.value < 0)


def _hide_unshown(strip: Strip, mask_row: Value, count: Value) -> None:
    with loop(0, strip.width) as vector:

        def hide(first: Value, keys: int) -> None:
            shown = strip.tile.shown.from_row(mask_row + first)
            scores = strip.tile.scores.from_row(first)
            for at in range(keys):
                kept = select(shown.get(at, vector) < 0, scores.get(at, vector), -math.inf)
                scores.put(at, vector, kept)

        in_runs(0, count, 4, hide)


# Functions of the scores, and dropout


@outlined
def _modify_scores(strip: Strip, start: Value, stop: Value, *, name: str) -> None:
    """Applies the adjustment or `score_mod`, and keeps its derivative if the tile wants it."""
    expression, slopes = getattr(strip.spec, name), strip.tile.slopes.get(name)

    def modify(evaluation: Evaluation, vector: Value, key: Value, row: Value) -> None:
        old = strip.tile.scores.get(row, vector)
        visible = old.differs(-math.inf) if name == "score_mod" else constant(I1, 1)
        evaluation = evaluation.given({"score": old, "kv": key})
        result = evaluation.result(visible)
        if name in strip.tile.inputs:
            strip.tile.inputs[name].put(row, vector, old)
        if slopes:
            slopes.put(row, vector, splat(result, strip.spec.lanes))
        strip.tile.scores.put(row, vector, select(visible, evaluation.step(expression.result), old))

    computed = derive(expression) if slopes else expression
    _over_scores(strip, name, computed, KeyRange(start, stop), modify)


def _over_scores(
    strip: Strip,
    name: str,
    expression: Expression,
    keys: KeyRange,
    body: Callable[[Evaluation, Value, Value, Value], None],
    vectors: tuple[Value, Value] | None = None,
) -> None:
    """Calls `body(evaluation, vector, key, row of scores)` with the leaves of the rows given."""
    group, lanes = strip.group, strip.spec.lanes
    is_short = sum(node.op != "wrap" for node in expression.nodes) <= _MOST_NODES_UNROLLED

    def run(evaluation: Evaluation, is_usual: bool) -> None:
        of_call = evaluation.given({"b": group.entry, "offset": group.offset})
        with loop(*vectors or (0, strip.width)) as vector:
            of_rows = of_call.given(strip.rows.leaves(vector * lanes, lanes))

            def over_keys(first: Value, count: int) -> None:
                for row in (first + at for at in range(count)):
                    body(of_rows, vector, keys.start + row, row)

            in_runs(0, keys.stop - keys.start, 4 if is_usual and is_short else 1, over_keys)

    evaluating(expression, group.job[name], strip.spec.vector, run)


def dropping(strip: Strip, vector: Value) -> Callable[[Value, Value], Value]:
    """A function of a key and numbers for one vector of rows, which zeroes the dropped ones."""
    if not strip.spec.dropout:
        return lambda key, numbers: numbers
    lanes, threshold = strip.spec.lanes, DROPOUT.at(strip.group.job.dropout).threshold.to(I32)
    low, high = (half.get(vector * lanes, lanes) for half in strip.rows.dropout_keys)
    return lambda key, numbers: select(score_hash(low, high, key.to(I32)) >= threshold, numbers, 0)


def with_dropout_gain(strip: Strip, factor: Value) -> Value:
    """The gain is applied to whole rows, not to each weight."""
    if not strip.spec.dropout:
        return factor
    return factor * DROPOUT.at(strip.group.job.dropout).gain.to(strip.spec.scalar)
