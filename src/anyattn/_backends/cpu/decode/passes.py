"""One pass: a few rows of one head over the keys `[start, stop)` of one tile.

Column 0 of the scores is the tile's first key, wherever `start` lies, so each key always meets the
same lane and a row's bits do not depend on what the other rows see.
"""

from __future__ import annotations

from typing import NamedTuple

from anyattn._backends.cpu.addressing import HeadGroup, KeyRows, StridedRows
from anyattn._backends.cpu.decode.layout import DecodeSpec, Partials, Scratch
from anyattn._jit.flow import loop
from anyattn._jit.ir import I32, Value, maximum, minimum
from anyattn._jit.memory import Buffer
from anyattn._jit.vectors import lane_numbers


class Pass(NamedTuple):
    group: HeadGroup
    """The task's first."""
    scratch: Scratch
    partials: Partials
    """From the pass's first row."""
    head: Value
    """Counted from the task's first key/value head."""
    first_row: Value
    tile: Value
    start: Value
    stop: Value

    @property
    def spec(self) -> DecodeSpec:
        return self.scratch.layout.spec

    def columns(self) -> tuple[Value, Value, int]:
        """The range of the vectors of scores that hold these keys."""
        lanes = self.spec.lanes
        return (self.start - self.tile) & -lanes, self.stop - self.tile, lanes

    def keys_at(self, column: Value) -> Value:
        return lane_numbers(I32.vector(self.spec.lanes)) + (self.tile + column).to(I32)

    def range_of(self, row: Value | int) -> tuple[Value, Value]:
        """The keys of this pass that a row's range covers."""
        rows, slot = self.scratch.rows, self.first_row + row
        return (
            maximum(rows.starts.get(slot), self.start.to(I32)),
            minimum(rows.stops.get(slot), self.stop.to(I32)),
        )

    def key_rows(self, tensor: str) -> KeyRows:
        """Good for the keys of this tile and the next, and one more."""
        shift = self.head * self.group.job[f"{tensor}_head"]
        rows = self.group.key_rows(tensor)
        if isinstance(rows, StridedRows):
            return StridedRows(rows.first + shift, rows.stride)
        return _LocatedRows(self.scratch.located[tensor].shifted(-self.tile), shift)


class _LocatedRows(NamedTuple):
    addresses: Buffer
    shift: Value

    def at(self, key: Value) -> Value:
        return self.addresses.get(key) + self.shift


def locate_keys(group: HeadGroup, scratch: Scratch, tile: Value) -> None:
    """Reads the block table once for all the passes of a tile."""
    last = group.length() - 1
    rows = {tensor: group.key_rows(tensor) for tensor in scratch.located}
    with loop(0, 2 * group.spec.block_kv + 1) as at:
        for tensor, addresses in scratch.located.items():
            addresses.put(at, rows[tensor].at(minimum(tile + at, last)))
