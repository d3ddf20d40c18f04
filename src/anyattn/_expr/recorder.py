"""Collects the nodes of one expression while a function runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anyattn._core.arrays import Array
from anyattn._core.dtypes import DType
from anyattn._core.errors import InputError
from anyattn._expr.nodes import MAX_OPERATIONS, Expression, Function, Kind, Node, TableType
from anyattn._expr.precision import settle

Borrow = Callable[[str, Any], Array]


class Recorder:
    def __init__(self, name: str, borrow: Borrow, dtype_of: Callable[[DType], Any]) -> None:
        self.name = name
        self.dtype_of = dtype_of
        """What `.dtype` gives, so that the function can pass it to its own framework."""
        self.nodes: list[Node] = []
        self._borrow = borrow
        self._positions: dict[Node, int] = {}
        self._operations = 0
        self._numbers: list[int | float] = []
        self._tables: list[Array] = []
        self._finished = False

    def add(self, node: Node) -> int:
        """The node's position. An equal node is recorded once."""
        if self._finished:
            raise stale_value(self.name)
        position = self._positions.setdefault(node, len(self.nodes))
        if position == len(self.nodes):
            self.nodes.append(node)
            self._operations += bool(node.arguments) and node.op not in ("wrap", "narrow")
            if self._operations > MAX_OPERATIONS:
                raise InputError(
                    f"{self.name} has more than {MAX_OPERATIONS} operations; compute the rest "
                    "beforehand and look it up through anyattn.table"
                )
        return position

    def capture_number(self, value: int | float) -> int:
        """Equal numbers get separate slots, or the structure would depend on the values."""
        self._numbers.append(value)
        return len(self._numbers) - 1

    def capture_table(self, table: Array) -> int:
        self._tables.append(table)
        return len(self._tables) - 1

    def borrow(self, array: Any) -> Array:
        table = self._borrow(f"an array in {self.name}", array)
        dtype = table.form.dtype
        if dtype.kind == "other" or not table.form.device.startswith(("cpu", "cuda", "webgpu")):
            raise InputError(
                f"an array in {self.name} must hold booleans, integers or floats in host memory "
                f"or on q's GPU, got {dtype} on device {table.form.device}"
            )
        return table

    def finish(self, result: int, scores: Kind) -> Function:
        self._finished = True
        types = tuple(TableType(table.form.dtype, len(table.form.shape)) for table in self._tables)
        expression = Expression(*settle(tuple(self.nodes), result, scores), types)
        return Function(self.name, expression, tuple(self._numbers), tuple(self._tables))


def stale_value(name: str) -> InputError:
    return InputError(
        f"{name} uses a traced value from another call; compute it from the function's arguments"
    )
