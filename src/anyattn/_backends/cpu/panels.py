"""Packs a tile of K or V, and a strip's weights, as the operands that an `Mma` takes.

Row 0 of a panel is the tile's first key.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from anyattn._backends.cpu.addressing import Scaling, read_number
from anyattn._backends.cpu.masking import FiniteCheck, finite_or_zero
from anyattn._backends.cpu.rows import KeyRange
from anyattn._backends.cpu.strips import StripSpec, Tile
from anyattn._jit.flow import in_runs, loop, when
from anyattn._jit.ir import Value, clamp, maximum, minimum, splat
from anyattn._jit.memory import Grid
from anyattn._jit.vectors import transpose

_VECTORS_PER_RUN = 16


class Panel(NamedTuple):
    """A tile of K or V as operands."""

    tensor: str
    grid: Grid
    sums_keys: bool
    """A lane then holds one column of `depth` keys, and else `depth` columns of one key."""


def pack_panels(tile: Tile, keys: KeyRange, panels: Sequence[Panel], finite: Grid) -> Value:
    """Says whether the last panel, which is summed over the keys, holds an infinity or a NaN.

    A zero factor would not keep a hidden NaN out of a matrix product. So if it does, it is packed
    again into `finite`, with zeros in their place.
    """
    spec, check, last = tile.spec, FiniteCheck(tile.spec), panels[-1]
    for tensor, scales in tile.scales.items():
        dtype, rows = spec.scale_of(tensor), tile.group.key_rows(f"{tensor}_scale")
        assert dtype
        with loop(*keys) as key:
            scale = read_number(spec, rows.at(key), dtype)
            if tensor == last.tensor:
                check.watch(splat(scale, spec.lanes))
                scale = finite_or_zero(scale)
            scales.put(key - keys.start, scale)
    pack(tile, keys, panels, check.watch)
    with when(check.failed):
        pack(tile, keys, [last._replace(grid=finite)], finite_or_zero, 1)
    if spec.mma.takes_matrices:
        _transpose_panel(tile, keys, last)
    return check.failed


def pack(
    tile: Tile,
    keys: KeyRange,
    panels: Sequence[Panel],
    treat_last: Callable[[Value], Value],
    vectors: int = _VECTORS_PER_RUN,
) -> None:
    spec, mma, group = tile.spec, tile.spec.mma, tile.group

    def scaling(tensor: str, key: Value) -> Scaling:
        return (lambda values, *_: values) if tensor in tile.scales else group.scaling(tensor, key)

    def pack_row(panel: Panel, members: Sequence[Value], row: Value) -> None:
        tensor, grid, columns = panel.tensor, panel.grid.from_row(row), group.columns(panel.tensor)
        treat = treat_last if panel is panels[-1] else lambda values: values
        sources = [(group.key_rows(tensor).at(it), scaling(tensor, it)) for it in members]
        per_lane = mma.depth // len(members)
        width = spec.lanes * per_lane

        def read(row: Value, column: Value, count: int) -> Value:
            if panel.sums_keys:
                return columns.read(row, column, count, spec.vector)
            return columns.operands(row, column, count, spec)

        def copy(first: Value, count: int) -> None:
            for at in range(0, count, width):
                part = (first + at, min(width, count - at))
                values = [treat(scaled(read(row, *part), *part)) for row, scaled in sources]
                packed = mma.pack_keys(*values) if panel.sums_keys else values[0]
                grid.put(0, first // per_lane + at // per_lane, packed)

        in_runs(0, group.size_of(tensor), width * (vectors if columns.contiguous else 1), copy)

    with loop(keys.start & -mma.depth, keys.stop, mma.depth) as first:
        # At either end, the nearest key stands in for one that is missing.
        members = [first + at for at in range(mma.depth)]
        members[:-1] = [maximum(key, keys.start) for key in members[:-1]]
        members[1:] = [minimum(key, keys.stop - 1) for key in members[1:]]
        for panel in panels:
            if panel.sums_keys:
                pack_row(panel, members, first // mma.depth - keys.start // mma.depth)
            else:
                for key in members:
                    pack_row(panel, [key], key - keys.start)


def _transpose_panel(tile: Tile, keys: KeyRange, panel: Panel) -> None:
    """Fills whole blocks of `tile.by_column`, in which the nearest step stands in again."""
    mma, lanes = tile.spec.mma, tile.spec.lanes
    early = keys.start % mma.span // mma.depth
    last = (keys.stop - 1) // mma.depth - keys.start // mma.depth
    with loop(0, mma.steps_over(*keys), lanes) as first:
        rows = [panel.grid.from_row(clamp(first + at - early, 0, last)) for at in range(lanes)]
        with loop(0, tile.group.size_of(panel.tensor), lanes) as column:
            for at, steps in enumerate(transpose([row.get(0, column, lanes) for row in rows])):
                tile.by_column.from_row(column).put(at, first, steps)


def pack_weights(
    spec: StripSpec, weights: Grid, keys: KeyRange, round: Callable[[Value], Value]
) -> None:
    """Turns weights into operands, from the first row of their memory on.

    A key that is missing from a block weighs nothing.
    """
    mma, vectors = spec.mma, range(spec.strip_vectors)
    early, size, steps = keys.start % mma.span, keys.stop - keys.start, mma.steps_over(*keys)
    for missing in ((-early, 0), (size, steps * mma.depth - early)):
        with loop(*missing) as row:
            for vector in vectors:
                weights.put(row, vector, 0)
    with loop(0, steps) as step:
        members = weights.from_row(step * mma.depth - early)
        for vector in vectors:
            rounded = (round(members.get(at, vector)) for at in range(mma.depth))
            weights.put(step + (1 - mma.span), vector, mma.pack_keys(*rounded))
