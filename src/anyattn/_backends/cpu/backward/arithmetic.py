"""The hot loops of a strip's gradients over a tile of `count` keys."""

from __future__ import annotations

import math

from anyattn._backends.cpu.addressing import HeadGroup
from anyattn._backends.cpu.backward.layout import BackwardSpec, StripGradients, TileGradients
from anyattn._backends.cpu.matmul import RegisterTile
from anyattn._backends.cpu.prefill.arithmetic import dot_rows
from anyattn._backends.cpu.prefill.dropout import keeping
from anyattn._backends.cpu.prefill.layout import Scratch, Strip
from anyattn._backends.cpu.softmax import Softmax
from anyattn._jit.flow import in_runs, loop
from anyattn._jit.ir import Value, select
from anyattn._jit.memory import Grid


def multiply_upstream(
    width: int, group: HeadGroup, scratch: Scratch, strip: Strip, first: Value, count: Value
) -> None:
    """The gradients of the weights: V upstream^T."""
    tile = TileGradients(scratch)
    upstream = StripGradients(tile.layout, strip).upstream
    shape = (count, tile.spec.value_size)
    dot_rows(
        tile.spec, width, shape, scratch.values.from_row(first).from_row, upstream, tile.scores
    )


def differentiate_scores(
    group: HeadGroup, scratch: Scratch, strip: Strip, start: Value, count: Value
) -> None:
    """Turns the scores into weights, and the weights' gradients into those of the products."""
    tile = TileGradients(scratch)
    spec, own = tile.spec, StripGradients(tile.layout, strip)
    with loop(0, strip.extent.width) as vector:
        peak, delta = strip.peak.get(vector), own.delta.get(vector)
        poison = own.poison.get(vector)
        keep = keeping(group, strip, vector)

        def differentiate(first: Value, keys: int) -> None:
            rows = [first + at for at in range(keys)]
            scores = [scratch.scores.get(row, vector) for row in rows]
            weights = Softmax(spec).weights(scores, [peak] * keys)
            for row, score, weight in zip(rows, scores, weights, strict=True):
                hidden, kept = score.equals(-math.inf), keep(start + row, weight)
                if spec.dropout:
                    gradient = kept * tile.scores.get(row, vector) - weight * delta
                else:
                    gradient = weight * (tile.scores.get(row, vector) - delta)
                if spec.score_mod:
                    gradient = gradient * tile.slopes["score_mod"].get(row, vector)
                if spec.grad_masks:
                    own.addends.put(row, vector, select(hidden, 0, gradient))
                if spec.adjustment:
                    gradient = gradient * tile.slopes["adjustment"].get(row, vector)
                tile.scores.put(row, vector, select(hidden, 0, gradient))
                scratch.scores.put(row, vector, select(hidden, 0, kept + poison))

        in_runs(0, count, 4, differentiate)
        # The sums by key take whole register tiles.
        for grid in (scratch.scores, tile.scores):
            for at in range(spec.tile_rows - 1):
                grid.put(count + at, vector, 0)


def multiply_for_queries(
    width: int, group: HeadGroup, scratch: Scratch, strip: Strip, first: Value, count: Value
) -> None:
    """output += K^T gradients."""
    gradients = TileGradients(scratch)
    spec, keys = gradients.spec, gradients.finite_keys.from_row(first)
    rows = spec.tile_rows_at(width)
    with loop(0, spec.head_size, rows) as column:
        tile, output = RegisterTile(spec.vector, rows, width), strip.output.from_row(column)
        tile.add_products(count, keys.from_column(column), gradients.scores, transpose_left=True)
        for row, vector, total in tile.cells():
            output.put(row, vector, output.get(row, vector) + total)


def multiply_for_keys(
    group: HeadGroup, scratch: Scratch, strip: Strip, first: Value, count: Value
) -> None:
    """The keys' sums += gradients Q."""
    tile = TileGradients(scratch)
    rows = StripGradients(tile.layout, strip).query_rows
    _add_by_key(tile.spec, strip, tile.scores, rows, tile.keys.from_row(first), count)


def multiply_for_values(
    group: HeadGroup, scratch: Scratch, strip: Strip, first: Value, count: Value
) -> None:
    """The values' sums += weights upstream."""
    tile = TileGradients(scratch)
    rows = StripGradients(tile.layout, strip).upstream_rows
    _add_by_key(tile.spec, strip, scratch.scores, rows, tile.values.from_row(first), count)


def _add_by_key(
    spec: BackwardSpec, strip: Strip, factors: Grid, rows: Grid, sums: Grid, count: Value
) -> None:
    """Here the head size lies along the lanes, and the sum runs over the strip's real rows."""
    steps = strip.extent.stop_row - strip.extent.first_row
    scalars = Grid(factors.buffer.viewed(spec.scalar), spec.strip_rows)
    # Register tiles of two nearly equal widths, since a very narrow one would wait on itself.
    tiles = -(-rows.pitch // spec.strip_vectors)
    narrow, wide_tiles = divmod(rows.pitch, tiles)
    border = wide_tiles * (narrow + 1)
    with loop(0, count, spec.tile_rows) as key:
        for start, stop, width in ((0, border, narrow + 1), (border, rows.pitch, narrow)):
            if start == stop:
                continue
            with loop(start, stop, width) as first:
                tile = RegisterTile(spec.vector, spec.tile_rows, width)
                left, right = scalars.from_row(key), rows.from_column(first)
                tile.add_products(steps, left, right, transpose_left=False)
                here = sums.from_row(key).from_column(first * spec.lanes)
                for row, vector, total in tile.cells():
                    column = vector * spec.lanes
                    here.put(row, column, here.get(row, column, spec.lanes) + total)
