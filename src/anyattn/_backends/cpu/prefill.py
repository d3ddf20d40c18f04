"""The kernel for many query rows, bound by arithmetic.

A row's bits depend on `block_kv` but not on the rows beside it, so tasks can be cut to suit the
threads. When a group of heads has too few rows to go round, its keys are split too (split-KV).
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from anyattn._backends.cpu.abi import MAX_LENGTH, Task, define_kernel
from anyattn._backends.cpu.addressing import HeadGroup
from anyattn._backends.cpu.masking import finite_or_zero
from anyattn._backends.cpu.outlining import outlined
from anyattn._backends.cpu.panels import Panel, pack_panels, pack_weights
from anyattn._backends.cpu.products import sum_over_keys
from anyattn._backends.cpu.register_tiles import Cell
from anyattn._backends.cpu.rows import KeyRange
from anyattn._backends.cpu.scores import (
    Shown,
    compute_scores,
    dropping,
    unless_hidden,
    with_dropout_gain,
)
from anyattn._backends.cpu.softmax import OnlineSoftmax
from anyattn._backends.cpu.strips import Place, QueryBlock, Strip, StripSpec, Tile
from anyattn._jit.flow import Variable, in_runs, loop, when
from anyattn._jit.ir import (
    I1,
    I64,
    Value,
    absolute,
    ceil_divide,
    constant,
    fma,
    maximum,
    minimum,
    select,
)
from anyattn._jit.memory import CACHE_LINE, Buffer, Grid, round_up

MOST_SPLIT_ROWS = 256
"""A group with more rows has enough tasks, and its splits would take too much memory."""
_SPLIT_KEYS = 1024


@dataclass(frozen=True)
class PrefillProgram:
    """A unit of work is `unit_rows` rows of one group of heads, over one split of the keys."""

    spec: StripSpec

    def emit(self) -> None:
        define_kernel(self.spec.mma.around(self._attend), self._merge)

    def _attend(self, task: Task) -> None:
        """A strip opens at its first tile and closes at its last, between others' arithmetic."""
        spec, mma = self.spec, self.spec.mma
        tile = Tile(spec, task.job, task.scratch, task.group)
        split, units, split_keys = self._locate(tile.group, task.first_unit, task.unit_count)
        block, after = QueryBlock(tile, Strip, units, split_keys), self._place_after(tile, task)
        is_split = tile.group.sequence.splits > 1

        with block.visible_tiles(after) as tile_keys:
            is_packed, lost_values = Variable(constant(I1, 0)), Variable(constant(I1, 0))
            with block.strips_that_see(tile_keys, after) as (strip, seen):
                with when(seen.start.equals(strip.rows.keys.start)):
                    strip.open_strip()
                with unless_hidden(strip, tile_keys, seen) as keys:
                    with when(~is_packed.value):
                        lost_values.set(pack_tile(tile, *tile_keys))
                        is_packed.set(1)
                    compute_scores(strip, keys)
                    with when(lost_values.value):
                        add_lost_values(strip, keys, "v", strip.softmax.output)
                    strip.at_its_width(weigh_scores, keys.size)
                    if spec.dropout:
                        _drop_weights(strip, keys.start, keys.size)
                    if spec.defers_scale("v"):
                        _scale_weights(strip, keys.panel_row, keys.size)
                    if mma.operand:
                        _pack_weights(strip, keys.start, keys.stop)
                    strip.at_its_width(multiply_values, keys.start, keys.stop, keys.panel_row)
                with when(seen.stop.equals(strip.rows.keys.stop) & ~is_split):
                    close_strip(strip)

        with block.strips() as strip:
            with when(is_split):
                _save_partial(strip, task.partials, split)
            with when(~is_split & ~strip.rows.sees_keys):
                strip.open_strip()
                close_strip(strip)

    def _merge(self, job: Value, scratch: Value, group: Value, partials: Value) -> None:
        tile = Tile(self.spec, job, scratch, group)
        strip = Strip(tile, tile.arena.end)
        rows, size = tile.group.rows, tile.group.recipe.unit_rows
        with loop(0, rows, size) as first:
            stop = minimum(first + size, rows)
            with loop(first, stop, tile.strip_rows) as row:
                strip.describe_strip(row, stop)
                strip.softmax.merge(strip.width, _Partials(strip, partials).each)
                close_strip(strip)

    def _locate(
        self, group: HeadGroup, unit: Value, count: Value
    ) -> tuple[Value, tuple[Value, Value], KeyRange]:
        """A task's split, its units of rows and its keys. The last rows, the heaviest, go first."""
        sequence, size = group.sequence, self.split_keys
        split = unit // sequence.row_units
        stop_unit = (split + 1) * sequence.row_units - unit
        start = (sequence.first_split + split) * size
        keys = KeyRange(start, select(sequence.splits > 1, start + size, MAX_LENGTH))
        return split, (maximum(stop_unit - count, 0), stop_unit), keys

    def _place_after(self, tile: Tile, task: Task) -> Place:
        group = HeadGroup(self.spec, tile.group.job, task.next_group)
        _, units, keys = self._locate(group, task.next_unit, task.unit_count)
        return Place(task.next_group, units[0] * group.recipe.unit_rows, keys.start)

    @property
    def split_keys(self) -> int:
        return round_up(_SPLIT_KEYS, self.spec.block_kv)


