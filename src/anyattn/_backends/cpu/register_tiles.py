"""Tiles of sums that stay in registers during a product: one class for each kind of instruction."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol

from anyattn._jit import amx, neon
from anyattn._jit.flow import Variable, in_runs, loop, stack_slot
from anyattn._jit.ir import Index, Type, Value, constant
from anyattn._jit.memory import Buffer, Grid
from anyattn._jit.processor import finish_first
from anyattn._jit.vectors import shuffle

Meanwhile = Callable[[Value], None]
"""Other work to spread through a product. It gets the number of every few steps."""
Cell = tuple[int, int, Value]
"""`(row, column, sums)`."""

UNROLL = 4


class Scalars(Protocol):
    def get(self, row: Index, column: Index) -> Value: ...


class Sums(Protocol):
    """`rows` x `columns` vectors, which start from zero."""

    def add_products(
        self, steps: Index, left: Scalars, right: Grid, meanwhile: Meanwhile | None = None
    ) -> None:
        """Adds `left[row, step] * right[step, column]`, step by step in order."""

    def cells(self) -> Iterable[Cell]: ...


class RegisterTile:
    """For an instruction that works lane by lane. Each left operand is broadcast."""

    def __init__(
        self, multiply_add: Callable[..., Value], vector: Type, rows: int, columns: int
    ) -> None:
        self._multiply_add = multiply_add
        self.sums = [[Variable(constant(vector, 0)) for _ in range(columns)] for _ in range(rows)]

    def add_product(self, left: Callable[[int], Value], right: Sequence[Value]) -> None:
        """Adds `left(row) * right[column]` to every sum. The left operands share one register."""
        for row, sums in enumerate(self.sums):
            factor = left(row)
            for cell, other in zip(sums, right, strict=True):
                cell.set(self._multiply_add(factor, other, cell.value))

    def add_products(
        self, steps: Index, left: Scalars, right: Grid, meanwhile: Meanwhile | None = None
    ) -> None:
        def add_steps(first: Value, count: int) -> None:
            if meanwhile and count == UNROLL:
                meanwhile(first)
            for step in (first + offset for offset in range(count)):
                factors = [right.get(step, column) for column in range(len(self.sums[0]))]
                self.add_product(partial(left.get, column=step), factors)

        in_runs(0, steps, UNROLL, add_steps)

    def settle(self) -> None:
        """Keeps the next step's loads from taking the registers of this one."""
        for sums in self.sums:
            finish_first([cell.value for cell in sums])

    def cells(self) -> list[Cell]:
        return [
            (row, column, cell.value)
            for row, sums in enumerate(self.sums)
            for column, cell in enumerate(sums)
        ]


class BfmmlaTile:
    """A register holds two rows of two lanes, and an instruction takes two steps."""

    def __init__(self, vector: Type, rows: int, columns: int) -> None:
        self._squares = RegisterTile(neon.add_matrix_product, vector, rows // 2, 2 * columns)
        self._columns = columns

    def add_products(
        self, steps: Index, left: Scalars, right: Grid, meanwhile: Meanwhile | None = None
    ) -> None:
        assert isinstance(left, Grid) and left.step == 1
        with loop(0, steps, 2) as step:
            if meanwhile:
                meanwhile(step)
            lanes = [
                shuffle(right.get(step, column), right.get(step + 1, column), picks)
                for column in range(self._columns)
                for picks in ((0, 4, 1, 5), (2, 6, 3, 7))
            ]

            def two_rows(pair: int) -> Value:
                upper, lower = (left.get(2 * pair + at, step, 2) for at in range(2))
                return shuffle(upper, lower, range(4))

            self._squares.add_product(two_rows, lanes)

    def cells(self) -> Iterator[Cell]:
        for pair, squares in enumerate(self._squares.sums):
            for column, at in itertools.product(range(self._columns), range(2)):
                low, high = (square.value for square in squares[2 * column : 2 * column + 2])
                yield 2 * pair + at, column, shuffle(low, high, [2 * at + n for n in (0, 1, 4, 5)])


class AmxTile:
    """Up to 2 x 2 tile registers of sums, beside two for each operand. A product takes 16 steps."""

    _LEFT, _RIGHT = 4, 6

    def __init__(self, vector: Type, rows: int, columns: int) -> None:
        assert rows <= 2 * amx.ROWS and columns <= 2
        self._vector, self._bands, self._columns = vector, range(rows // amx.ROWS), range(columns)
        for band, column in itertools.product(self._bands, self._columns):
            amx.zero(2 * band + column)

    def add_products(
        self, steps: Index, left: Scalars, right: Grid, meanwhile: Meanwhile | None = None
    ) -> None:
        assert isinstance(left, Grid) and left.step == 1
        with loop(0, steps, amx.ROWS) as step:
            for band, column in itertools.product(self._bands, self._columns):
                if column == 0:
                    corner = left.from_row(band * amx.ROWS).from_column(step)
                    _load(self._LEFT + band, corner, streams=True)
                if band == 0:
                    _load(self._RIGHT + column, right.from_row(step).from_column(column))
                amx.add_product(2 * band + column, self._LEFT + band, self._RIGHT + column)
            if meanwhile:
                for at in range(0, amx.ROWS, UNROLL):
                    meanwhile(step + at)

    def store(self, result: Grid) -> None:
        for band in self._bands:
            self._store_band(band, result.from_row(band * amx.ROWS))

    def cells(self) -> Iterator[Cell]:
        """One band at a time, since Windows needs a library's probe for a page of stack."""
        vector, width = self._vector, len(self._columns)
        stored = Grid(Buffer(stack_slot(vector, amx.ROWS * width), vector), width)
        for band in self._bands:
            self._store_band(band, stored)
            for row, column in itertools.product(range(amx.ROWS), self._columns):
                yield band * amx.ROWS + row, column, stored.get(row, column)

    def _store_band(self, band: int, result: Grid) -> None:
        stride = result.pitch * self._vector.size
        for column in self._columns:
            amx.store_tile(2 * band + column, result.buffer.at(column), stride)


def _load(tile: int, corner: Grid, *, streams: bool = False) -> None:
    stride = corner.pitch * corner.buffer.type.size
    amx.load_tile(tile, corner.buffer.address, stride, streams=streams)
