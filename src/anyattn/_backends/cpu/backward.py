"""The backward kernel. It visits the same tiles as prefill, and does five products in each.

Scores are computed again by the very same steps, so they match the saved `row_max` to the bit. A
task owns the gradients of its query rows. It adds its share of the others to the shared arrays a
tile at a time, after every earlier task has, so the bits do not depend on the threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from anyattn._backends.cpu.abi import Task, define_kernel
from anyattn._backends.cpu.addressing import Columns
from anyattn._backends.cpu.masking import finite_or_zero
from anyattn._backends.cpu.outlining import outlined
from anyattn._backends.cpu.panels import Panel, pack_panels, pack_weights
from anyattn._backends.cpu.products import dot_rows, sum_over_keys
from anyattn._backends.cpu.register_tiles import Cell
from anyattn._backends.cpu.rows import KeyRange
from anyattn._backends.cpu.scores import compute_scores, dropping, unless_hidden, with_dropout_gain
from anyattn._backends.cpu.spec import Access
from anyattn._backends.cpu.strips import Place, QueryBlock, Strip, StripSpec, Tile
from anyattn._backends.cpu.table_gradients import LearnedTable, Window
from anyattn._core.dtypes import DType, sum_dtype
from anyattn._jit.flow import Variable, in_runs, loop, repeat, when
from anyattn._jit.ir import (
    I1,
    I64,
    Index,
    Value,
    ceil_divide,
    constant,
    fma,
    maximum,
    minimum,
    select,
)
from anyattn._jit.memory import Atomic, Buffer, Fields, Grid, Record
from anyattn._jit.runtime.waiting import wait_while, wake
from anyattn._jit.runtime.worker import still_wanted
from anyattn._jit.vectors import transpose

_FINISHED = 1 << 40
_RETIRED = _FINISHED + 1


@dataclass(frozen=True)
class BackwardProgram:
    """A unit of work is `unit_rows` rows of one group of heads. The last rows go first."""

    spec: BackwardSpec

    def emit(self) -> None:
        define_kernel(self.spec.mma.around(self._differentiate))

    def _differentiate(self, task: Task) -> None:
        tile = GradientTile(self.spec, task.job, task.scratch, task.group)
        stop_unit = tile.group.sequence.row_units - task.first_unit
        block, after = (
            QueryBlock(tile, GradientStrip, (stop_unit - 1, stop_unit)),
            Place(task.group),
        )
        turns = _Turns(tile.group.job, task.segment_start, task.first_unit)
        turns.pass_keys_below(block.keys.start)
        if self.spec.grad_tables:
            window, group = tile.window(turns.unit), tile.group
            turns.wait_until_retired(window.last_user)
            first_query = (stop_unit - 1) * group.recipe.unit_rows // group.job.group
            window.origin.update(b=group.entry, h=group.kv_head * group.job.group, q=first_query)
        with block.strips() as strip:
            strip.held.put("stop", 0)
            with when(~strip.rows.sees_keys):
                strip.open_strip()
                _open_gradients(strip)
                _store_grad_q(strip)

        with block.visible_tiles(after) as tile_keys:
            is_packed, lost_keys = Variable(constant(I1, 0)), Variable(constant(I1, 0))
            with block.strips_that_see(tile_keys, after) as (strip, seen):
                with when(seen.start.equals(strip.rows.keys.start)):
                    strip.open_strip()
                    _open_gradients(strip)
                at_once = bool(self.spec.grad_masks)  # A strip holds one run of their gradients.
                with unless_hidden(strip, tile_keys, seen, at_once=at_once) as keys:
                    with when(~is_packed.value):
                        lost_keys.set(_start_tile(tile, *tile_keys))
                        is_packed.set(1)
                    rows = (keys.panel_row, keys.size)
                    compute_scores(strip, keys)
                    strip.at_its_width(_multiply_for_weights, *rows)
                    _differentiate_scores(strip, keys.start, keys.size)
                    for role in tile.inputs:
                        _add_grad_tables(strip, turns.unit, keys.start, keys.size, role=role)
                    _multiply_for_values(strip, *rows)
                    _multiply_for_keys(strip, *rows)
                    if self.spec.mma.operand:
                        _pack_grad_scores(strip, keys.start, keys.stop)
                    strip.at_its_width(_multiply_for_queries, lost_keys.value, *keys[:3])
                    strip.held.update(start=keys.start, stop=keys.stop)
                with when(seen.stop.equals(strip.rows.keys.stop)):
                    _store_grad_q(strip)
            with when(is_packed.value):
                turns.wait_for_keys_below(tile_keys.stop)
                _add_grad_kv(tile, *tile_keys)
                if self.spec.grad_masks:
                    with block.strips() as strip, when(strip.held.stop > 0):
                        _add_grad_masks(strip)
                        strip.held.put("stop", 0)
                turns.pass_keys_below(tile_keys.stop)
        turns.finish(lambda unit: tile.window(unit).flush() if self.spec.grad_tables else None)


@dataclass(frozen=True)
class BackwardSpec(StripSpec):
    grad_out: Access
    grad_lse: DType | None
    grad_masks: tuple[tuple[str, bool], ...]
    """The names of the wanted gradients, and whether each has a separate sum for each key."""
    grad_sinks: bool
    grad_tables: tuple[LearnedTable, ...]

    @property
    def output_size(self) -> int:
        return self.head_size

    @property
    def keys_in_place(self) -> bool:
        return False

    @property
    def sums(self) -> Access:
        return Access(sum_dtype(self.q.dtype), True)

    @property
    def row_tensors(self) -> list[str]:
        optional = {"grad_lse": self.grad_lse, "grad_sinks": self.grad_sinks}
        wanted = [*dict(self.grad_masks), *(name for name in optional if optional[name])]
        return [*super().row_tensors, "grad_out", "grad_q", *wanted]


class GradientTile(Tile):
    spec: BackwardSpec

    def __init__(self, spec: BackwardSpec, job: Value, scratch: Value, group: Value) -> None:
        super().__init__(spec, job, scratch, group)
        arena, keys, width = self.arena, spec.panel_rows, spec.strip_vectors
        self.grad_scores = self.new_scores()
        self.grad_k = arena.grid(spec.scalar, keys, spec.panel_pitch(spec.head_size))
        self.grad_v = arena.grid(spec.scalar, keys, self.values.pitch)
        self.finite_keys = arena.grid(spec.scalar, keys, self.grad_k.pitch)
        self.paired_rows = arena.grid(spec.vector, keys if spec.mma.operand else 0, width // 2)
        functions = [name for name in ("adjustment", "score_mod") if getattr(spec, name)]
        self.slopes = {name: arena.grid(spec.vector, keys, width) for name in functions}
        roles = dict.fromkeys(table.role for table in spec.grad_tables)
        self.inputs = {role: arena.grid(spec.vector, keys, width) for role in roles}
        self.grad_results = {role: arena.grid(spec.vector, keys, width) for role in roles}

    def window(self, unit: Value) -> Window:
        return Window(self.spec, self.spec.grad_tables, self.group.job, unit)


class GradientStrip(Strip):
    """Its softmax has the saved `row_max`, and its output sums the gradients of the queries.

    `grad_out` and `delta` are already divided by `row_sum`, so that the weights need not be.
    `grad_out_rows` is kept finite, or a zero weight would pass a NaN to keys that its row does not
    see; `poison` is NaN for such a row, and else zero.

    Narrow operands are `grad_out` and Q as they came. Their factors go to the other side of each
    product, and `rescale` holds that of `grad_out`.
    """

    tile: GradientTile
    spec: BackwardSpec

    def __init__(self, tile: GradientTile, address: Value) -> None:
        super().__init__(tile, address)
        arena, spec, vector = self.arena, tile.spec, tile.spec.vector
        width, rows = spec.strip_vectors, spec.strip_rows
        self.held = arena.fields(Record(start=I64, stop=I64))
        """The keys of the current tile that `grad_addends` is for."""
        self.delta, self.poison = arena.buffer(vector, width), arena.buffer(vector, width)
        self.grad_out = arena.grid(vector, spec.mma.steps_for(spec.value_size), width)
        self.grad_out_rows = arena.grid(vector, rows, -(-spec.value_size // spec.lanes))
        self.query_rows = arena.grid(vector, rows, -(-spec.head_size // spec.lanes))
        self.grad_addends = arena.grid(vector, spec.panel_rows if spec.grad_masks else 0, width)


@outlined
def _open_gradients(strip: GradientStrip) -> None:
    """delta is `sum(grad_out * out) - grad_lse`. A row that saw no key passes nothing on."""
    spec, group = strip.spec, strip.group
    with loop(0, strip.width) as vector:
        row_max = strip.gather("stats", vector, spec.sums.dtype)
        row_sum = strip.gather("stats", vector, spec.sums.dtype, spec.scalar.size)
        strip.softmax.row_max.put(0, vector, row_max)
        is_empty, factor = row_sum.equals(0), with_dropout_gain(strip, 1 / row_sum)
        sources = [(group.columns(it), strip.addresses(it, vector)) for it in ("grad_out", "out")]
        dot, poison = (Variable(constant(spec.vector, 0)) for _ in range(2))

        def pack(column: Value, size: int) -> None:
            grad_out, out = (
                transpose([columns.read(row, column, size, spec.vector) for row in rows])
                for columns, rows in sources
            )
            scaled = [select(is_empty, 0, values * factor) for values in grad_out]
            for at in range(size):
                dot.set(fma(grad_out[at], out[at], dot.value))
                poison.set(fma(scaled[at], 0, poison.value))
            if spec.mma.operand:
                return
            for at in range(size):
                strip.grad_out.from_row(column).put(at, vector, scaled[at])
            rows = strip.grad_out_rows.from_row(vector * spec.lanes)
            for at, row in enumerate(transpose(scaled)):
                rows.put(at, column // spec.lanes, finite_or_zero(row))

        in_runs(0, spec.value_size, spec.lanes, pack)
        if spec.mma.operand:
            strip.load_transposed("grad_out", vector, strip.grad_out, factor)
            strip.rescale.put(vector, finite_or_zero(factor))
        strip.poison.put(vector, poison.value)
        delta = dot.value
        if spec.grad_lse:
            delta = delta - strip.gather("grad_lse", vector, spec.grad_lse)
        delta = select(is_empty, 0, delta / row_sum)
        strip.delta.put(vector, delta)
        if spec.grad_sinks and spec.sinks:
            sinks = strip.gather("sinks", vector, spec.sinks)
            (weight,) = strip.softmax.weights([(sinks, row_max)])
            strip.scatter("grad_sinks", vector, -weight * delta)

    if spec.mma.operand:
        _pair_rows(strip, "q", strip.query_rows)
        _pair_rows(strip, "grad_out", strip.grad_out_rows)
        return
    # A query that is not finite reaches the keys that it sees through its scores, and no other.
    with loop(0, strip.row_count) as slot:
        scale = strip.rows.with_query_scale(slot, group.job.scale.to(spec.scalar))
        query = strip.rows.address("q", slot)

        def pack_query(column: Value, size: int) -> None:
            values = group.columns("q").read(query, column, size, spec.vector) * scale
            strip.query_rows.put(slot, column // spec.lanes, finite_or_zero(values))

        in_runs(0, spec.head_size, spec.lanes, pack_query)


def _pair_rows(strip: GradientStrip, tensor: str, result: Grid) -> None:
    """A lane holds one column of two rows, which have the same lane in neighbouring vectors."""
    spec, columns, lanes = strip.spec, strip.group.columns(tensor), strip.spec.lanes
    with loop(0, spec.strip_rows // 2) as step:
        slots = [step + step // lanes * lanes + at for at in (0, lanes)]
        rows = [strip.rows.address(tensor, minimum(it, strip.row_count - 1)) for it in slots]

        def pack(column: Value, size: int) -> None:
            values = (finite_or_zero(columns.read(it, column, size, spec.vector)) for it in rows)
            real = (select(a < strip.row_count, b, 0) for a, b in zip(slots, values, strict=True))
            result.put(step, column // lanes, spec.mma.pack_keys(*map(spec.mma.round, real)))

        in_runs(0, strip.group.size_of(tensor), lanes, pack)


@outlined
def _start_tile(tile: GradientTile, start: Value, stop: Value) -> Value:
    """Says whether any key is not finite: if hidden, it must not meet a zero gradient.

    A hidden NaN in V is dropped with its score.
    """
    spec = tile.spec
    panels = [Panel("v", tile.values, sums_keys=False), Panel("k", tile.keys, sums_keys=False)]
    if spec.mma.operand:
        panels.append(Panel("k", tile.finite_keys, sums_keys=True))
    lost_keys = pack_panels(tile, KeyRange(start, stop), panels, tile.finite_keys)
    with loop(0, stop - start) as row:
        for sums, size in ((tile.grad_k, spec.head_size), (tile.grad_v, spec.value_size)):
            for column in range(0, size, spec.lanes):
                sums.put(row, column, constant(spec.vector, 0))
    return lost_keys


@outlined
def _multiply_for_weights(strip: GradientStrip, first: Value, count: Value, *, width: int) -> None:
    """The gradients of the weights: V grad_out^T."""
    spec, tile, values = strip.spec, strip.tile, strip.tile.values.from_row(first)

    def finish(sums: Value, key: Value, vector: int) -> Value:
        return spec.mma.scale_scores(sums, strip.rescale.get(vector))

    shape = (count, spec.mma.steps_for(spec.value_size))
    dot_rows(tile, width, shape, values.from_row, strip.grad_out, tile.grad_scores, finish)


@outlined
def _differentiate_scores(strip: GradientStrip, start: Value, count: Value) -> None:
    """Turns the scores into weights, and the weights' gradients into those of the products."""
    spec, tile = strip.spec, strip.tile
    with loop(0, strip.width) as vector:
        row_max, delta = strip.softmax.row_max.get(0, vector), strip.delta.get(vector)
        poison, dropped = strip.poison.get(vector), dropping(strip, vector)

        def differentiate(first: Value, keys: int) -> None:
            rows = [first + at for at in range(keys)]
            scores = [tile.scores.get(row, vector) for row in rows]
            weights = strip.softmax.weights([(score, row_max) for score in scores])
            for row, score, weight in zip(rows, scores, weights, strict=True):
                hidden, kept = score.equals(-math.inf), dropped(start + row, weight)
                if spec.dropout:
                    gradient = kept * tile.grad_scores.get(row, vector) - weight * delta
                else:
                    gradient = weight * (tile.grad_scores.get(row, vector) - delta)
                if grid := tile.grad_results.get("score_mod"):
                    grid.put(row, vector, select(hidden, 0, gradient))
                if spec.score_mod:
                    gradient = gradient * tile.slopes["score_mod"].get(row, vector)
                if spec.grad_masks:
                    strip.grad_addends.put(row, vector, select(hidden, 0, gradient))
                if grid := tile.grad_results.get("adjustment"):
                    grid.put(row, vector, select(hidden, 0, gradient))
                if spec.adjustment:
                    gradient = gradient * tile.slopes["adjustment"].get(row, vector)
                tile.grad_scores.put(row, vector, select(hidden, 0, gradient))
                tile.scores.put(row, vector, select(hidden, 0, kept + poison))

        in_runs(0, count, 4, differentiate)
        # The sums by key take whole register tiles.
        for grid in (tile.scores, tile.grad_scores):
            for at in range(spec.tile_rows - 1):
                grid.put(count + at, vector, 0)