@outlined
def pack_tile(tile: Tile, start: Value, stop: Value) -> Value:
    """Says whether any value was not finite, and so became a zero in the panel."""
    keys = [] if tile.spec.keys_in_place else [Panel("k", tile.keys, sums_keys=False)]
    panels = [*keys, Panel("v", tile.values, sums_keys=True)]
    return pack_panels(tile, KeyRange(start, stop), panels, tile.values)


def add_lost_values(strip: Strip, keys: Shown, tensor: str, output: Grid) -> None:
    """Adds each infinite or NaN value to the outputs of the rows whose score for it is not -inf."""
    spec, group, start = strip.spec, strip.group, keys.start
    v, rows = group.columns(tensor), group.key_rows(tensor)
    with loop(start, keys.stop) as key, loop(0, spec.value_size) as column:
        value = group.scaling("v", key)(v.read(rows.at(key), column, 1, spec.scalar), column, 1)
        with when(~(absolute(value) < math.inf)), loop(0, strip.width) as vector:
            sees = strip.tile.scores.get(key - start, vector).differs(-math.inf)
            sums = output.get(column, vector)
            output.put(column, vector, select(sees, sums + value, sums))


@outlined
def weigh_scores(strip: Strip, count: Value, *, width: int) -> None:
    """The weights take the place of the scores."""
    strip.softmax.update(width, (0, count), strip.tile.scores, strip.tile.scores, strip.rescale)


@outlined
def _drop_weights(strip: Strip, start: Value, count: Value) -> None:
    weights = strip.tile.scores
    with loop(0, strip.width) as vector:
        dropped = dropping(strip, vector)

        def drop(first: Value, keys: int) -> None:
            for row in (first + at for at in range(keys)):
                weights.put(row, vector, dropped(start + row, weights.get(row, vector)))

        in_runs(0, count, 4, drop)


@outlined
def _scale_weights(strip: Strip, first: Value, count: Value) -> None:
    """Gives the weights V's scales, and notes what rounding them will add.

    A row's largest weight is then no longer exact, and its error would be in all the row's outputs.
    """
    spec, weights, vectors = strip.spec, strip.tile.scores, range(strip.spec.strip_vectors)
    excess = [Variable(constant(spec.vector, 0)) for _ in vectors]
    with loop(0, count) as row:
        scale = strip.tile.scales["v"].get(first + row)
        inverse = finite_or_zero(1 / scale)
        for vector, sums in zip(vectors, excess, strict=True):
            scaled = weights.get(row, vector) * scale
            weights.put(row, vector, scaled)
            sums.set(fma(spec.mma.round(scaled) - scaled, inverse, sums.value))
    strip.softmax.accumulate(-1, [(0, it, excess[it].value) for it in vectors], strip.rescale)


