"""Remembers what each operation recorded, so that tracing it again is one dictionary look-up.

The key is the operation, the position and type of each symbol, and the type and sign of each
number. A number is handed to the operation as a `Number`, which tells when its value is read. If it
was, the outcome is remembered for those values alone. So no rule of promotion is repeated here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anyattn._expr.promotion import PYTHON_TYPES, Type
from anyattn._expr.recorder import State
from anyattn._expr.symbols import Lesson, Number, Symbol, copied, plain

_INT, _FLOAT = PYTHON_TYPES[int], PYTHON_TYPES[float]
_LIMIT = 2**63
_blank = object.__new__  # Spares a call of `__init__`.
_CONSTANTS = {type(None), bool, str, Type}
_BY_VALUE = ()
"""Stands for an outcome that is filed under the key and the numbers' values."""


class _Outcome(NamedTuple):
    state: State
    position: int
    type: Type
    numbers: tuple[tuple[int | None, Any], ...]
    """Each is an operand's index and its conversion, or None and a constant."""


def apply(function: Callable[..., Any], like: Any, *operands: Any) -> Any:
    """`function(*operands)`, where `like` is a value of their trace. Vectors give a vector."""
    recorder = like._recorder
    if recorder.lesson:
        return function(*operands)
    traced = type(like)
    key: list[Any] = [function]
    for operand in operands:
        kind = type(operand)
        if kind is traced and operand._recorder is recorder:
            key += operand._type, operand._position
        elif kind is int or kind is float:
            key += PYTHON_TYPES[kind], _sign(operand)
        elif kind in _CONSTANTS:
            key += kind, operand
        elif kind is Number:
            key += operand._type, _sign(operand._value)
        else:
            return _apply_to_arrays(function, like, operands)
    known = recorder.state.known
    outcome = known.get(tuple(key))
    if outcome is _BY_VALUE:
        outcome = known.get(_with_values(tuple(key), operands))
    if outcome is None:
        return _learn(function, like, tuple(key), operands)
    result = _blank(traced)
    result._recorder = recorder
    recorder.state, result._position, result._type, numbers = outcome
    for index, held in numbers:
        recorder.numbers.append(held if index is None else held(_value_of(operands[index])))
    return result


def _apply_to_arrays(function: Callable[..., Any], like: Any, operands: tuple[Any, ...]) -> Any:
    """An array is a vector, or else holds one number. What is no array is not remembered."""
    arrays = [operand for operand in operands if _is_array(operand)]
    if not arrays:
        return function(*operands)
    if any(map(like._is_vector, arrays)):
        return like._for_each(partial(apply, function, like), operands)
    return apply(function, like, *[plain(it, like) if _is_array(it) else it for it in operands])


def operator(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`apply` as a method of two operands, with its commonest cases written out for speed."""

    def method(self: Symbol, other: Any) -> Any:
        recorder, kind = self._recorder, type(other)
        key: Any = None
        if kind is type(self) and other._recorder is recorder:
            key = function, self._type, self._position, other._type, other._position
        elif kind is int or kind is float:
            sign = "+" if 0 < other < _LIMIT else _sign(other)
            key = function, self._type, self._position, _INT if kind is int else _FLOAT, sign
        outcome = recorder.state.known.get(key)
        if not outcome or recorder.lesson:
            return apply(function, self, self, other)
        result = _blank(type(self))
        result._recorder = recorder
        recorder.state, result._position, result._type, numbers = outcome
        for index, held in numbers:
            recorder.numbers.append(held if index is None else held(other))
        return result

    return method


def _learn(function: Callable[..., Any], like: Symbol, key: Any, values: Sequence[Any]) -> Any:
    recorder, lesson = like._recorder, Lesson()
    state, operands = recorder.state, list(values)
    for index, value in enumerate(values):
        if type(value) in (int, float, Number):
            number_type = PYTHON_TYPES.get(type(value)) or value._type
            operands[index] = Number(_value_of(value), number_type, lesson, index)
    recorder.lesson = lesson
    try:
        result = function(*operands)
    finally:
        recorder.lesson = None
    if isinstance(result, Symbol):
        if lesson.read_a_value:
            state.remember(key, _BY_VALUE)
            key = _with_values(key, values)
        outcome = _Outcome(recorder.state, result._position, result._type, tuple(lesson.numbers))
        state.remember(key, outcome)
        return copied(result)  # It may be an operand, which a remembered outcome never is.
    return result


def _is_array(value: Any) -> bool:
    if isinstance(value, Symbol):
        return False
    is_table = hasattr(value, "_whole_array") or hasattr(type(value), "_numbers")
    return is_table or isinstance(value, np.generic) or hasattr(type(value), "__dlpack__")


def _value_of(number: Any) -> Any:
    return number._value if type(number) is Number else number


def _sign(value: int | float) -> str:
    """Zeros, NaN and numbers beyond int64 are told apart by their values."""
    return "+" if 0 < value < _LIMIT else "-" if -_LIMIT <= value < 0 else _spelled(value)


def _spelled(value: int | float) -> str:
    """Unlike the numbers, this keeps 0.0 from -0.0, and equals itself for NaN."""
    return value.hex() if isinstance(value, float) else hex(value)


def _with_values(key: Any, values: Sequence[Any]) -> Any:
    return key, *[_spelled(_value_of(it)) for it in values if type(it) in (int, float, Number)]
