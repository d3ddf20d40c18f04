"""The three hot loops, for a strip that is `width` vectors wide and a tile of `count` keys."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from anyattn._backends.cpu.addressing import HeadGroup
from anyattn._backends.cpu.matmul import RegisterTile, Scalars
from anyattn._backends.cpu.prefill.layout import PrefillSpec, Scratch, Strip
from anyattn._backends.cpu.prefill.lookahead import ComingRows, fetch_strip_rows
from anyattn._backends.cpu.softmax import Softmax
from anyattn._jit.flow import Variable, in_runs, loop
from anyattn._jit.ir import Index, Value, constant, fma, maximum, minimum, select
from anyattn._jit.memory import Grid, load


def multiply_keys(
    width: int, group: HeadGroup, scratch: Scratch, strip: Strip, first: Value, count: Value
) -> None:
    """scores = K Q^T, from key `first` if K is read in place, or else that row of its panel."""
    spec, fetch = scratch.layout.spec, ComingRows(group.job, scratch, "k").fetch_at

    def keys(key: Value) -> Scalars:
        if not spec.keys_in_place:
            return scratch.keys.from_row(first + key)
        rows, height = group.key_rows("k"), spec.tile_rows_at(width)
        return _Rows([rows.at(first + minimum(key + at, count - 1)) for at in range(height)], spec)

    scale = Softmax(spec).query_scale(group.job) if spec.in_pairs else None
    shape = (count, spec.key_words)
    dot_rows(spec, width, shape, keys, strip.queries, scratch.scores, fetch, scale)


class _Rows(NamedTuple):
    addresses: list[Value]
    spec: PrefillSpec

    def get(self, row: Index, column: Index) -> Value:
        assert isinstance(row, int)
        return load(self.spec.scalar, self.addresses[row] + column * self.spec.scalar.size)


def dot_rows(
    spec: PrefillSpec,
    width: int,
    shape: tuple[Value, int],
    from_row: Callable[[Value], Scalars],
    columns: Grid,
    result: Grid,
    meanwhile: Callable[[Value], None] | None = None,
    scale: Value | None = None,
) -> None:
    """result = left x columns, for a left side of that `shape`."""
    rows = spec.tile_rows_at(width)
    with loop(0, shape[0], rows) as key:
        tile = RegisterTile(spec.vector, rows, width, in_pairs=spec.in_pairs)
        tile.add_products(
            shape[1], from_row(key), columns, transpose_left=False, meanwhile=meanwhile
        )
        for row, vector, total in tile.cells():
            result.from_row(key).put(row, vector, total if scale is None else total * scale)


def weigh_scores(
    width: int, group: HeadGroup, scratch: Scratch, strip: Strip, count: Value
) -> None:
    """Turns the scores into weights, and updates the strip's peak, total and correction."""
    spec, scores = scratch.layout.spec, scratch.scores
    softmax = Softmax(spec)
    peaks = [Variable(strip.peak.get(vector)) for vector in range(width)]

    def raise_peaks(key: Value, keys: int) -> None:
        for vector, peak in enumerate(peaks):
            level = [scores.from_row(key).get(at, vector) for at in range(keys)]
            while len(level) > 1:
                level = [maximum(a, b) for a, b in zip(level[::2], level[1::2], strict=True)]
            # A NaN can hide its neighbours from the peak, but its row is NaN anyway.
            peak.set(maximum(level[0], peak.value))

    in_runs(0, count, 4, raise_peaks)
    totals = [Variable(constant(spec.vector, 0)) for _ in range(width)]

    def weigh(key: Value, keys: int) -> None:
        cells = [(at, vector) for at in range(keys) for vector in range(width)]
        here = scores.from_row(key)
        weights = softmax.weights(
            [here.get(*cell) for cell in cells], [peaks[vector].value for _, vector in cells]
        )
        for (at, vector), weight in zip(cells, weights, strict=True):
            here.put(at, vector, weight)
            totals[vector].set(totals[vector].value + weight)

    # An exponential is one long chain; it takes six or more at once to fill the pipelines.
    in_runs(0, count, {1: 8, 2: 4}.get(width, 2), weigh)
    for vector, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
        correction = softmax.weight(strip.peak.get(vector), peak.value)
        # Before a row's first key its output holds nothing but infinite values, which must stay.
        strip.correction.put(vector, select(strip.total.get(vector).equals(0), 1, correction))
        strip.peak.put(vector, peak.value)
        strip.total.put(vector, fma(strip.total.get(vector), correction, total.value))


def multiply_values(
    width: int, group: HeadGroup, scratch: Scratch, strip: Strip, first: Value, count: Value
) -> None:
    """output = output * correction + V^T weights, from row `first` of the value panel."""
    spec = scratch.layout.spec
    rows = spec.tile_rows_at(width)
    fetch = ComingRows(group.job, scratch, "v").fetch_at
    with loop(0, spec.value_size, rows) as column:
        fetch_strip_rows(group.job, scratch, column // rows, -(-spec.value_size // rows))
        values = scratch.values.from_row(first).from_column(column)
        output = strip.output.from_row(column)
        tile = RegisterTile(spec.vector, rows, width, in_pairs=spec.in_pairs)
        tile.add_products(count, values, scratch.scores, transpose_left=True, meanwhile=fetch)
        corrections = [strip.correction.get(vector) for vector in range(width)]
        for row, vector, total in tile.cells():
            output.put(row, vector, fma(output.get(row, vector), corrections[vector], total))