@outlined
def _add_grad_tables(
    strip: GradientStrip, unit: Value, start: Value, count: Value, *, role: str
) -> None:
    tile = strip.tile
    grids = tile.inputs[role], tile.grad_results[role]
    tile.window(unit).add_scores(strip, role, (start, count), *grids)


@outlined
def _multiply_for_values(strip: GradientStrip, first: Value, count: Value) -> None:
    """grad_v += weights grad_out."""
    tile, weights = strip.tile, _by_rows(strip, strip.tile.scores, count, strip.rescale.get)
    _add_by_key(strip, weights, strip.grad_out_rows, tile.grad_v.from_row(first), count)


@outlined
def _multiply_for_keys(strip: GradientStrip, first: Value, count: Value) -> None:
    """grad_k += grad_scores Q."""
    tile, scale = strip.tile, strip.group.job.scale.to(strip.spec.scalar)
    factors = _by_rows(strip, tile.grad_scores, count, lambda vector: scale)
    _add_by_key(strip, factors, strip.query_rows, tile.grad_k.from_row(first), count)


def _by_rows(
    strip: GradientStrip, factors: Grid, count: Value, scale: Callable[[int], Value]
) -> Grid:
    """The left side of a sum over the rows. Narrow operands are paired as in `_pair_rows`."""
    spec, pairs = strip.spec, strip.tile.paired_rows
    if not spec.mma.operand:
        return factors
    scales = [scale(vector) for vector in range(spec.strip_vectors)]
    with loop(0, ceil_divide(count, spec.tile_rows) * spec.tile_rows) as key:
        real = [
            _rounded(spec, select(strip.width > vector, factors.get(key, vector) * it, 0))
            for vector, it in enumerate(scales)
        ]
        for at in range(pairs.pitch):
            pairs.put(key, at, spec.mma.pack_keys(*real[2 * at : 2 * at + 2]))
    return pairs


