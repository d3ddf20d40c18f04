"""The backward kernel's spec, and what it adds to the prefill kernel's scratch memory."""

from __future__ import annotations

from dataclasses import dataclass

from anyattn._backends.cpu.prefill import layout as prefill
from anyattn._backends.cpu.spec import Access
from anyattn._core.dtypes import DType, sum_dtype
from anyattn._jit.ir import I64, POINTER
from anyattn._jit.memory import Arena, Buffer, Grid, Record

_NOTES = Record(finite_keys=POINTER)
# The keys of the current tile for which a strip holds gradients of the addends.
_HELD = Record(start=I64, stop=I64)


@dataclass(frozen=True)
class BackwardSpec(prefill.PrefillSpec):
    grad_out: Access
    grad_lse: DType | None
    grad_masks: tuple[tuple[str, bool], ...]
    """The names of the wanted gradients, and whether each has a separate sum for each key."""
    grad_sinks: bool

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


class Layout(prefill.Layout):
    spec: BackwardSpec

    def _reserve_more(self, shared: Arena, strip: Arena) -> None:
        spec, tile = self.spec, self.panel_rows * self.spec.strip_vectors
        self.more_notes = shared.reserve(I64, len(_NOTES.fields))
        self.score_gradients = shared.reserve(spec.vector, tile)
        self.slopes = {
            name: shared.reserve(spec.vector, tile)
            for name in ("adjustment", "score_mod")
            if getattr(spec, name)
        }
        self.key_sums = shared.reserve(spec.scalar, self.panel_rows * self.key_pitch)
        self.value_sums = shared.reserve(spec.scalar, self.panel_rows * self.value_pitch)
        self.finite_keys = shared.reserve(spec.scalar, self.panel_rows * self.key_pitch)

        self.query_vectors = -(-spec.head_size // spec.lanes)
        self.value_vectors = -(-spec.value_size // spec.lanes)
        self.held = strip.reserve(I64, len(_HELD.fields))
        self.delta = strip.reserve(spec.vector, spec.strip_vectors)
        self.poison = strip.reserve(spec.vector, spec.strip_vectors)
        self.upstream = strip.reserve(spec.vector, spec.value_size * spec.strip_vectors)
        self.upstream_rows = strip.reserve(spec.vector, spec.strip_rows * self.value_vectors)
        self.query_rows = strip.reserve(spec.vector, spec.strip_rows * self.query_vectors)
        self.addend_gradients = strip.reserve(spec.vector, tile * bool(spec.grad_masks))


class TileGradients:
    """A thread's gradients for the tile at hand."""

    def __init__(self, scratch: prefill.Scratch) -> None:
        layout, address = scratch.layout, scratch.address
        assert isinstance(layout, Layout)
        self.layout, self.spec, width = layout, layout.spec, layout.spec.strip_vectors
        self.notes = _NOTES.at(layout.more_notes.within(address).address)
        self.scores = Grid(layout.score_gradients.within(address), width)
        self.slopes = {name: Grid(it.within(address), width) for name, it in layout.slopes.items()}
        self.keys = Grid(layout.key_sums.within(address), layout.key_pitch)
        self.values = Grid(layout.value_sums.within(address), layout.value_pitch)
        self.spare_keys = Grid(layout.finite_keys.within(address), layout.key_pitch)

    @property
    def finite_keys(self) -> Grid:
        """The key panel, or a copy of it with zeros for what is not finite."""
        return Grid(Buffer(self.notes.finite_keys, self.spec.scalar), self.layout.key_pitch)


class StripGradients:
    """A strip's further state. Its `output` sums the gradients of the queries.

    `upstream`, the gradient of the output, and `delta` are already divided by the row's total, so
    that the weights need not be. `upstream_rows` is kept finite, or a zero weight would pass a NaN
    to keys that its row does not see; `poison` is NaN for such a row, and else zero.
    """

    def __init__(self, layout: Layout, strip: prefill.Strip) -> None:
        address, width = strip.address, layout.spec.strip_vectors
        self.held = _HELD.at(layout.held.within(address).address)
        self.delta = layout.delta.within(address)
        self.poison = layout.poison.within(address)
        self.upstream = Grid(layout.upstream.within(address), width)
        self.upstream_rows = Grid(layout.upstream_rows.within(address), layout.value_vectors)
        self.query_rows = Grid(layout.query_rows.within(address), layout.query_vectors)
        self.addends = Grid(layout.addend_gradients.within(address), width)
