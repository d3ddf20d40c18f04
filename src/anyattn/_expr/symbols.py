"""Traced values without their operators: how operands are typed, captured and recorded."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from anyattn._core.arrays import Array
from anyattn._core.dtypes import BOOL, FLOAT16, FLOAT32, INT64, DType
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._expr.nodes import NARROW, Node
from anyattn._expr.promotion import (
    PYTHON_TYPES,
    SCALAR,
    STRONG,
    UINT64,
    WEAK,
    Category,
    Least,
    Type,
    limits,
    result_type,
    rules_of,
    type_of,
    working_type,
)
from anyattn._expr.recorder import Recorder, stale_value

_FLOAT_LIMIT = 2**1023


class Symbol:
    """Stands for every score or index at once."""

    __slots__ = ("_position", "_recorder", "_type")

    def __init__(self, recorder: Recorder, position: int, type: Type) -> None:
        self._recorder = recorder
        self._position = position
        self._type = type


class Lesson:
    """What an operation did with its numbers, which says when its outcome holds again."""

    def __init__(self) -> None:
        self.read_a_value = False
        self.numbers: list[tuple[int | None, Any]] = []


class Number:
    """A captured number with its type. Its sign is free to ask for, and `read` gives its value."""

    __slots__ = ("_lesson", "_operand", "_type", "_value")

    def __init__(
        self, value: Any, type: Type, lesson: Lesson | None = None, operand: int | None = None
    ) -> None:
        self._value, self._type, self._lesson, self._operand = value, type, lesson, operand

    def __repr__(self) -> str:
        return repr(self._value)


def read(number: Any) -> Any:
    """The value of a `Number`, on which the operation may now depend. Anything else as it is."""
    if not isinstance(number, Number):
        return number
    if number._lesson:
        number._lesson.read_a_value = True
    return number._value


def sign_of(number: Any) -> int:
    value = number._value if isinstance(number, Number) else number
    return int(value > 0) - int(value < 0)


def record(op: str, type: Type, *operands: Any, slot: int = 0) -> Any:
    """A new step over symbols of one trace. Its value must be one that `type` has."""
    return _new(operands[0], op, type, tuple(operand._position for operand in operands), slot)


def _new(like: Any, op: str, type: Type, arguments: tuple[int, ...], slot: int) -> Any:
    node = Node(op, type.kind, arguments, slot, "loose" if type.loose else "typed")
    return like.__class__(like._recorder, like._recorder.add(node), type)


def literal(like: Symbol, number: Any) -> Any:
    """An integer that is part of the structure, as the place of a number in a vector is."""
    return _new(like, "literal", PYTHON_TYPES[int], (), read(number))


def retyped(value: Any, type: Type) -> Any:
    """The same step, under a type that has its value and its kind."""
    return value if value._type is type else value.__class__(value._recorder, value._position, type)


def copied(value: Any) -> Any:
    """What `+=` on the original leaves alone. A function may be run on PyTorch's tensors too."""
    if isinstance(value, Symbol):
        return value.__class__(value._recorder, value._position, value._type)
    return value.clone() if hasattr(value, "clone") else value


def widened(value: Any) -> Any:
    return retyped(value, working_type(value._type))


def fitted(value: Any, type: Type) -> Any:
    """Wraps or rounds a step that was computed in the working type."""
    if not type.is_narrow:
        return retyped(value, type)
    if type.dtype not in NARROW:
        raise UnsupportedError(
            f"{value._recorder.name} rounds to {type.dtype}, which the kernels do not; convert "
            "the table's elements to float32 before computing with them"
        )
    op = "wrap" if type.category == "int" else "narrow"
    return record(op, type, value, slot=NARROW.index(type.dtype))


def value_type(value: Any) -> Type:
    """The type of a symbol or a plain number."""
    return PYTHON_TYPES.get(type(value)) or value._type


