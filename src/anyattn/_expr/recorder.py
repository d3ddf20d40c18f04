"""Collects one expression while a function runs, as a path through the tree of all traces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anyattn._core.arrays import Array
from anyattn._core.dtypes import DType
from anyattn._core.errors import InputError
from anyattn._expr.nodes import MAX_OPERATIONS, Expression, Function, Kind, Node, TableType
from anyattn._expr.precision import settle

Borrow = Callable[[str, Any], Array]

DEVICES = ("cpu", "cuda", "webgpu", "meta")

MAX_REMEMBERED = 20_000
"""The tree is dropped when it has this many entries, which take about 8 MB."""


class State:
    """All that a trace has recorded so far, apart from its captured values.

    `known` maps a node or a table's type to the next state, an operation to its outcome, and a
    result to the finished expression. An entry follows from the state and its key alone and is
    never changed, so threads share the tree without a lock.
    """

    __slots__ = ("entry", "known", "parent")

    def __init__(self, parent: State | None = None, entry: Node | TableType | None = None) -> None:
        self.parent, self.entry = parent, entry
        self.known: dict[Any, Any] = {}

    def remember(self, key: Any, value: Any) -> Any:
        _Tree.size += 1
        if _Tree.size > MAX_REMEMBERED:
            forget()
        return self.known.setdefault(key, value)

    def after(self, entry: Node | TableType) -> State:
        state: State = self.known.get(entry) or self.remember(entry, State(self, entry))
        return state


class _Tree:
    root, size = State(), 0


def forget() -> None:
    """Traces that are under way finish in the old tree."""
    _Tree.root, _Tree.size = State(), 0


# Nothing is known here, so a value that outlives its trace always reaches the check in `add`.
_FINISHED = State()


class Recorder:
    """A remembered operation only moves `state` on and extends `numbers`."""

    lesson: Any = None
    """What is being learnt about an operation that is not yet remembered."""
    _written: _Written | None = None
    _last_borrowed: tuple[Any, Array] | None = None

    def __init__(self, name: str, borrow: Borrow, dtype_of: Callable[[DType], Any]) -> None:
        self.name = name
        self.dtype_of = dtype_of
        """What `.dtype` gives, so that the function can pass it to its own framework."""
        self.state = _Tree.root
        self.numbers: list[int | float] = []
        """Equal numbers get separate slots, or the structure would depend on the values."""
        self.tables: list[Array] = []
        self._borrow = borrow

    @property
    def nodes(self) -> list[Node]:
        return self._write_out().nodes

    def _write_out(self) -> _Written:
        if self.state is _FINISHED:
            raise stale_value(self.name)
        self._written = self._written or _Written()
        self._written.reach(self.state)
        return self._written

    def add(self, node: Node) -> int:
        """The node's position. An equal node is recorded once."""
        written = self._write_out()
        if node not in written.positions:
            self.state = self.state.after(node)
            written.reach(self.state)
        if written.operations > MAX_OPERATIONS:
            raise InputError(
                f"{self.name} has more than {MAX_OPERATIONS} operations; compute the rest "
                "beforehand and look it up through anyattn.table"
            )
        return written.positions[node]

    def capture_table(self, table: Array) -> int:
        if self.state is _FINISHED:
            raise stale_value(self.name)
        dtype, shape, _, _ = table.form
        state = self.state.known.get((dtype, len(shape)))  # Equal to the `TableType`, and quicker.
        self.state = state or self.state.after(TableType(dtype, len(shape)))
        self.tables.append(table)
        return len(self.tables) - 1

    def borrow(self, array: Any) -> Array:
        """Look-ups often come in pairs, as in `ids[q_idx] == ids[kv_idx]`, and borrow once."""
        if (last := self._last_borrowed) and last[0] is array:
            return last[1]
        table = self._borrow(f"an array in {self.name}", array)
        dtype, _, _, device = table.form
        if dtype.kind == "other" or not device.startswith(DEVICES):
            raise InputError(
                f"an array in {self.name} must hold booleans, integers or floats in host memory "
                f"or on q's GPU, got {dtype} on device {device}"
            )
        self._last_borrowed = array, table
        return table

    def finish(self, result: int, scores: Kind) -> Function:
        expression = self.state.known.get((result, scores))
        if expression is None:
            types = tuple(TableType(it.form.dtype, len(it.form.shape)) for it in self.tables)
            expression = Expression(*settle(tuple(self.nodes), result, scores), types)
            self.state.remember((result, scores), expression)
        self.state = _FINISHED
        fields = self.name, expression, tuple(self.numbers), tuple(self.tables)
        return tuple.__new__(Function, fields)


class _Written:
    """The nodes on the way to a state. Only what is not yet remembered needs them."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.positions: dict[Node, int] = {}
        self.operations = 0
        self._state: State | None = None

    def reach(self, state: State) -> None:
        entries, earlier = [], state
        while earlier is not self._state and earlier.parent:
            entries.append(earlier.entry)
            earlier = earlier.parent
        self._state = state
        for node in reversed(entries):
            if isinstance(node, Node):
                self.positions[node] = len(self.nodes)
                self.nodes.append(node)
                self.operations += bool(node.arguments) and node.op not in ("wrap", "narrow")


def stale_value(name: str) -> InputError:
    return InputError(
        f"{name} uses a traced value from another call; compute it from the function's arguments"
    )
