"""The forward-mode kernel: prefill, with the tangents of its results from the same pass.

With weights P and the scores' tangent `dS = dQ K + Q dK`, the tangent of the lse is the mean
`sum(P dS)`, and that of the output is `(P dS) V + P dV - mean * out`. Both are sums over the keys
under the weights, so online softmax rescales them with the output. That makes six products a tile.

The tangents of q, k and v come in through the job's views of their gradients, and those of the
results leave through `grad_out` and `grad_lse`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from anyattn._backends.cpu import prefill
from anyattn._backends.cpu.abi import Task, define_kernel
from anyattn._backends.cpu.addressing import Columns
from anyattn._backends.cpu.mma import FMA
from anyattn._backends.cpu.outlining import outlined
from anyattn._backends.cpu.panels import Panel, pack, pack_panels
from anyattn._backends.cpu.rows import KeyRange
from anyattn._backends.cpu.scores import (
    Shown,
    compute_scores,
    dropping,
    unless_hidden,
    with_dropout_gain,
)
from anyattn._backends.cpu.softmax import score_scale
from anyattn._backends.cpu.spec import Access
from anyattn._backends.cpu.strips import Place, QueryBlock, Strip, StripSpec, Tile
from anyattn._jit.elementary import LN_2
from anyattn._jit.flow import Variable, in_runs, loop, when
from anyattn._jit.ir import I1, Value, constant, fma, select
from anyattn._jit.memory import Grid, round_up


class TangentAccess(NamedTuple):
    """What a jvp kernel depends on, beyond the forward one. An absent tangent costs nothing."""

    grad_q: Access | None
    grad_k: Access | None
    grad_v: Access | None


@dataclass(frozen=True)
class JvpSpec(StripSpec):
    grad_q: Access | None
    grad_k: Access | None
    grad_v: Access | None

    @property
    def moves_scores(self) -> bool:
        return bool(self.grad_q or self.grad_k)

    @property
    def keys_in_place(self) -> bool:
        return False

    @property
    def row_tensors(self) -> list[str]:
        return [*super().row_tensors, "grad_out", "grad_lse", *["grad_q"] * bool(self.grad_q)]


@dataclass(frozen=True)
class JvpProgram:
    """A unit of work is `unit_rows` rows of one group of heads. The last rows go first."""

    spec: JvpSpec

    def emit(self) -> None:
        define_kernel(self._attend)

    def _attend(self, task: Task) -> None:
        tile = JvpTile(self.spec, task.job, task.scratch, task.group)
        stop_unit = tile.group.sequence.row_units - task.first_unit
        block = QueryBlock(tile, JvpStrip, (stop_unit - task.unit_count, stop_unit))
        after = Place(task.group)

        with block.visible_tiles(after) as tile_keys:
            is_packed, lost_values = Variable(constant(I1, 0)), Variable(constant(I1, 0))
            with block.strips_that_see(tile_keys, after) as (strip, seen):
                with when(seen.start.equals(strip.rows.keys.start)):
                    _open_with_tangents(strip)
                with unless_hidden(strip, tile_keys, seen) as keys:
                    with when(~is_packed.value):
                        lost_values.set(
                            prefill.pack_tile(tile, *tile_keys) | _pack_tangents(tile, *tile_keys)
                        )
                        is_packed.set(1)
                    self._take_in(strip, keys, lost_values.value)
                with when(seen.stop.equals(strip.rows.keys.stop)):
                    _close_with_tangents(strip)

        with block.strips() as strip, when(~strip.rows.sees_keys):
            _open_with_tangents(strip)
            _close_with_tangents(strip)

    def _take_in(self, strip: JvpStrip, keys: Shown, lost_values: Value) -> None:
        spec, rows = self.spec, (keys.panel_row, keys.size)
        compute_scores(strip, keys)
        with when(lost_values):
            prefill.add_lost_values(strip, keys, "v", strip.softmax.output)
            if spec.grad_v:
                prefill.add_lost_values(strip, keys, "grad_v", strip.tangent.output)
        strip.at_its_width(prefill.weigh_scores, keys.size)
        if spec.moves_scores:
            strip.at_its_width(_multiply_for_scores, *rows)
        if spec.moves_scores or spec.dropout:
            _weigh_tangents(strip, keys.start, keys.size)
        strip.at_its_width(prefill.multiply_values, keys.start, keys.stop, keys.panel_row)
        strip.at_its_width(_multiply_for_output, *rows)


class JvpTile(Tile):
    spec: JvpSpec

    def __init__(self, spec: JvpSpec, job: Value, scratch: Value, group: Value) -> None:
        super().__init__(spec, job, scratch, group)
        arena, keys, width = self.arena, spec.panel_rows, spec.strip_vectors
        self.score_tangents = arena.grid(spec.vector, keys, width)
        functions = [name for name in ("adjustment", "score_mod") if getattr(spec, name)]
        self.slopes = {name: arena.grid(spec.vector, keys, width) for name in functions}
        panels = {"k": (spec.grad_k, self.keys), "v": (spec.grad_v, self.values)}
        self.tangents = {
            name: arena.grid(spec.scalar, keys, panel.pitch)
            for name, (access, panel) in panels.items()
            if access
        }


class JvpStrip(Strip):
    """In `tangent`, `row_sum` is `sum(P dS)` and `output` is `(P dS) V + P dV`."""

    tile: JvpTile
    spec: JvpSpec

    def __init__(self, tile: JvpTile, address: Value) -> None:
        super().__init__(tile, address)
        arena, spec, width = self.arena, tile.spec, tile.spec.strip_vectors
        self.query_tangents = arena.grid(spec.vector, spec.head_size if spec.grad_q else 0, width)
        vectors = (spec.statistics + round_up(spec.value_size, spec.overrun)) * width
        self.tangent = spec.softmax_at(arena.buffer(spec.vector, vectors).address)


@outlined
def _open_with_tangents(strip: JvpStrip) -> None:
    spec = strip.spec
    strip.open_strip()
    strip.tangent.reset(strip.width)
    if spec.grad_q:
        with loop(0, strip.width) as vector:
            scale = strip.with_query_scales(vector, score_scale(spec, strip.group.job))
            strip.load_transposed("grad_q", vector, strip.query_tangents, scale)


@outlined
def _pack_tangents(tile: JvpTile, start: Value, stop: Value) -> Value:
    """Says whether any tangent of V was not finite, and so became a zero in the panel."""
    keys, lost_values = KeyRange(start, stop), constant(I1, 0)
    if grid := tile.tangents.get("k"):
        pack(tile, keys, [Panel("grad_k", grid, sums_keys=False)], lambda values: values)
    if grid := tile.tangents.get("v"):
        lost_values = pack_panels(tile, keys, [Panel("grad_v", grid, sums_keys=True)], grid)
    return lost_values


@outlined
def _multiply_for_scores(strip: JvpStrip, first: Value, count: Value, *, width: int) -> None:
    """dS = K dQ^T + dK Q^T."""
    spec, tile, rows = strip.spec, strip.tile, strip.spec.tile_rows_at(width)
    terms: list[tuple[Grid, Grid]] = [(tile.keys, strip.query_tangents)] if spec.grad_q else []
    terms += [(tile.tangents["k"], strip.queries)] if spec.grad_k else []
    with loop(0, count, rows) as key:
        product = FMA.new_tile(spec.vector, rows, width)
        for keys, queries in terms:
            product.add_products(spec.head_size, keys.from_row(first + key), queries)
        for row, vector, sums in product.cells():
            tile.score_tangents.from_row(key).put(row, vector, sums)


@outlined
def _weigh_tangents(strip: JvpStrip, start: Value, count: Value) -> None:
    """Turns dS into `P dS` and sums that. Dropout comes after the sum, as it does for P."""
    spec, tile, means = strip.spec, strip.tile, strip.tangent.row_sum
    with loop(0, strip.width) as vector:
        dropped, total = dropping(strip, vector), Variable(constant(spec.vector, 0))

        def weigh(first: Value, keys: int) -> None:
            for row in (first + at for at in range(keys)):
                weight = tile.scores.get(row, vector)
                if spec.dropout:
                    tile.scores.put(row, vector, dropped(start + row, weight))
                if not spec.moves_scores:
                    continue
                tangent = tile.score_tangents.get(row, vector)
                if spec.scores_in_base_2:
                    tangent = tangent * LN_2
                for slopes in tile.slopes.values():
                    tangent = tangent * slopes.get(row, vector)
                # A hidden key, or its tangent, may be NaN.
                weighted = select(weight.equals(0), 0, weight * tangent)
                total.set(total.value + weighted)
                tile.score_tangents.put(row, vector, dropped(start + row, weighted))

        in_runs(0, count, 4, weigh)
        means.put(0, vector, fma(means.get(0, vector), strip.rescale.get(vector), total.value))


@outlined
def _multiply_for_output(strip: JvpStrip, first: Value, count: Value, *, width: int) -> None:
    """tangent = tangent * rescale + V^T (P dS) + dV^T P."""
    spec, tile, rows = strip.spec, strip.tile, strip.spec.tile_rows_at(width)
    terms: list[tuple[Grid, Grid]] = [(tile.tangents["v"], tile.scores)] if spec.grad_v else []
    terms += [(tile.values, tile.score_tangents)] if spec.moves_scores else []
    with loop(0, spec.value_size, rows) as column:
        product = FMA.new_tile(spec.vector, rows, width)
        for values, weights in terms:
            left = values.from_row(first).from_column(column).transposed
            product.add_products(count, left, weights)
        strip.tangent.accumulate(column, product.cells(), strip.rescale)


@outlined
def _close_with_tangents(strip: JvpStrip) -> None:
    spec, output = strip.spec, strip.softmax.output
    prefill.close_strip(strip)
    with loop(0, strip.width) as vector:
        sinks = strip.gather("sinks", vector, spec.sinks) if spec.sinks else None
        normaliser = strip.softmax.finish(vector, sinks).normaliser
        mean = strip.tangent.row_sum.get(0, vector) * normaliser
        strip.scatter("grad_lse", vector, mean)
        with loop(0, spec.value_size) as column:
            sums = strip.tangent.output.get(column, vector)
            output.put(column, vector, fma(-mean, output.get(column, vector), sums))
        columns = Columns(strip.group.job, "grad_out", spec.out)
        strip.store_output(vector, with_dropout_gain(strip, normaliser), columns, "grad_out")
