"""What decode's steps work on: a task's heads and scratch memory, and a pass of a few rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from anyattn._backends.cpu.abi import attention_job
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
from anyattn._backends.cpu.outlining import outlined
from anyattn._backends.cpu.prefetch import LinePrefetcher
from anyattn._backends.cpu.rows import KeyRange, RowTable
from anyattn._backends.cpu.softmax import STATISTICS, OnlineSoftmax, score_scale
from anyattn._backends.cpu.spec import AttentionSpec
from anyattn._jit.flow import Variable, in_runs, loop, when
from anyattn._jit.ir import (
    I32,
    I64,
    POINTER,
    Index,
    Value,
    ceil_divide,
    constant,
    maximum,
    minimum,
    select,
)
from anyattn._jit.memory import Arena, Buffer, Fields, Grid, prefetch, round_up, store
from anyattn._jit.vectors import lane_numbers

MAX_SLOTS = 128
"""The rows of one task, each group's rounded up to whole passes."""
_SPLIT_KEYS = 512
_FIRST_ROWS = 4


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
        group, size = self.heads.group, self.spec.block_kv
        if not self.spec.is_paged:
            return LinePrefetcher(group, *self._following(), half * (size // 2), constant(I64, 1))
        key_rows, first_row = self._replace(head=constant(I64, 0)).key_rows, self.head * size
        first_row = first_row + half * (size // 2)
        return LinePrefetcher(group, key_rows, self.tile + size, first_row, self.heads.count)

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
