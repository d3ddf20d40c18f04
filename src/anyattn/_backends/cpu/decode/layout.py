"""The decode kernel's spec, and the memory that it works in."""

from __future__ import annotations

from dataclasses import dataclass

from anyattn._backends.cpu.rows import RowLayout, RowTable
from anyattn._backends.cpu.spec import AttentionSpec
from anyattn._jit.ir import I64, POINTER, Index, Value
from anyattn._jit.memory import Arena, Buffer, Grid, round_up

_SPLIT_KEYS = 512
MAX_SLOTS = 128
"""The rows of one task, each group's rounded up to whole passes."""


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


class Layout:
    def __init__(self, spec: DecodeSpec) -> None:
        self.spec = spec
        self.query_pitch = round_up(spec.key_words, spec.lanes)
        self.score_pitch = round_up(spec.block_kv + spec.pass_keys, spec.lanes) + spec.lanes
        self.value_vectors = -(-spec.value_size // spec.lanes)
        # One row's result over one split: its peak, its total by lanes, and its summed values.
        self.partial_pitch = 2 + self.value_vectors

        arena = Arena()
        self.rows = RowLayout(arena, spec, MAX_SLOTS)
        self.scores = arena.reserve(spec.scalar, spec.pass_rows * self.score_pitch)
        self.weights = arena.reserve(spec.scalar, spec.pass_rows * self.score_pitch)
        self.corrections = arena.reserve(spec.vector, spec.pass_rows)
        self.addends = arena.reserve(spec.scalar, spec.pass_rows * self.score_pitch)
        self.scales = arena.reserve(spec.scalar, self.score_pitch)
        self.flag = arena.reserve(I64, 1)
        # With pages: where each key of this tile and the next one lies.
        tensors = ("k", "v", *(name for name, _ in spec.scales if name != "q_scale"))
        self.located = {
            name: arena.reserve(POINTER, 2 * spec.block_kv + 1) for name in tensors if spec.is_paged
        }
        self.queries = arena.reserve(spec.scalar, 0)

    def scratch_size(self, slots: int) -> int:
        """After the queries come the partials of a lone split, and one more row to merge into."""
        row_size = self.query_pitch * self.spec.scalar.size
        return self.queries.offset + slots * row_size + self.partials_size(slots + 1)

    def partials_size(self, slots: int) -> int:
        return slots * self.partial_pitch * self.spec.vector.size


class Scratch:
    def __init__(self, layout: Layout, address: Value) -> None:
        self.layout, self.address = layout, address
        self.rows = RowTable(layout.rows, address)
        self.scores = Grid(layout.scores.within(address), layout.score_pitch)
        self.weights = Grid(layout.weights.within(address), layout.score_pitch)
        self.corrections = layout.corrections.within(address)
        self.addends = Grid(layout.addends.within(address), layout.score_pitch)
        self.scales = layout.scales.within(address)
        self.located = {name: region.within(address) for name, region in layout.located.items()}
        self.mask_shows_keys = layout.flag.within(address)
        self.queries = Grid(layout.queries.within(address), layout.query_pitch)


class Partials:
    """The running results of a split's rows. A peak is the same in every lane."""

    def __init__(self, layout: Layout, address: Value) -> None:
        self.layout, self.address = layout, address
        self.peaks = Grid(Buffer(address, layout.spec.vector), layout.partial_pitch)
        self.totals = self.peaks.from_column(1)
        self.sums = self.peaks.from_column(2)

    def from_row(self, row: Index) -> Partials:
        return Partials(self.layout, self.peaks.from_row(row).buffer.address)
