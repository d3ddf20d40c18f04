"""The two shapes of product in prefill and backward, each covered with register tiles."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from anyattn._backends.cpu.register_tiles import UNROLL, Cell, Meanwhile, Scalars, Sums
from anyattn._backends.cpu.strips import Tile
from anyattn._jit.flow import Variable, loop, when
from anyattn._jit.ir import Index, Value
from anyattn._jit.memory import Grid, power_of_two_within


class _Product(NamedTuple):
    """left x right, for a left side of `rows` x `steps`."""

    rows: Index
    steps: Index
    left_from: Callable[[Value], Scalars]
    """It is called once for each register tile, with the first row."""
    right: Grid
    finish: Callable[[Value, Iterable[Cell]], None]
    """Takes some whole rows of sums, and the number of the first."""
    meanwhile: Meanwhile | None = None


def dot_rows(
    tile: Tile,
    width: int,
    shape: tuple[Value, int],
    left_from: Callable[[Value], Scalars],
    right: Grid,
    result: Grid,
    finish: Callable[[Value, Value, int], Value],
    meanwhile: Meanwhile | None = None,
) -> None:
    """result = finish(left x right, row, vector), for a left side of that `shape`."""

    def put(first: Value, cells: Iterable[Cell]) -> None:
        for row, vector, sums in cells:
            result.from_row(first).put(row, vector, finish(sums, first + row, vector))

    _multiply(tile, width, _Product(*shape, left_from, right, put, meanwhile))


def sum_over_keys(
    tile: Tile,
    width: int,
    panel: Grid,
    weights: Grid,
    keys: tuple[Value, Value, Value],
    finish: Callable[[Value, Iterable[Cell]], None],
    meanwhile: Meanwhile | None = None,
) -> None:
    """Gives `finish` panel^T weights, some columns at a time. `keys` starts a `Shown`."""
    spec, mma, (start, stop, panel_row) = tile.spec, tile.spec.mma, keys
    columns = tile.by_column if mma.takes_matrices else panel.transposed
    left = columns.from_column(mma.steps_between(start - panel_row, start))
    shape, right = (spec.output_size, mma.steps_over(start, stop)), weights.from_row(1 - mma.span)
    _multiply(tile, width, _Product(*shape, left.from_row, right, finish, meanwhile))


def _multiply(tile: Tile, width: int, product: _Product) -> None:
    mma, height = tile.spec.mma, tile.spec.tile_rows_at(width)
    new_tile = partial(mma.new_tile, tile.spec.vector, height, width)
    if mma.store_tile:
        _sweep_overlapped(product, new_tile, height, mma.store_tile, Grid(tile.stored_sums, width))
    else:
        _sweep_in_turn(product, new_tile, height)


def _sweep_in_turn(product: _Product, new_tile: Callable[[], Sums], height: int) -> None:
    """Finishes each register tile before the next starts."""
    with loop(0, product.rows, height) as first:
        tile = new_tile()
        tile.add_products(product.steps, product.left_from(first), product.right, product.meanwhile)
        product.finish(first, tile.cells())


def _sweep_overlapped(
    product: _Product,
    new_tile: Callable[[], Sums],
    height: int,
    store: Callable[[Sums, Grid], None],
    stored: Grid,
) -> None:
    """Finishes each tile from memory while the matrix unit multiplies the next."""
    finished, ready = Variable(0), Variable(0)
    calls = product.steps // UNROLL if isinstance(product.steps, int) else height // 2
    share = max(2, power_of_two_within(height // calls))

    def finish_share() -> None:
        first = finished.value
        sums = stored.from_row(first & (height - 1))
        cells = itertools.product(range(share), range(stored.pitch))
        product.finish(first, [(row, column, sums.get(row, column)) for row, column in cells])
        finished.set(first + share)

    def finish_rest() -> None:
        with loop(finished.value, ready.value, share):
            finish_share()

    def meanwhile(step: Value) -> None:
        if product.meanwhile:
            product.meanwhile(step)
        with when(finished.value < ready.value):
            finish_share()

    with loop(0, product.rows, height) as first:
        tile = new_tile()
        tile.add_products(product.steps, product.left_from(first), product.right, meanwhile)
        finish_rest()
        store(tile, stored)
        ready.set(first + height)
    finish_rest()
