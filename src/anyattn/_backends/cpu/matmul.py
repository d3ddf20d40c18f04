"""The register tile under every matrix product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from anyattn._jit.avx512 import add_pair_products
from anyattn._jit.flow import Variable, in_runs
from anyattn._jit.ir import Index, Type, Value, constant, fma
from anyattn._jit.memory import Grid
from anyattn._jit.processor import finish_first

_UNROLL = 4


class Scalars(Protocol):
    def get(self, row: Index, column: Index) -> Value: ...


class RegisterTile:
    """`rows` x `columns` vectors of sums, which start from zero and stay in registers."""

    def __init__(self, vector: Type, rows: int, columns: int, *, in_pairs: bool = False) -> None:
        self._multiply_add = add_pair_products if in_pairs else fma
        self.sums = [[Variable(constant(vector, 0)) for _ in range(columns)] for _ in range(rows)]

    def add_product(self, left: Callable[[int], Value], right: Sequence[Value]) -> None:
        """Adds `left(row) * right[column]` to every sum. The left operands share one register."""
        for row, sums in enumerate(self.sums):
            factor = left(row)
            for total, other in zip(sums, right, strict=True):
                total.set(self._multiply_add(factor, other, total.value))

    def add_products(
        self,
        steps: Index,
        left: Scalars,
        right: Grid,
        *,
        transpose_left: bool,
        meanwhile: Callable[[Value], None] | None = None,
    ) -> None:
        """Adds a matrix product, step by step in order. `left` holds scalars, to be broadcast.

        `meanwhile` gets the number of every few steps.
        """

        def add_steps(first: Value, count: int) -> None:
            if meanwhile and count == _UNROLL:
                meanwhile(first)
            for step in (first + offset for offset in range(count)):
                self.add_product(
                    partial(left.get, step) if transpose_left else partial(left.get, column=step),
                    [right.get(step, column) for column in range(len(self.sums[0]))],
                )

        in_runs(0, steps, _UNROLL, add_steps)

    def settle(self) -> None:
        """Keeps the next step's loads from taking the registers of this one."""
        for sums in self.sums:
            finish_first([total.value for total in sums])

    def cells(self) -> list[tuple[int, int, Value]]:
        """Each `(row, column, sum)`."""
        return [
            (row, column, total.value)
            for row, sums in enumerate(self.sums)
            for column, total in enumerate(sums)
        ]