@outlined
def _pack_weights(strip: Strip, start: Value, stop: Value) -> None:
    pack_weights(strip.spec, strip.tile.scores, KeyRange(start, stop), strip.spec.mma.round)


@outlined
def multiply_values(strip: Strip, start: Value, stop: Value, first: Value, *, width: int) -> None:
    """output = output * rescale + V^T weights. `first` is the panel's row for `start`."""
    spec, tile, keys = strip.spec, strip.tile, (start, stop, first)
    rows = spec.tile_rows_at(width)
    fetch = tile.prefetcher.take_keys("v", rows)
    rows_to_fetch = math.ceil(spec.strip_rows / math.ceil(spec.value_size / rows))

    def add(column: Value, cells: Iterable[Cell]) -> None:
        strip.softmax.accumulate(column, cells, strip.rescale)
        with when((column % rows).equals(0)):
            tile.prefetcher.fetch_rows(column // rows * rows_to_fetch, rows_to_fetch)

    sum_over_keys(tile, width, tile.values, tile.scores, keys, add, fetch)


@outlined
def close_strip(strip: Strip) -> None:
    spec, group = strip.spec, strip.group
    with loop(0, strip.width) as vector:
        sinks = strip.gather("sinks", vector, spec.sinks) if spec.sinks else None
        rows = strip.softmax.finish(vector, sinks)
        factor = with_dropout_gain(strip, rows.normaliser)
        strip.store_output(vector, factor, group.columns("out"), "out")
        with when(group.job.lse.differs(0)):
            strip.scatter("lse", vector, strip.softmax.lse(rows))
        if spec.saves_stats:
            strip.scatter("stats", vector, rows.row_max)
            strip.scatter("stats", vector, rows.row_sum, spec.scalar.size)


@outlined
def _save_partial(strip: Strip, buffer: Value, split: Value) -> None:
    _Partials(strip, buffer).save(split)


def partial_size(spec: StripSpec) -> int:
    """Of one strip's softmax in one split."""
    vectors = (spec.statistics + spec.output_size) * spec.strip_vectors
    return round_up(vectors * spec.vector.size, CACHE_LINE)


class _Partials:
    """One strip's softmax in each split of its segment.

    The buffer holds them for every strip and split, and then a word for each: whether the strip saw
    any key there. If not, the partial is never touched, so a hidden part of the KV cache takes next
    to no memory.
    """

    def __init__(self, strip: Strip, buffer: Value) -> None:
        group, strip_rows, row = strip.group, strip.tile.strip_rows, strip.extent.first_row
        self._strip, self._buffer, self._size = strip, buffer, partial_size(strip.spec)
        unit_rows, self._splits = group.recipe.unit_rows, group.sequence.splits
        unit_strips = ceil_divide(minimum(unit_rows, group.rows), strip_rows)
        self._first = row // unit_rows * unit_strips + row % unit_rows // strip_rows
        self._stride = group.sequence.row_units * unit_strips
        self._saw_keys = Buffer(buffer + self._splits * self._stride * self._size, I64)

    def save(self, split: Value) -> None:
        strip, index = self._strip, self._first + self._stride * split
        self._saw_keys.put(index, strip.rows.sees_keys.to(I64))
        with when(strip.rows.sees_keys):
            strip.softmax.copy_to(self._at(index), strip.width)

    @contextmanager
    def each(self) -> Iterator[OnlineSoftmax]:
        with loop(self._first, self._splits * self._stride, self._stride) as index:
            with when(self._saw_keys.get(index).differs(0)):
                yield self._at(index)

    def _at(self, index: Value) -> OnlineSoftmax:
        return self._strip.spec.softmax_at(self._buffer + index * self._size)
