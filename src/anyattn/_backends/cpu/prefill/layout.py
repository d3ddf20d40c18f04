"""The prefill kernel's spec, and the scratch memory of one thread."""

from __future__ import annotations

from dataclasses import dataclass

from anyattn._backends.cpu.rows import RowLayout, RowTable
from anyattn._backends.cpu.spec import AttentionSpec
from anyattn._jit.convert import stored_type
from anyattn._jit.ir import I64, POINTER, Index, Value
from anyattn._jit.memory import CACHE_LINE, Arena, Grid, Record, round_up

MOST_SPLIT_ROWS = 256
"""A group with more rows has enough tasks, and its splits would take too much memory."""
_SPLIT_KEYS = 1024

# What one subroutine leaves for another.
_NOTES = Record(
    mask_shows_keys=I64,
    shown_start=I64,
    shown_stop=I64,
    values_not_finite=I64,
    coming_group=I64,
    coming_row=I64,
    ends_task=I64,
    coming_k=I64,
    coming_v=I64,
    coming_stop=I64,
    coming_share=I64,
    strip_to_open=POINTER,
    strip_to_close=POINTER,
)
# A strip's rows in its group, and how many vectors they fill.
_EXTENT = Record(first_row=I64, stop_row=I64, width=I64)


@dataclass(frozen=True)
class PrefillSpec(AttentionSpec):
    strip_vectors: int
    """Vectors of queries in a strip: the columns of the register tile."""
    tile_rows: int
    """Keys, or value columns, in the register tile."""

    @property
    def strip_rows(self) -> int:
        return self.strip_vectors * self.lanes

    @property
    def output_size(self) -> int:
        """The columns that a strip sums for each row."""
        return self.value_size

    @property
    def keys_in_place(self) -> bool:
        """Whether K needs no panel, since its product can take it as it lies."""
        as_stored = (
            self.head_size % 2 == 0 if self.in_pairs else stored_type(self.k.dtype) == self.scalar
        )
        return as_stored and self.k.contiguous and not self.scale_of("k")

    @property
    def split_keys(self) -> int:
        return round_up(_SPLIT_KEYS, self.block_kv)

    def tile_rows_at(self, width: int) -> int:
        """A strip one vector wide needs more rows to hide the latency of a multiply-add."""
        return max(self.tile_rows, 8) if width == 1 else self.tile_rows


class Layout:
    """One tile of keys and values, one tile of scores, and then any number of strips.

    Register tiles may overrun the keys or value columns in use. They land in padding, and what
    they compute from it is never read.
    """

    def __init__(self, spec: PrefillSpec) -> None:
        self.spec = spec
        overrun = max(spec.tile_rows_at(1), spec.lanes)
        keys = spec.block_kv + overrun
        self.panel_rows, self.overrun = keys, overrun
        self.key_pitch = self._pitch(spec.key_words)
        self.value_pitch = self._pitch(spec.value_size)
        self.mask_pitch = round_up(keys, spec.lanes)

        arena = Arena()
        self.keys = arena.reserve(spec.scalar, keys * self.key_pitch * (not spec.keys_in_place))
        self.values = arena.reserve(spec.scalar, keys * self.value_pitch)
        self.scores = arena.reserve(spec.vector, keys * spec.strip_vectors)
        self.addends = arena.reserve(
            spec.scalar, spec.strip_rows * self.mask_pitch * bool(spec.masks)
        )
        self.shown = arena.reserve(
            spec.vector.as_int, keys * spec.strip_vectors * bool(spec.mask_mod)
        )
        self.notes = arena.reserve(I64, len(_NOTES.fields))

        strip = Arena()
        self.rows = RowLayout(strip, spec, spec.strip_rows)
        self.extent = strip.reserve(I64, len(_EXTENT.fields))
        self.peak = strip.reserve(spec.vector, spec.strip_vectors)
        self.total = strip.reserve(spec.vector, spec.strip_vectors)
        self.correction = strip.reserve(spec.vector, spec.strip_vectors)
        self.queries = strip.reserve(spec.vector, spec.key_words * spec.strip_vectors)
        self.output = strip.reserve(
            spec.vector, round_up(spec.output_size, overrun) * spec.strip_vectors
        )
        self.partial_size = round_up(
            (2 + spec.output_size) * spec.strip_vectors * spec.vector.size, CACHE_LINE
        )
        self._reserve_more(arena, strip)
        self.first_strip, self.strip_size = arena.size, strip.size

    def _reserve_more(self, shared: Arena, strip: Arena) -> None:
        """For kernels that build on this one."""

    def _pitch(self, size: int) -> int:
        """An odd number of cache lines, so that walking down a column uses every cache set."""
        line = CACHE_LINE // self.spec.scalar.size
        return round_up(round_up(size, self.overrun), line) | line


class Scratch:
    def __init__(self, layout: Layout, address: Value) -> None:
        self.layout, self.address = layout, address
        self.keys = Grid(layout.keys.within(address), layout.key_pitch)
        self.values = Grid(layout.values.within(address), layout.value_pitch)
        self.scores = Grid(layout.scores.within(address), layout.spec.strip_vectors)
        self.addends = Grid(layout.addends.within(address), layout.mask_pitch)
        self.shown = Grid(layout.shown.within(address), layout.spec.strip_vectors)
        self.notes = _NOTES.at(layout.notes.within(address).address)

    def strip(self, number: Index) -> Strip:
        layout = self.layout
        return Strip(layout, self.address + (layout.first_strip + number * layout.strip_size))


class Strip:
    """The state of a few vectors of query rows."""

    def __init__(self, layout: Layout, address: Value) -> None:
        self.address = address
        self.rows = RowTable(layout.rows, address)
        self.extent = _EXTENT.at(layout.extent.within(address).address)
        self.peak = layout.peak.within(address)
        self.total = layout.total.within(address)
        self.correction = layout.correction.within(address)
        self.queries = Grid(layout.queries.within(address), layout.spec.strip_vectors)
        self.output = Grid(layout.output.within(address), layout.spec.strip_vectors)