def _rounded(spec: BackwardSpec, values: Value) -> Value:
    """No sum holds these, so rounding must not lose a NaN."""
    return select(values.differs(values), math.nan, spec.mma.round(values))


def _add_by_key(strip: GradientStrip, factors: Grid, rows: Grid, sums: Grid, count: Value) -> None:
    """Here the head size lies along the lanes, and the sum runs over the strip's real rows."""
    spec = strip.spec
    scalars = Grid(factors.buffer.viewed(spec.scalar), factors.pitch * spec.lanes)
    steps = scalars.pitch if spec.mma.operand else strip.row_count
    # Register tiles of two nearly equal widths, since a very narrow one would wait on itself.
    tiles = -(-rows.pitch // spec.strip_vectors)
    narrow, wide_tiles = divmod(rows.pitch, tiles)
    border = wide_tiles * (narrow + 1)
    with loop(0, count, spec.tile_rows) as key:
        for start, stop, width in ((0, border, narrow + 1), (border, rows.pitch, narrow)):
            if start == stop:
                continue
            with loop(start, stop, width) as first:
                product = spec.mma.new_tile(spec.vector, spec.tile_rows, width)
                product.add_products(steps, scalars.from_row(key), rows.from_column(first))
                here = sums.from_row(key).from_column(first * spec.lanes)
                for row, vector, share in product.cells():
                    column = vector * spec.lanes
                    here.put(row, column, here.get(row, column, spec.lanes) + share)


@outlined
def _pack_grad_scores(strip: GradientStrip, start: Value, stop: Value) -> None:
    spec = strip.spec
    pack_weights(spec, strip.tile.grad_scores, KeyRange(start, stop), partial(_rounded, spec))


@outlined
def _multiply_for_queries(
    strip: GradientStrip, lost_keys: Value, start: Value, stop: Value, first: Value, *, width: int
) -> None:
    """output += K^T grad_scores."""
    spec, tile, panel = strip.spec, strip.tile, strip.tile.finite_keys
    if not spec.mma.operand:
        address = select(lost_keys, panel.buffer.address, tile.keys.buffer.address)
        panel = Grid(Buffer(address, spec.scalar), panel.pitch)

    def add(column: Value, cells: Iterable[Cell]) -> None:
        output = strip.softmax.output.from_row(column)
        for row, vector, share in cells:
            output.put(row, vector, output.get(row, vector) + share)

    sum_over_keys(tile, width, panel, tile.grad_scores, (start, stop, first), add)


@outlined
def _store_grad_q(strip: GradientStrip) -> None:
    spec, job = strip.spec, strip.group.job
    with loop(0, strip.width) as vector:
        scale = finite_or_zero(strip.with_query_scales(vector, job.scale.to(spec.scalar)))
        strip.store_output(vector, scale, Columns(job, "grad_q", spec.sums), "grad_q")


@outlined
def _add_grad_kv(tile: GradientTile, start: Value, stop: Value) -> None:
    spec, group = tile.spec, tile.group
    with loop(start, stop) as key:
        for tensor, sums in (("k", tile.grad_k), ("v", tile.grad_v)):
            columns = Columns(group.job, f"grad_{tensor}", spec.sums)
            row = group.key_rows(f"grad_{tensor}").at(key)
            scaled = group.scaling(tensor, key)

            def add(column: Value, count: int) -> None:
                scale = finite_or_zero(scaled(constant(spec.vector, 1), column, count))
                share = sums.get(key - start, column, spec.lanes) * scale
                old = columns.read(row, column, count, spec.vector)
                columns.write(row, column, count, old + share)

            in_runs(0, group.size_of(tensor), spec.lanes, add)


@outlined
def _add_grad_masks(strip: GradientStrip) -> None:
    """Row by row, since rows of a broadcast mask are the same memory."""
    spec, by_row, lanes = strip.spec, strip.tile.addends, strip.spec.lanes
    start, count = strip.held.start, strip.held.stop - strip.held.start
    with loop(0, strip.width) as vector, loop(0, count, lanes) as first:
        square = transpose([strip.grad_addends.get(first + at, vector) for at in range(lanes)])
        for at, row in enumerate(square):
            by_row.put(vector * lanes + at, first, row)
    with loop(0, strip.row_count) as slot:
        for name, by_key in spec.grad_masks:
            sums = Buffer(strip.rows.address(name, slot), spec.scalar)

            def add(at: Value, keys: int) -> None:
                sums.put(start + at, sums.get(start + at, keys) + by_row.get(slot, at, keys))

            if by_key:
                in_runs(0, count, lanes, add)
            else:
                share = Variable(constant(spec.scalar, 0))
                with loop(0, count) as key:
                    share.set(share.value + by_row.get(slot, key))
                sums.put(0, sums.get(0) + share.value)


class _Turns:
    """The job's `progress` holds, for each unit, the key below which it will add nothing more.

    A task waits only for earlier ones, which have all started, so none can wait for ever.
    """

    def __init__(self, job: Fields, segment_start: Value, within_segment: Value) -> None:
        self._job, self.unit = job, segment_start + within_segment
        self._first_rival = select(job.units_share_gradients.differs(0), 0, segment_start)
        self._finished_below = job.atomic("finished_units")

    def pass_keys_below(self, key: Index) -> None:
        self._announce(self._progress(self.unit), key)

    def wait_for_keys_below(self, key: Value) -> None:
        with loop(maximum(self._first_rival, self._finished_below.get()), self.unit) as rival:
            self._wait_for(self._progress(rival), key)

    def wait_until_retired(self, unit: Value) -> None:
        self._wait_for(self._finished_below, unit + 1)

    def finish(self, retire: Callable[[Value], None]) -> None:
        """Finished units are retired one at a time and in order, by whichever thread is there."""
        self.pass_keys_below(_FINISHED)
        with repeat() as advancing:
            oldest = self._finished_below.get()
            advancing.only_while(self._progress(oldest).replace(_FINISHED, _RETIRED))
            retire(oldest)
            self._announce(self._finished_below, oldest + 1)

    def _announce(self, word: Atomic, number: Index) -> None:
        word.exchange(number)
        wake(self._job.sleepers, word)

    def _wait_for(self, word: Atomic, least: Value) -> None:
        wait_while(self._job.sleepers, word, lambda now: (now < least) & still_wanted(self._job))

    def _progress(self, unit: Value) -> Atomic:
        return Atomic(self._job.progress + unit * I64.size)