def category_of(value: Any) -> Category:
    return value_type(value).category


def first_symbol(operands: Any) -> Any:
    for operand in operands:
        if isinstance(operand, Symbol):
            return operand
    raise TypeError("no operand is traced")


def element_type(array: Any, dtype: DType) -> Type:
    """The type of what is looked up in a table."""
    strength = WEAK if getattr(array, "weak_type", False) else STRONG
    return type_of(dtype, rules_of(array), 2, strength, False)


def plain(value: Any, like: Symbol) -> Any:
    """A symbol of `like`'s trace, or a number."""
    recorder = like._recorder
    if isinstance(value, Symbol):
        if value._recorder is not recorder:
            raise stale_value(recorder.name)
        return value
    if type(value) in PYTHON_TYPES or isinstance(value, Number):
        return value
    if isinstance(value, np.generic):
        value = np.asarray(value)
    elif type(value).__name__ in ("SymInt", "SymFloat"):  # It varies in an exported program.
        value = recorder.borrow(value).owner
    elif isinstance(value, (int, float)):
        return int(value) if isinstance(value, int) else float(value)
    is_table = hasattr(value, "_whole_array")
    if not (is_table or hasattr(value, "__dlpack__")):
        raise InputError(
            f"{recorder.name} computes with a {type(value).__name__}; use numbers, its own "
            "arguments, and arrays indexed through anyattn.table"
        )
    whole = value._whole_array if is_table else value
    array = recorder.borrow(whole)
    if any(length != 1 for length in array.form.shape) or (is_table and value._indices):
        raise InputError(
            f"{recorder.name} computes with an array of shape {array.form.shape}; "
            "index it down to one number, as in anyattn.table(array)[h, q_idx]"
        )
    return _only_element(array, element_type(whole, array.form.dtype), like)


def _only_element(array: Array, type: Type, like: Symbol) -> Any:
    recorder = like._recorder
    if not array.form.shape and type.strength == STRONG:
        # NumPy's scalars serve as numbers in every framework, so they bring no rules.
        claim = 0 if type.rules.framework == "numpy" else type.claim
        type = type_of(type.dtype, type.rules, claim, SCALAR, False)
    if not array.address:  # Its value is known only when the call runs.
        slot = recorder.capture_table(recorder.borrow(array.owner.reshape(1)))
        return record("lookup", type, as_index(0, like), slot=slot)
    is_foreign = array.form.device == "cpu" and not isinstance(array.owner, np.ndarray)
    found = (array.to_numpy() if is_foreign else array.owner).item()
    if type.category == "bool":
        return bool(found)
    return Number(int(found) if type.category == "int" else float(found), type)


def as_index(value: Any, like: Symbol) -> Any:
    return value if isinstance(value, Symbol) else as_type(value, PYTHON_TYPES[int], like)


def as_type(value: Any, type: Type, like: Symbol) -> Any:
    """A plain value, converted to a symbol of that type."""
    if not isinstance(value, Symbol):
        return _number(value, type, like)
    source = value._type
    if source is type:
        return value
    if source.dtype == type.dtype or (source.kind == type.kind and _holds(type, source)):
        return retyped(value, type)
    wide = working_type(type)
    if source.category == "float" and type.category == "int":
        value = _truncated(value, wide, type)
    elif source.dtype == UINT64 and type.category == "float":
        value = _unsigned_to_float(value, wide)
    elif source.kind == "double" and type.dtype == FLOAT16 and type.rules.framework != "torch":
        pass  # PyTorch rounds twice, by way of float32.
    elif source.kind != type.kind:
        value = record("cast", wide, value)
    return retyped(value, type) if source.category == "bool" else fitted(value, type)


def _holds(type: Type, source: Type) -> bool:
    """Whether it has every value of another type of its kind."""
    if type.category == "float":
        return type.dtype.size > source.dtype.size
    (low, high), (lowest, highest) = limits(source.dtype), limits(type.dtype)
    return lowest <= low and high <= highest


