"""An expression's structure, which changes a kernel, and its captured values, which do not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

from anyattn._core.arrays import Array
from anyattn._core.dtypes import BFLOAT16, FLOAT16, INT8, INT16, INT32, UNSIGNED, DType

MAX_OPERATIONS = 512

Kind = Literal["bool", "int", "float", "double"]
"""An int is int64, a float float32 and a double float64."""
FLOATS = ("float", "double")

Precision = Literal["loose", "typed", "exact"]
"""A loose float may be computed at the scores' precision or better, and a typed one needs its own
kind. An exact one decides something, so it must also give every result that its kind can hold, such
as 15 for log2(32768), and no product may be fused into a sum."""

NARROW = (FLOAT16, BFLOAT16, INT8, INT16, INT32, *UNSIGNED[:3])
"""The dtypes that are kept in a wider kind."""

SMOOTH = -1
"""The `slot` of a comparison that joins the pieces of a continuous function."""

LEAVES = ("score", "b", "h", "q", "kv", "offset")


class Node(NamedTuple):
    """One step. Below, floats include doubles.

    | op | arguments |
    | --- | --- |
    | a name in LEAVES, number | none; `slot` says which number |
    | literal | none; `slot` is its value. Vectors and derivatives have these |
    | lookup | one int for each axis; `slot` says which table |
    | add sub mul floordiv mod minimum maximum; neg abs | ints or floats, of the node's kind |
    | div pow; exp exp2 expm1 log log2 log10 tanh sqrt floor round sin cos | floats |
    | detach | a float, which it gives back with no slope |
    | power | a base of the node's kind and an int, not negative if the base is an int |
    | less less_equal equal | two ints or two floats |
    | and or xor; not | bools or ints, of the node's kind |
    | where | a bool and two of the node's kind |
    | cast | one of another kind |
    | wrap | an int, to be brought into the range of `NARROW[slot]` |
    | narrow | a float, to be rounded to `NARROW[slot]` |
    """

    op: str
    kind: Kind
    arguments: tuple[int, ...] = ()
    """Positions of earlier nodes."""
    slot: int = 0
    precision: Precision = "loose"


class TableType(NamedTuple):
    dtype: DType
    rank: int


@dataclass(frozen=True, eq=False, init=False)
class Expression:
    """Equal expressions are one object, so hashing and comparing take constant time."""

    nodes: tuple[Node, ...]
    result: int
    tables: tuple[TableType, ...]

    def __new__(
        cls, nodes: tuple[Node, ...], result: int, tables: tuple[TableType, ...]
    ) -> Expression:
        new = super().__new__(cls)
        vars(new).update(nodes=nodes, result=result, tables=tables)
        return _EXPRESSIONS.setdefault((nodes, result, tables), new)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self.nodes, self.result, self.tables)


_EXPRESSIONS: WeakValueDictionary[tuple[Any, ...], Expression] = WeakValueDictionary()


class Function(NamedTuple):
    """An expression with the values that it captured in one call."""

    name: str
    expression: Expression
    numbers: tuple[int | float, ...]
    tables: tuple[Array, ...]
    """Their contents may change between two calls that get the same `Function`."""


def table_name(function: str, slot: int) -> str:
    """In messages, and among the operands and gradients of a call."""
    return f"array {slot} in {function}"
