"""The kernel for a few query rows over a long KV cache, bound by memory.

The head size lies along the vector lanes, and K and V are read in place, once for each GQA group.
Keys are split among threads at fixed positions (split-KV) and the partials are merged in order, so
the bits do not depend on the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from anyattn._backends.cpu.abi import DROPOUT, Task, attention_job, define_kernel
from anyattn._backends.cpu.addressing import (
    LOCATED_AT_ONCE,
    Columns,
    HeadGroup,
    KeyRows,
    LocatedRows,
    StridedRows,
    read_number,
)
from anyattn._backends.cpu.block_mask import Verdict, box_of_rows, classify
from anyattn._backends.cpu.expressions import Evaluation, evaluating
from anyattn._backends.cpu.masking import FiniteCheck, masked, widen_masks, within_range
from anyattn._backends.cpu.outlining import outlined
from anyattn._backends.cpu.prefetch import LinePrefetcher, fetch_share
from anyattn._backends.cpu.register_tiles import RegisterTile
from anyattn._backends.cpu.rows import KeyRange, RowTable
from anyattn._backends.cpu.softmax import STATISTICS, OnlineSoftmax, score_scale
from anyattn._backends.cpu.spec import Access, AttentionSpec
from anyattn._jit.convert import best_widened
from anyattn._jit.flow import Variable, in_runs, loop, repeat, when
from anyattn._jit.ir import (
    I1,
    I32,
    I64,
    POINTER,
    Index,
    Value,
    bit_length,
    ceil_divide,
    constant,
    fma,
    maximum,
    minimum,
    select,
)
from anyattn._jit.memory import Arena, Buffer, Fields, Grid, prefetch, round_up, store
from anyattn._jit.vectors import any_lane, from_lanes, lane_numbers, part, sum_each
from anyattn._problem.dropout import score_hash

MAX_SLOTS = 128
"""The rows of one task, each group's rounded up to whole passes."""
_SPLIT_KEYS = 512
_UNROLL = 16
_FIRST_ROWS = 4


@dataclass(frozen=True)
class DecodeProgram:
    """A unit of work is one split of the keys, for `task_heads` groups of heads."""

    spec: DecodeSpec

    def emit(self) -> None:
        define_kernel(self._attend, self._merge)

    def sequences(self, *place: Value) -> Sequences:
        return Sequences(self.spec, *place)

    def _attend(self, task: Task) -> None:
        sequences = self.sequences(task.job, task.scratch, task.group, task.partials)
        with sequences.having(task.first_unit) as (heads, _):
            heads.describe_rows()
            heads.load_queries()
        with loop(task.first_unit, task.first_unit + task.unit_count) as split:
            sequences.attend(split)
        with sequences.having(task.first_unit) as (heads, _):
            with when(heads.group.sequence.splits.equals(1)):
                heads.store_rows()

    def _merge(self, job: Value, scratch: Value, group: Value, buffer: Value) -> None:
        with self.sequences(job, scratch, group, buffer).having(1) as (heads, partials):
            heads.describe_rows()

            @contextmanager
            def each_partial() -> Iterator[OnlineSoftmax]:
                with loop(0, heads.group.sequence.splits) as split:
                    with when(heads.may_see(heads.keys_of(split))):
                        yield self.spec.softmax_at(heads.partial(partials, split))

            self.spec.softmax_at(heads.own_state).merge(heads.slots, each_partial)
            heads.store_rows()


def attend_split(heads: Heads, state: Value, keys: KeyRange, done: Index = 0) -> None:
    """Goes on from the keys before `done`, which the state has already taken in.

    A zero weight lets a hidden NaN through, so a result that is not finite is redone.
    """
    spec, softmax, size = heads.spec, heads.spec.softmax_at(state), heads.spec.block_kv
    careful = Variable(constant(I1, 0))
    with repeat() as attempts:
        is_fresh = careful.value | (keys.start >= done)
        with when(is_fresh):
            softmax.reset(heads.slots)
        with loop(select(is_fresh, keys.start - keys.start % size, done), keys.stop, size) as tile:
            seen = KeyRange(maximum(tile, keys.start), minimum(tile + size, keys.stop))
            verdict = heads.classify(seen)
            with when(verdict.shows_any):
                heads.locate_keys(tile)
                with loop(0, heads.count) as head, heads.passes(state, head, tile, seen) as step:
                    attend_pass(step, ~verdict.shows_all, careful.value)
        check = FiniteCheck(spec)
        with loop(0, heads.slots) as slot, loop(0, spec.value_vectors) as vector:
            check.watch(softmax.output.get(vector, slot))
        attempts.only_while(check.failed & ~careful.value)
        careful.set(1)


