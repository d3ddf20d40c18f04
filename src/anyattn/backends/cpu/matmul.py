"""The register tile under every matrix product."""

from __future__ import annotations

from collections.abc import Callable

from anyattn.codegen.flow import Variable, in_runs
from anyattn.codegen.ir import Index, Type, Value, constant, fma


class RegisterTile:
    """`rows` x `columns` vectors of sums, which start from zero and stay in registers."""

    def __init__(self, vector: Type, rows: int, columns: int) -> None:
        self.sums = [[Variable(constant(vector, 0)) for _ in range(columns)] for _ in range(rows)]

    def add_products(
        self,
        steps: tuple[Index, Index],
        left: Callable[[Value, int], Value],
        right: Callable[[Value, int], Value],
        unroll: int,
    ) -> None:
        """Adds `left(step, row) * right(step, column)` for each step in order.

        The right operands of a step are held in registers; the left ones pass through one.
        """

        def add_steps(first: Value, count: int) -> None:
            for step in (first + offset for offset in range(count)):
                held = [right(step, column) for column in range(len(self.sums[0]))]
                for row, sums in enumerate(self.sums):
                    factor = left(step, row)
                    for total, other in zip(sums, held, strict=True):
                        total.set(fma(factor, other, total.value))

        in_runs(*steps, unroll, add_steps)

    def cells(self) -> list[tuple[int, int, Value]]:
        """Each `(row, column, sum)`."""
        return [
            (row, column, total.value)
            for row, sums in enumerate(self.sums)
            for column, total in enumerate(sums)
        ]