def _truncated(value: Any, wide: Type, type: Type) -> Any:
    """JAX stops at a narrow type's ends, where the others wrap."""
    value = record("cast", wide, value)
    if type.is_narrow and type.rules.framework == "jax":
        for op, end in zip(("maximum", "minimum"), limits(type.dtype), strict=True):
            value = record(op, wide, value, _number(end, wide, value))
    return value


def _unsigned_to_float(value: Any, type: Type) -> Any:
    """Half of a number with the top bit set, rounded to odd, converts as a signed one."""
    bits = retyped(value, value._type.but(INT64, loose=False))
    half = (bits // 2 & limits(INT64)[1]) | (bits & 1)
    doubled = record("add", type, *[record("cast", type, half)] * 2)
    return record("where", type, bits < 0, doubled, record("cast", type, bits))


def _number(number: Any, type: Type, like: Symbol) -> Any:
    recorder = like._recorder
    operand = number._operand if isinstance(number, Number) else None
    # Such a conversion is right for every number of this one's type and sign.
    convert = float if type.category == "float" else int
    is_general = not type.is_narrow and type.category in ("float", category_of(number))
    if operand is not None and is_general and -(2**63) <= number._value < 2**63:
        value = convert(number._value)
    else:
        operand, value = None, _converted(read(number), type, recorder.name)
    if recorder.lesson:
        recorder.lesson.numbers.append((None, value) if operand is None else (operand, convert))
    recorder.numbers.append(value)
    return _new(like, "number", type, (), len(recorder.numbers) - 1)


def _converted(value: Any, type: Type, name: str) -> int | float:
    limit = _FLOAT_LIMIT if type.category == "float" else 2**64 if type.dtype == UINT64 else 2**63
    if isinstance(value, int) and not -limit <= value < limit:
        raise InputError(f"{name} uses an integer that does not fit in 64 bits")
    if type.category == "int":
        if not math.isfinite(value):
            raise InputError(f"{name} puts {value} into an integer; convert with .float() first")
        low, high = limits(type.dtype if type.is_narrow else INT64)
        return (int(value) - low) % (high - low + 1) + low
    if not type.is_narrow:
        return float(value) if type.category == "float" else bool(value)
    with np.errstate(over="ignore"):
        once = type.dtype == FLOAT16 and type.rules.framework != "torch"
        near = np.array(float(value), float if once else FLOAT32.numpy)
        return float(near.astype(type.dtype.numpy))


def is_python(value: Any, *kinds: Any) -> bool:
    """Whether this is a number that was given as one of these Python types."""
    return not isinstance(value, Symbol) and any(
        getattr(value, "_type", None) is PYTHON_TYPES[kind] or type(value) is kind for kind in kinds
    )


def promoted(operands: Any, least: Least, like: Any = None) -> tuple[Type, list[Any]]:
    """The type that an operation on the operands has, and the operands as symbols of it."""
    like = first_symbol(operands) if like is None else like
    values = [plain(operand, like) for operand in operands]
    type = common_type(values, least, like)
    return type, [as_type(value, type, like) for value in values]


def common_type(values: Any, least: Least, like: Symbol, *, wraps: bool = False) -> Type:
    """As `result_type`, but int64 for a Python integer that is too large and does not wrap."""
    type = result_type(least, *map(value_type, values))
    if not type.claim:  # Numbers alone, as in where(flag, 1, 0.5), follow the flag.
        type = result_type(least, *map(value_type, values), like._type.but(BOOL, loose=True))
    if type.is_narrow and type.category == "int" and type.rules.framework != "torch" and not wraps:
        low, high = limits(type.dtype)
        # NumPy compares such a number as it is. Its arithmetic, and JAX's, has no answer.
        if any(is_python(value, int) and not low <= read(value) <= high for value in values):
            return working_type(type)
    return type