def attend_pass(
    step: Pass,
    needs_mask_mod: Value,
    careful: Value,
    multiply: Callable[[Callable[..., None], Pass, str], None] = lambda run, step, _: run(step),
) -> None:
    """`multiply` runs the product with "k" or "v", and may choose its source."""
    spec, reads_masks, shows = step.spec, step.heads.rows.is_irregular, Variable(constant(I1, 1))
    if spec.masks:
        with when(reads_masks):
            shows.set(_read_masks(step))
    if spec.mask_mod:
        with when(needs_mask_mod):
            with when(~reads_masks):
                step.change(step.heads.addends, lambda *_: constant(spec.vector, 0))
            shows.set(_apply_mask_mod(step))
    with when(shows.value):
        multiply(_multiply_keys, step, "k")
        if spec.is_paged:
            step.fetch_first_rows()
        if spec.scale_of("k"):
            _scale_scores(step)
        if spec.adjustment:
            _adjust_scores(step)
        if spec.masks or spec.mask_mod:
            with when(reads_masks | needs_mask_mod):
                addends = partial(step.heads.addends.get, lanes=spec.lanes)
                step.change(step.heads.scores, lambda old, *cell: masked(old, addends(*cell)))
        if spec.score_mod:
            _apply_score_mod(step)
        _weigh_scores(step)
        if spec.dropout:
            _drop_weights(step)
        if spec.scale_of("v"):
            _scale_weights(step)
        with when(~careful):
            multiply(_multiply_values, step, "v")
        with when(careful):
            _multiply_values_carefully(step)


