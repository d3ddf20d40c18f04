"""Traced values without their operators: how operands are typed, captured and recorded."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyattn.arrays import Array
from anyattn.errors import InputError
from anyattn.expr.nodes import Kind, Node
from anyattn.expr.recorder import Recorder, stale_value

_KINDS: tuple[Kind, ...] = ("bool", "int", "float")
_NUMBER_TYPES: dict[Kind, type] = {"bool": bool, "int": int, "float": float}


class Symbol:
    """Stands for every score or index at once."""

    __slots__ = ("_position", "_recorder")

    def __init__(self, recorder: Recorder, position: int) -> None:
        self._recorder = recorder
        self._position = position


def record(op: str, kind: Kind, *operands: Any, slot: int = 0) -> Any:
    """A new step over symbols of one trace."""
    recorder = operands[0]._recorder
    arguments = tuple(operand._position for operand in operands)
    return type(operands[0])(recorder, recorder.add(Node(op, kind, arguments, slot)))


def kind_of(value: Any) -> Kind:
    """The kind of a symbol or a plain number."""
    if isinstance(value, Symbol):
        return value._recorder.nodes[value._position].kind
    return "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "float"


def first_symbol(operands: Any) -> Any:
    return next(operand for operand in operands if isinstance(operand, Symbol))


def plain(value: Any, like: Symbol) -> Any:
    """A symbol of `like`'s trace, or a Python number."""
    recorder = like._recorder
    if isinstance(value, Symbol):
        if value._recorder is not recorder:
            raise stale_value(recorder.name)
        return value
    if isinstance(value, (int, float)):
        return value
    if isinstance(value, np.generic):
        value = np.asarray(value)
    is_table = hasattr(value, "_whole_array")
    if not (is_table or hasattr(value, "__dlpack__")):
        raise InputError(
            f"{recorder.name} computes with a {type(value).__name__}; use numbers, its own "
            "arguments, and arrays indexed through anyattn.table"
        )
    array = recorder.borrow(value._whole_array if is_table else value)
    if any(length != 1 for length in array.form.shape) or (is_table and value._indices):
        raise InputError(
            f"{recorder.name} computes with an array of shape {array.form.shape}; "
            "index it down to one number, as in anyattn.table(array)[h, q_idx]"
        )
    if not array.address:  # Its value is known only when the call runs.
        slot = recorder.capture_table(recorder.borrow(array.owner.reshape(1)))
        return record("lookup", element_kind(array), as_kind(0, "int", like), slot=slot)
    values = array.to_numpy() if array.form.device == "cpu" else array.owner
    return _NUMBER_TYPES[element_kind(array)](values.reshape(()).item())


def element_kind(array: Array) -> Kind:
    kind = array.form.dtype.kind
    assert kind != "other"
    return kind


def as_kind(value: Any, kind: Kind, like: Symbol) -> Any:
    """A plain value as a symbol of that kind."""
    if isinstance(value, Symbol):
        return value if kind_of(value) == kind else record("cast", kind, value)
    recorder, limit = like._recorder, 2**63 if kind == "int" else 2**1023
    if isinstance(value, int) and not -limit <= value < limit:
        raise InputError(f"{recorder.name} uses an integer that does not fit in 64 bits")
    slot = recorder.capture_number(_NUMBER_TYPES[kind](value))
    return type(like)(recorder, recorder.add(Node("number", kind, slot=slot)))


def promoted(operands: Any, least: Kind, like: Any = None) -> tuple[Kind, list[Any]]:
    """The widest kind among the operands and `least`, and the operands as symbols of it."""
    like = first_symbol(operands) if like is None else like
    values = [plain(operand, like) for operand in operands]
    kind = max(least, *map(kind_of, values), key=_KINDS.index)
    return kind, [as_kind(value, kind, like) for value in values]
