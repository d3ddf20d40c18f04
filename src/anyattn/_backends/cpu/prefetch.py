"""Brings the next keys and values into the second-level cache while a kernel multiplies.

Packing and storing do no arithmetic, so they would wait for memory with the processor idle. A burst
of prefetches fills the miss queue, and most are dropped, so they are spread among the products.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, zip_longest

from anyattn._backends.cpu.addressing import HeadGroup, KeyRows
from anyattn._backends.cpu.register_tiles import UNROLL
from anyattn._backends.cpu.rows import RowTable
from anyattn._jit.flow import Variable, loop, when
from anyattn._jit.ir import I64, POINTER, Index, Value, as_value, minimum, select
from anyattn._jit.memory import (
    CACHE_LINE,
    Arena,
    Buffer,
    Record,
    keep_order,
    power_of_two_within,
    prefetch,
)

_BURST_LINES = 4
_CURSOR = Record(
    # The next tile's group of heads, its first rows of K and V not yet fetched, and its end.
    group=I64,
    k=I64,
    v=I64,
    stop=I64,
    keys_per_strip=I64,
    # The addresses of the rows to be loaded and stored next.
    q_rows=POINTER,
    q_count=I64,
    out_rows=POINTER,
    out_count=I64,
    # The next task's first row, or -1 until the last strip of this task.
    task_row=I64,
)


class TilePrefetcher:
    """For the kernels that work in strips: each strip fetches its share of the next tile."""

    def __init__(self, group: HeadGroup, arena: Arena) -> None:
        self._group, self._cursor = group, arena.fields(_CURSOR)

    def aim_at_tile(self, group: Value, first_key: Value, keys_per_strip: Value) -> None:
        stop = first_key + self._group.spec.block_kv
        self._cursor.update(group=group, k=first_key, v=first_key, stop=stop)
        self._cursor.put("keys_per_strip", keys_per_strip)

    def aim_at_rows(self, tensor: str, rows: RowTable, count: Value) -> None:
        self._cursor.put(f"{tensor}_rows", rows.addresses[tensor].address)
        self._cursor.put(f"{tensor}_count", count)

    def aim_at_task(self, first_row: Value) -> None:
        self._cursor.put("task_row", first_row)

    def take_keys(self, tensor: str, tile_rows: int) -> Callable[[Value], None]:
        """One strip's share of K or V, as a function for a product to call with its steps."""
        cursor, group = self._cursor, self._next_group()
        rows, columns, size = group.key_rows(tensor), group.columns(tensor), group.size_of(tensor)
        first = cursor[tensor]
        stop = minimum(first + cursor.keys_per_strip, minimum(cursor.stop, group.length))
        cursor.put(tensor, stop)
        # A product has this many steps for each key of a tile. A long row comes in several bursts.
        steps = max(1, size // (tile_rows * group.spec.mma.depth))
        lines = len(columns.lines(rows.at(first), size))
        bursts = power_of_two_within(min(lines // _BURST_LINES, steps // UNROLL))
        period, burst = power_of_two_within(steps) // bursts, Variable(first * bursts)
        burst_lines = -(-lines // bursts)

        def fetch_at(step: Value) -> None:
            with when((burst.value < stop * bursts) & (step & (period - 1)).equals(0)):
                skipped = burst.value % bursts * (burst_lines * CACHE_LINE)
                _fetch(columns.lines(rows.at(burst.value // bursts) + skipped, size)[:burst_lines])
                burst.set(burst.value + 1)

        return fetch_at

    def fetch_rows(self, first: Value, count: int) -> None:
        """Some of the queries to be loaded next, and of the outputs to be stored next."""
        cursor, own = self._cursor, self._group
        for tensor in ("q", "out"):
            with loop(first, minimum(first + count, cursor[f"{tensor}_count"])) as slot:
                row = Buffer(cursor[f"{tensor}_rows"], POINTER).get(slot)
                _fetch(own.columns(tensor).lines(row, own.size_of(tensor)))
        with when(cursor.task_row >= 0):
            group, start, size = self._next_group(), cursor.task_row + first, own.job.group
            with loop(start, minimum(start + count, group.rows)) as number:
                row = group.query_row("q", group.kv_head * size + number % size, number // size)
                _fetch(own.columns("q").lines(row, own.size_of("q")))

    def _next_group(self) -> HeadGroup:
        return HeadGroup(self._group.spec, self._group.job, self._cursor.group)


class LinePrefetcher:
    """For decode: a line at a time, from K and V in turn, and `heads` rows of each key."""

    def __init__(
        self,
        group: HeadGroup,
        key_rows: Callable[[str], KeyRows],
        tile: Value,
        first_row: Index,
        heads: Value,
    ) -> None:
        """`key_rows` are those of the first head, and `first_row` counts from the tile's start."""
        self._group, self._heads = group, heads
        self._last = minimum(tile + group.spec.block_kv, group.length - 1)
        first_row = as_value(first_row, I64)
        self._key, self._head = Variable(tile + first_row // heads), Variable(first_row % heads)
        self._rows = {tensor: key_rows(tensor) for tensor in "kv"}

    def take(self, count: int) -> list[Value]:
        """The cache lines of the next rows, for `fetch_share`."""
        group, lines = self._group, list[Value]()
        for _ in range(count):
            head = self._head.value
            key = minimum(self._key.value, self._last)
            rows = {it: self._rows[it].at(key) + head * group.job[f"{it}_head"] for it in "kv"}
            # A row that starts within a line shares it with the row before, which has fetched it.
            streams = [
                group.columns(tensor).lines(row + (CACHE_LINE - 1), group.size_of(tensor))
                for tensor, row in rows.items()
            ]
            if group.spec.kv_indices:
                lines += rows.values()
            lines += [line for line in chain(*zip_longest(*streams)) if line is not None]
            wraps = (head + 1).equals(self._heads)
            self._head.set(select(wraps, 0, head + 1))
            self._key.set(key + wraps.to(I64))
        return lines


def fetch_keys(group: HeadGroup, head: Value, first: Value, count: Value) -> None:
    """In one burst, for the head that lies so many after the group's."""
    with loop(first, minimum(first + count, group.length)) as key:
        for tensor in "kv":
            row = group.key_rows(tensor).at(key) + head * group.job[f"{tensor}_head"]
            _fetch(group.columns(tensor).lines(row, group.size_of(tensor)))


def fetch_share(lines: Sequence[Value], share: int, shares: int) -> None:
    keep_order()  # Or LLVM gathers a loop's prefetches into one burst.
    _fetch(lines[len(lines) * share // shares : len(lines) * (share + 1) // shares])


def _fetch(lines: Sequence[Value]) -> None:
    for line in lines:
        prefetch(line, level=2)