@dataclass(frozen=True)
class DecodeSpec(AttentionSpec):
    pass_rows: int
    """Query rows that share each load of K or V."""
    pass_keys: int
    """Keys in the register tile of the scores."""
    pass_vectors: int
    """Vectors of value columns in the register tile of the output."""

    @property
    def split_keys(self) -> int:
        return round_up(_SPLIT_KEYS, self.block_kv)

    @property
    def value_vectors(self) -> int:
        return -(-self.value_size // self.lanes)

    @property
    def state_size(self) -> int:
        """Of one row's softmax."""
        return (STATISTICS + self.value_vectors) * self.vector.size

    def softmax_at(self, address: Value) -> OnlineSoftmax:
        state = Grid(Buffer(address, self.vector), 1, STATISTICS + self.value_vectors)
        return OnlineSoftmax(self, state, self.value_vectors, keys_in_lanes=True)


class Sequences:
    """Those that a task serves. Only with pages can there be several, in a `families.Family`."""

    def __init__(
        self, spec: DecodeSpec, job: Value, scratch: Value, group: Value, partials: Value
    ) -> None:
        self.spec, self.scratch, self.partials = spec, scratch, partials
        self.leader = HeadGroup(spec, attention_job(job), group)

    @contextmanager
    def having(self, split: Index) -> Iterator[tuple[Heads, Value]]:
        """Loops over those that have this split, each with its partials."""
        leader = self.leader
        yield Heads(self.spec, leader.job.address, self.scratch, leader.number), self.partials

    @contextmanager
    def at_work(self, split: Value) -> Iterator[tuple[Heads, Value, KeyRange]]:
        """A hidden split never touches its partial, and so takes no memory."""
        with self.having(split) as (heads, partials):
            keys = heads.keys_of(split)
            with when(heads.group.sequence.splits.equals(1) | heads.may_see(keys)):
                yield heads, heads.state_in(partials, split), keys

    def attend(self, split: Value) -> None:
        with self.at_work(split) as work:
            attend_split(*work)


class Heads:
    """A task's groups of heads, and its scratch memory. Each query row has a slot there."""

    def __init__(self, spec: DecodeSpec, job: Value, scratch: Value, group: Value) -> None:
        self.spec = spec
        self.state: tuple[Value, ...] = (job, scratch, group)
        self.group = self.group_at(attention_job(job), group)
        self.count = self.group.sequence.task_heads
        self.head_slots = ceil_divide(self.group.rows, spec.pass_rows) * spec.pass_rows
        self.slots = self.head_slots * self.count

        self.arena = arena = Arena(scratch)
        pitch = round_up(spec.block_kv + spec.pass_keys, spec.lanes) + spec.lanes
        self.scores = arena.grid(spec.scalar, spec.pass_rows, pitch)
        self.weights = arena.grid(spec.scalar, spec.pass_rows, pitch)
        self.rescale = arena.buffer(spec.vector, spec.pass_rows)
        self.addends = arena.grid(spec.scalar, spec.pass_rows, pitch)
        self.scales = arena.buffer(spec.scalar, pitch)
        self.rows = RowTable(spec, arena, MAX_SLOTS)
        tensors = ("k", "v", *(name for name, _ in spec.scales if name != "q_scale"))
        scattered = tensors if spec.is_paged or spec.kv_indices else ()
        room = 2 * spec.block_kv + LOCATED_AT_ONCE
        self.located = {name: arena.buffer(POINTER, room) for name in scattered}
        # The rest grows with the slots: the queries, and then the softmax of all the keys.
        self.queries = arena.grid(spec.scalar, 0, round_up(spec.key_words, spec.lanes))
        self.own_state = self.queries.from_row(self.slots).buffer.address
        self.slot_size = self.queries.pitch * spec.scalar.size + spec.state_size

    def rebuilt(self, *state: Value) -> Heads:
        return Heads(self.spec, *state)

    def group_at(self, job: Fields, number: Value) -> HeadGroup:
        return HeadGroup(self.spec, job, number)

    # The kernel walks keys by their places. Only with `kv_indices` do positions differ from those.

    def positions_from(self, place: Value) -> Value:
        """A vector of them."""
        return lane_numbers(I32.vector(self.spec.lanes)) + place.to(I32)

    def span_of(self, places: KeyRange) -> KeyRange:
        """From the position of the first, to past that of the last."""
        return places

    @contextmanager
    def runs_of(self, places: KeyRange) -> Iterator[tuple[Value, KeyRange]]:
        """Loops over runs of neighbouring keys: the place of the first, and their positions."""
        yield places.start, places

    def keys_of(self, split: Value) -> KeyRange:
        start = (self.group.sequence.first_split + split) * self.spec.split_keys
        return self.rows.visible_part(KeyRange(start, start + self.spec.split_keys))

    def partial(self, buffer: Value, split: Value) -> Value:
        return buffer + split * self.slots * self.spec.state_size

    def state_in(self, buffer: Value, split: Value) -> Value:
        return select(self.group.sequence.splits > 1, self.partial(buffer, split), self.own_state)

    @contextmanager
    def passes(self, state: Value, head: Value, tile: Value, keys: KeyRange) -> Iterator[Pass]:
        first = head * self.head_slots
        with loop(first, first + self.head_slots, self.spec.pass_rows) as slot:
            yield Pass(self, state + slot * self.spec.state_size, head, slot, tile, *keys)

    def classify(self, keys: KeyRange) -> Verdict:
        return classify(self.group, box_of_rows(self.group, 0, self.group.rows, self.count), keys)

    def may_see(self, keys: KeyRange) -> Value:
        shows = Variable(keys.start < keys.stop)
        with when(shows.value):
            shows.set(self.classify(keys).shows_any)
        return shows.value

    def locate_keys(self, tile: Value) -> None:
        """Reads the block table once for all the passes: for this tile, the next, and one key."""
        if self.located:
            stop = minimum(tile + (2 * self.spec.block_kv + 1), self.group.length)
            self.group.locate(tile, stop, self.located)

    @outlined
    def describe_rows(self) -> None:
        self.rows.clear_summary()
        with loop(0, self.count) as head:
            group = HeadGroup(self.spec, self.group.job, self.group.number + head)
            slots = (head * self.head_slots, (head + 1) * self.head_slots)
            self.rows.fill(group, 0, group.rows, slots)

    def load_queries(self) -> None:
        spec, mma, q = self.spec, self.spec.mma, self.group.columns("q")
        with loop(0, self.slots) as slot:
            row = self.rows.address("q", slot)
            scale = self.rows.with_query_scale(slot, score_scale(spec, self.group.job))
            # The scales of K's channels fold into q, and those of V's into the output.
            folded = self.group.channel_scaling("k", partial(self.rows.address, slot=slot))

            def pack(column: Value, count: int) -> None:
                operands = mma.scale_queries(q.operands(row, column, count, spec), scale)
                self.queries.put(slot, column // mma.depth, folded(operands, column, count))

            in_runs(0, spec.head_size, spec.lanes * mma.depth, pack)

    @outlined
    def store_rows(self) -> None:
        spec, rows, out = self.spec, self.rows, self.group.columns("out")
        softmax = spec.softmax_at(self.own_state)
        with loop(0, self.slots, self.head_slots) as first:
            with loop(first, first + self.group.rows) as slot:
                sink = spec.sinks and read_number(spec, rows.address("sinks", slot), spec.sinks)
                row, address = softmax.finish(slot, sink), rows.address("out", slot)
                folded = self.group.channel_scaling("v", partial(rows.address, slot=slot))

                def write(column: Value, count: int) -> None:
                    # Adding zero turns -0 into 0, as a merge does.
                    sums = softmax.output.get(column // spec.lanes, slot) + 0
                    real = folded(sums * row.normaliser, column, count)
                    if spec.channels_of("v"):  # A row that saw no key is zero, whatever the scale.
                        real = select(row.normaliser.equals(0), sums * 0, real)
                    out.write(address, column, count, real)

                in_runs(0, spec.value_size, spec.lanes, write)
                with when(self.group.job.lse.differs(0)):
                    store(rows.address("lse", slot), softmax.lse(row))


class Source(NamedTuple):
    """Where a product reads K or V."""

    columns: Columns
    rows: KeyRows
    lines_ahead: Callable[[int], list[Value]]
    """What to prefetch, for so many more keys."""


class Pass(NamedTuple):
    """A few rows of one key/value head over the keys `[start, stop)` of one tile.

    Column 0 of the scores is the tile's first key, wherever `start` lies, so each key always meets
    the same lane and a row's bits do not depend on what the other rows see.
    """

    heads: Heads
    softmax_address: Value
    head: Value
    """Counted from the task's first."""
    first_slot: Value
    tile: Value
    start: Value
    stop: Value

    @property
    def state(self) -> tuple[Value, ...]:
        return (*self.heads.state, *self[1:])

    def rebuilt(self, *state: Value) -> Pass:
        split = len(self.heads.state)
        return Pass(self.heads.rebuilt(*state[:split]), *state[split:])

    @property
    def spec(self) -> DecodeSpec:
        return self.heads.spec

    @property
    def softmax(self) -> OnlineSoftmax:
        return self.spec.softmax_at(self.softmax_address)

    def columns(self) -> tuple[Value, Value, int]:
        """The range of the vectors of scores that hold these keys."""
        return (self.start - self.tile) & -self.spec.lanes, self.stop - self.tile, self.spec.lanes

    def keys_at(self, column: Value) -> Value:
        return self.heads.positions_from(self.tile + column)

    def range_of(self, row: Index) -> tuple[Value, Value]:
        """The keys of this pass that a row's range covers."""
        rows, slot = self.heads.rows, self.first_slot + row
        start, stop = (end.to(I32) for end in self.heads.span_of(KeyRange(self.start, self.stop)))
        return maximum(rows.starts.get(slot), start), minimum(rows.stops.get(slot), stop)

    def key_rows(self, tensor: str) -> KeyRows:
        group = self.heads.group
        rows, shift = group.key_rows(tensor), self.head * group.job[f"{tensor}_head"]
        if isinstance(rows, StridedRows):
            return StridedRows(rows.first + shift, rows.stride)
        return LocatedRows(self.heads.located[tensor].shifted(-self.tile), shift)

    def in_place(self, tensor: str) -> Source:
        prefetcher = self.prefetcher(half="kv".index(tensor))
        return Source(self.heads.group.columns(tensor), self.key_rows(tensor), prefetcher.take)

    def prefetcher(self, half: int) -> LinePrefetcher:
        """Each of the two products fetches half a tile's worth of rows.

        From pages, the heads share out the whole next tile in the order of its addresses, since
        memory is slow to start on a new page. Else they are the next head's, or the next tile's.
        """
        group, size, one = self.heads.group, self.spec.block_kv, constant(I64, 1)
        if self.spec.is_paged:
            key_rows, first_row = self._replace(head=one - 1).key_rows, self.head * size
            first_row = first_row + half * (size // 2)
            return LinePrefetcher(group, key_rows, self.tile + size, first_row, self.heads.count)
        key_rows, tile = self._following()
        return LinePrefetcher(group, key_rows, tile, half * (size // 2), one)

    def fetch_first_rows(self) -> None:
        """Into the first-level cache, for the next two products, which would start by waiting."""
        group, (key_rows, tile) = self.heads.group, self._following()
        for tensor, rows, first in (("v", self.key_rows, self.start), ("k", key_rows, tile)):
            for at in range(_FIRST_ROWS):
                row = rows(tensor).at(minimum(first + at, group.length - 1))
                for line in group.columns(tensor).lines(row, group.size_of(tensor)):
                    prefetch(line)

    def _following(self) -> tuple[Callable[[str], KeyRows], Value]:
        """The rows of the next head, and its tile."""
        is_last = (self.head + 1).equals(self.heads.count)
        key_rows = self._replace(head=select(is_last, 0, self.head + 1)).key_rows
        return key_rows, select(is_last, self.tile + self.spec.block_kv, self.tile)

    def change(self, grid: Grid, new: Callable[[Value, int, Value], Value]) -> None:
        """Replaces each vector by `new(old, row, column)`."""
        with loop(*self.columns()) as column:
            for row in range(self.spec.pass_rows):
                grid.put(row, column, new(grid.get(row, column, self.spec.lanes), row, column))


# The two products, and the softmax between them


@outlined
def _multiply_keys(step: Pass, *, source: Callable[[Pass, str], Source] = Pass.in_place) -> None:
    """scores = Q K^T."""
    spec, mma, group = step.spec, step.spec.mma, step.heads.group
    k, key_rows, lines_ahead = source(step, "k")
    queries, scale = step.heads.queries.from_row(step.first_slot), score_scale(spec, group.job)
    width = spec.lanes * mma.depth
    unrolled = width * (_UNROLL if k.contiguous else 1)
    run = max(width, best_widened(k.dtype))
    runs = -(-min(spec.head_size, unrolled) // run)
    with _key_steps(step, key_rows) as key:
        rows = [key_rows.at(minimum(key + at, step.stop - 1)) for at in range(spec.pass_keys)]
        product = mma.new_tile(spec.vector, spec.pass_rows, spec.pass_keys)
        assert isinstance(product, RegisterTile)
        lines = lines_ahead(spec.pass_keys // 2)

        def add_columns(first: Value, count: int) -> None:
            for at in range(0, count, run):
                fetch_share(lines, at // run, runs)
                columns = (first + at, min(run, count - at), spec.vector, mma)
                loaded = zip(*(k.vectors(row, *columns) for row in rows), strict=True)
                for number, keys in enumerate(loaded):
                    column = first // mma.depth + (at // mma.depth + number * spec.lanes)
                    product.add_product(partial(queries.get, column=column, lanes=spec.lanes), keys)
                    product.settle()

        in_runs(0, spec.head_size, unrolled, add_columns)
        cells, keys = product.cells(), min(spec.pass_keys, spec.lanes)
        for first in range(0, len(cells), spec.lanes):
            batch = cells[first : first + spec.lanes]
            scores = mma.scale_scores(sum_each([sums for _, _, sums in batch]), scale)
            for at in range(0, len(batch), keys):
                row, column, _ = batch[at]
                step.heads.scores.put(row, key - step.tile + column, part(scores, at, keys))


@contextmanager
def _key_steps(step: Pass, rows: KeyRows) -> Iterator[Value]:
    """Loops over the first keys of the register tiles.

    A processor that sees a load move by a steady stride fetches along it, far past a page's end,
    which wastes a third of the bandwidth. So pages are visited in the order of a Gray code.
    """
    size = step.spec.pass_keys
    if not isinstance(rows, LocatedRows):
        with loop(step.start, step.stop, size) as key:
            yield key
        return
    with loop(0, constant(I64, 1) << bit_length((step.stop - step.start - 1) // size)) as number:
        key = step.start + (number ^ (number >> 1)) * size
        with when(key < step.stop):
            yield key


@outlined
def _weigh_scores(step: Pass) -> None:
    spec, heads, (start, stop, lanes) = step.spec, step.heads, step.columns()
    ranges = [step.range_of(row) for row in range(spec.pass_rows)]
    scores, weights = (
        Grid(it.buffer.viewed(spec.vector), 1, it.pitch // lanes)
        for it in (heads.scores, heads.weights)
    )

    def hide(vector: Value, row: int, scores: Value) -> Value:
        return within_range(scores, step.keys_at(vector * lanes), *ranges[row])

    vectors = (start // lanes, ceil_divide(stop, lanes))
    step.softmax.update(spec.pass_rows, vectors, scores, weights, heads.rescale, hide)


@outlined
def _multiply_values(step: Pass, *, source: Callable[[Pass, str], Source] = Pass.in_place) -> None:
    """output = output * rescale + weights V. V's lanes hold columns, so the product is an FMA."""
    spec, heads, lanes = step.spec, step.heads, step.spec.lanes
    v, value_rows, lines_ahead = source(step, "v")
    chunk = spec.pass_vectors * lanes if v.contiguous else lanes
    # All the chunks together fetch one key ahead for every two that they read.
    keys_per_fetch = 2 * -(-spec.value_size // chunk)
    period = min(1 << (keys_per_fetch.bit_length() - 1), _UNROLL) if v.contiguous else 1
    # As in `_key_steps`: with a load of its own for each key of a page, none has a stride.
    unrolled = _UNROLL if v.contiguous and isinstance(value_rows, LocatedRows) else period

    def add_columns(first: Value, count: int) -> None:
        product = RegisterTile(fma, spec.vector, spec.pass_rows, -(-count // lanes))

        def add_keys(key: Value, keys: int) -> None:
            for offset in range(keys):
                if offset % period == 0:
                    lines = lines_ahead(int(keys == unrolled))
                fetch_share(lines, offset % period, period)
                row, column = value_rows.at(key + offset), key + offset - step.tile
                values = v.vectors(row, first, count, spec.vector)
                product.add_product(partial(heads.weights.get, column=column), values)
                product.settle()

        in_runs(step.start, step.stop, unrolled, add_keys)
        cells = [(vector, row, sums) for row, vector, sums in product.cells()]
        step.softmax.accumulate(first // lanes, cells, heads.rescale)

    in_runs(0, spec.value_size, chunk, add_columns)


@outlined
def _multiply_values_carefully(step: Pass) -> None:
    """The same sums in the same order, but a hidden value is left out even if it is not finite."""
    spec, heads = step.spec, step.heads
    v, value_rows = heads.group.columns("v"), step.key_rows("v")
    with loop(0, spec.pass_rows) as row:

        def add_columns(first: Value, count: int) -> None:
            sums = Variable(constant(spec.vector, 0))
            with loop(step.start, step.stop) as key:
                values = v.read(value_rows.at(key), first, count, spec.vector)
                added = fma(heads.weights.get(row, key - step.tile), values, sums.value)
                hidden = heads.scores.get(row, key - step.tile).equals(-math.inf)
                sums.set(select(hidden, sums.value, added))
            step.softmax.accumulate(first // spec.lanes, [(0, row, sums.value)], heads.rescale)

        in_runs(0, spec.value_size, spec.lanes, add_columns)


# What the options do to the scores and the weights


@outlined
def _read_masks(step: Pass) -> Value:
    """Widens the masks into the addends, and says whether they leave any key visible."""
    spec, heads = step.spec, step.heads
    shows = Variable(constant(I1.vector(spec.lanes), 0))
    with loop(0, spec.pass_rows) as row:
        row_of = partial(heads.rows.address, slot=step.first_slot + row)
        with heads.runs_of(KeyRange(step.start, step.stop)) as (place, keys):
            addends = heads.addends.from_row(row).from_column(place - step.tile - keys.start)
            widen_masks(spec, heads.group.job, row_of, keys, addends.buffer, shows)
    return any_lane(shows.value)


@outlined
def _apply_mask_mod(step: Pass) -> Value:
    """Hides more keys in the addends, and says whether any is left."""
    shows = Variable(constant(I1.vector(step.spec.lanes), 0))

    def decide(evaluation: Evaluation, old: Value, keys: Value, row: Value) -> Value:
        addends = within_range(old, keys, *step.range_of(row))
        visible = addends.differs(-math.inf)
        shown = evaluation.result(visible) & visible
        shows.set(shows.value | shown)
        return select(shown, addends, -math.inf)

    _evaluate(step, "mask_mod", step.heads.addends, decide)
    return any_lane(shows.value)


@outlined
def _adjust_scores(step: Pass) -> None:
    def adjust(evaluation: Evaluation, old: Value, keys: Value, row: Value) -> Value:
        return evaluation.given({"score": old}).result(constant(I1, 0))

    _evaluate(step, "adjustment", step.heads.scores, adjust)


@outlined
def _apply_score_mod(step: Pass) -> None:
    def modify(evaluation: Evaluation, old: Value, keys: Value, row: Value) -> Value:
        scores = within_range(old, keys, *step.range_of(row))
        visible = scores.differs(-math.inf)
        return select(visible, evaluation.given({"score": scores}).result(visible), scores)

    _evaluate(step, "score_mod", step.heads.scores, modify)


def _evaluate(
    step: Pass, name: str, grid: Grid, new: Callable[[Evaluation, Value, Value, Value], Value]
) -> None:
    """Replaces each vector by `new(evaluation, old, keys, row)`, with all but the score given."""
    spec, group = step.spec, step.heads.group

    def run(evaluation: Evaluation, is_usual: bool) -> None:
        of_call = evaluation.given({"b": group.entry, "offset": group.offset})
        with loop(0, spec.pass_rows) as row:
            of_row = of_call.given(step.heads.rows.leaves(step.first_slot + row))
            with loop(*step.columns()) as column:
                keys, old = step.keys_at(column), grid.get(row, column, spec.lanes)
                grid.put(row, column, new(of_row.given({"kv": keys}), old, keys, row))

    evaluating(getattr(spec, name), group.job[name], spec.vector, run)


@outlined
def _drop_weights(step: Pass) -> None:
    """Only with `kv_indices`: any other call with dropout takes the prefill kernel."""
    dropout, rows = DROPOUT.at(step.heads.group.job.dropout), step.heads.rows

    def dropped(old: Value, row: int, column: Value) -> Value:
        low, high = (half.get(step.first_slot + row) for half in rows.dropout_keys)
        is_kept = score_hash(low, high, step.keys_at(column)) >= dropout.threshold.to(I32)
        return select(is_kept, old * dropout.gain.to(step.spec.scalar), 0)

    step.change(step.heads.weights, dropped)


@outlined
def _scale_scores(step: Pass) -> None:
    """K's scales multiply the scores, which is less work than multiplying K."""
    scales = _gather_scales(step, "k")
    step.change(step.heads.scores, lambda old, row, column: old * scales(column))


@outlined
def _scale_weights(step: Pass) -> None:
    """V's scales multiply the weights. A hidden key's weight stays 0 whatever its scale."""
    scales, scores, lanes = _gather_scales(step, "v"), step.heads.scores, step.spec.lanes

    def scaled(old: Value, row: int, column: Value) -> Value:
        return select(scores.get(row, column, lanes).equals(-math.inf), old, old * scales(column))

    step.change(step.heads.weights, scaled)


def _gather_scales(step: Pass, tensor: str) -> Callable[[Value], Value]:
    spec, scales, rows = step.spec, step.heads.scales, step.key_rows(f"{tensor}_scale")
    dtype, done = spec.scale_of(tensor), Variable(step.start)
    assert dtype
    if isinstance(rows, StridedRows):
        with when(rows.stride.equals(dtype.size)):
            side_by_side = Columns({}, tensor, Access(dtype, contiguous=True))
            done.set(step.stop - (step.stop - step.start) % spec.lanes)
            with loop(step.start, done.value, spec.lanes) as key:
                prefetch(rows.at(key + 2 * spec.block_kv))
                read = side_by_side.read(rows.at(key), 0, spec.lanes, spec.vector)
                scales.put(key - step.tile, read)

    def gather(first: Value, count: int) -> None:
        numbers = [read_number(spec, rows.at(first + at), dtype) for at in range(count)]
        scales.put(first - step.tile, from_lanes(numbers))

    in_runs(done.value, step.stop, 4, gather)
    return partial(scales.get, lanes=spec.lanes)
