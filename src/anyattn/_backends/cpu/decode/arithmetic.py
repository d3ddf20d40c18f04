"""The two products of a pass, and the softmax between them."""

from __future__ import annotations

import math
from functools import partial

from anyattn._backends.cpu.decode.lookahead import Lookahead, fetch_share
from anyattn._backends.cpu.decode.passes import Pass
from anyattn._backends.cpu.matmul import RegisterTile
from anyattn._backends.cpu.rows import within_range
from anyattn._backends.cpu.softmax import Softmax
from anyattn._backends.cpu.tensors import Columns
from anyattn._jit.flow import Variable, in_runs, loop
from anyattn._jit.ir import Value, constant, fma, maximum, minimum, select, splat
from anyattn._jit.vectors import fold, part, sum_each

_UNROLL = 16


def multiply_keys(step: Pass) -> None:
    """scores = Q K^T."""
    scratch, spec = step.scratch, step.spec
    k, key_rows = Columns(step.group.job, "k", spec.k), step.key_rows("k")
    queries = scratch.queries.from_row(step.first_row)
    width = spec.lanes * spec.per_lane
    unrolled = width * (_UNROLL if spec.k.contiguous else 1)
    scale = Softmax(spec).query_scale(step.group.job)
    lookahead = Lookahead(step, second_half=False)
    with loop(step.start, step.stop, spec.pass_keys) as key:
        rows = [key_rows.at(minimum(key + at, step.stop - 1)) for at in range(spec.pass_keys)]
        tile = RegisterTile(spec.vector, spec.pass_rows, spec.pass_keys, in_pairs=spec.in_pairs)
        vectors = -(-min(spec.head_size, unrolled) // width)
        coming = lookahead.take(spec.pass_keys // 2)

        def add_columns(first: Value, count: int) -> None:
            for at in range(0, count, width):
                fetch_share(coming, at // width, vectors)
                keys = [k.factors(row, first + at, min(width, count - at), spec) for row in rows]
                column = first // spec.per_lane + at // spec.per_lane
                tile.add_product(partial(queries.get, column=column, lanes=spec.lanes), keys)
                tile.settle()

        in_runs(0, spec.head_size, unrolled, add_columns)
        cells = tile.cells()
        run = min(spec.pass_keys, spec.lanes)
        for first in range(0, len(cells), spec.lanes):
            batch = cells[first : first + spec.lanes]
            scores = sum_each([total for _, _, total in batch])
            scores = scores * scale if spec.in_pairs else scores
            for at in range(0, len(batch), run):
                row, column, _ = batch[at]
                scratch.scores.put(row, key - step.tile + column, part(scores, at, run))


def weigh_scores(step: Pass) -> None:
    """Applies the rows' ranges, makes the weights, and updates peak, total and correction."""
    scratch, spec, partials = step.scratch, step.spec, step.partials
    softmax, lanes = Softmax(spec), spec.lanes
    columns, rows = step.columns(), range(spec.pass_rows)
    highest = [Variable(partials.peaks.get(row, 0)) for row in rows]
    ranges = [step.range_of(row) for row in rows]
    with loop(*columns) as column:
        for row in rows:
            scores = scratch.scores.get(row, column, lanes)
            scores = within_range(scores, step.keys_at(column), *ranges[row])
            scratch.scores.put(row, column, scores)
            highest[row].set(maximum(scores, highest[row].value))
    peaks = [splat(fold(peak.value, maximum), lanes) for peak in highest]
    totals = [Variable(constant(spec.vector, 0)) for _ in rows]
    with loop(*columns) as column:
        weights = softmax.weights([scratch.scores.get(row, column, lanes) for row in rows], peaks)
        for row in rows:
            scratch.weights.put(row, column, weights[row])
            totals[row].set(totals[row].value + weights[row])
    corrections = softmax.weights([partials.peaks.get(row, 0) for row in rows], peaks)
    for row, correction in enumerate(corrections):
        scratch.corrections.put(row, correction)
        partials.peaks.put(row, 0, peaks[row])
        partials.totals.put(row, 0, fma(partials.totals.get(row, 0), correction, totals[row].value))


def multiply_values(step: Pass) -> None:
    """sums = sums * correction + weights V."""
    scratch, spec = step.scratch, step.spec
    v, value_rows = Columns(step.group.job, "v", spec.v), step.key_rows("v")
    chunk = spec.pass_vectors * spec.lanes if spec.v.contiguous else spec.lanes
    # All the chunks together fetch one key ahead for every two that they read.
    keys_per_fetch = 2 * -(-spec.value_size // chunk)
    unrolled = min(1 << (keys_per_fetch.bit_length() - 1), _UNROLL) if spec.v.contiguous else 1
    lookahead = Lookahead(step, second_half=True)

    def add_columns(first: Value, count: int) -> None:
        tile = RegisterTile(spec.vector, spec.pass_rows, -(-count // spec.lanes))

        def add_keys(key: Value, keys: int) -> None:
            coming = lookahead.take(int(keys == unrolled))
            for offset in range(keys):
                fetch_share(coming, offset, keys)
                row = value_rows.at(key + offset)
                values = [
                    v.read(row, first + at, min(spec.lanes, count - at), spec.vector)
                    for at in range(0, count, spec.lanes)
                ]
                tile.add_product(
                    partial(scratch.weights.get, column=key + offset - step.tile), values
                )
                tile.settle()

        in_runs(step.start, step.stop, unrolled, add_keys)
        sums = step.partials.sums.from_column(first // spec.lanes)
        for row, vector, total in tile.cells():
            sums.put(row, vector, fma(sums.get(row, vector), scratch.corrections.get(row), total))

    in_runs(0, spec.value_size, chunk, add_columns)


def multiply_values_carefully(step: Pass) -> None:
    """The same sums in the same order, but a hidden value is left out even if it is not finite."""
    scratch, spec = step.scratch, step.spec
    v, value_rows = Columns(step.group.job, "v", spec.v), step.key_rows("v")
    with loop(0, spec.pass_rows) as row:

        def add_columns(first: Value, count: int) -> None:
            total = Variable(constant(spec.vector, 0))
            with loop(step.start, step.stop) as key:
                values = v.read(value_rows.at(key), first, count, spec.vector)
                added = fma(scratch.weights.get(row, key - step.tile), values, total.value)
                hidden = scratch.scores.get(row, key - step.tile).equals(-math.inf)
                total.set(select(hidden, total.value, added))
            sums = step.partials.sums.from_column(first // spec.lanes)
            sums.put(row, 0, fma(sums.get(row, 0), scratch.corrections.get(row), total.value))

        in_runs(0, spec.value_size, spec.lanes, add_columns)
