"""An expression's structure, which changes a kernel, and its captured values, which do not."""

from __future__ import annotations

from typing import Literal, NamedTuple

from anyattn.arrays import Array
from anyattn.dtypes import DType

MAX_OPERATIONS = 512

Kind = Literal["bool", "int", "float"]

LEAVES: dict[str, Kind] = {
    "score": "float",
    "b": "int",
    "h": "int",
    "q": "int",
    "kv": "int",
    "offset": "int",
}


class Node(NamedTuple):
    """One step. Integers behave as int64, and floats have the type of the scores.

    | op | arguments |
    | --- | --- |
    | a name in LEAVES, number | none; `slot` says which number |
    | literal | none; `slot` is its value. Only derivatives have these |
    | lookup | one int for each axis; `slot` says which table |
    | add sub mul floordiv mod minimum maximum; neg abs | ints or floats, of the node's kind |
    | div pow; exp2 expm1 log tanh sqrt floor round sin cos | floats |
    | power | a base of the node's kind and an int, not negative if the base is an int |
    | less less_equal equal | two ints or two floats |
    | and or xor; not | bools or ints, of the node's kind |
    | where | a bool and two of the node's kind |
    | cast | one of another kind |
    """

    op: str
    kind: Kind
    arguments: tuple[int, ...] = ()
    """Positions of earlier nodes."""
    slot: int = 0


class TableType(NamedTuple):
    dtype: DType
    rank: int


class Expression(NamedTuple):
    nodes: tuple[Node, ...]
    result: int
    tables: tuple[TableType, ...]


class Function(NamedTuple):
    """An expression with the values that it captured in one call."""

    name: str
    expression: Expression
    numbers: tuple[int | float, ...]
    tables: tuple[Array, ...]
