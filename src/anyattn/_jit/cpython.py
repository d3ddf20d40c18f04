"""Generated functions that Python calls as built-ins, and that read its objects in place.

A call through ctypes costs about a microsecond for each few arguments. One of these costs as little
as a C extension's, and needs no compiler.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from anyattn._jit.flow import call, define, result_of, stack_slot
from anyattn._jit.ir import F64, I32, I64, POINTER, Index, Value, as_value
from anyattn._jit.loader import keep_forever
from anyattn._jit.memory import Buffer, Fields, Record, load

OBJECT_HEAD = object.__basicsize__
LAYOUT = (OBJECT_HEAD, tuple.__basicsize__, bytes.__basicsize__)
"""What the code depends on. It belongs in the description of any program that uses this module."""

_FUNCTIONS = (
    "PyByteArray_AsString", "PyBytes_FromStringAndSize", "PyDict_GetItem", "PyErr_Clear",
    "PyEval_RestoreThread", "PyEval_SaveThread", "PyFloat_AsDouble", "PyLong_AsLongLongAndOverflow",
    "PyLong_FromLongLong", "PyObject_GetAttr", "PyObject_VectorcallMethod", "PyUnicode_Compare",
    "Py_DecRef",
)  # fmt: skip
_OBJECTS = {
    "none": None, "true": True, "false": False,
    "float": float, "int": int, "str": str, "tuple": tuple,
}  # fmt: skip
API = Record(**dict.fromkeys((*_FUNCTIONS, *_OBJECTS), POINTER))

_METH_FASTCALL = 0x80


def api_address(function: str) -> int:
    return ctypes.cast(ctypes.pythonapi[function], ctypes.c_void_p).value or 0


def api_values() -> dict[str, int]:
    addresses = {name: api_address(name) for name in _FUNCTIONS}
    return addresses | {name: id(thing) for name, thing in _OBJECTS.items()}


class Python:
    """The interpreter, as generated code sees it. `known` starts with `API`.

    Objects are borrowed unless a method says otherwise, and the GIL is held.
    """

    def __init__(self, known: Fields) -> None:
        self.known = known

    def is_(self, thing: Value, name: str) -> Value:
        return thing.equals(self.known[name])

    def has_type(self, thing: Value, name: str) -> Value:
        """Exactly that type: a subclass may mean something else."""
        return self.is_(load(POINTER, thing + (OBJECT_HEAD - POINTER.size)), name)

    def length(self, sequence: Value) -> Value:
        return load(I64, sequence + OBJECT_HEAD)

    def item(self, sequence: Value, index: Index) -> Value:
        """Of a tuple."""
        return Buffer(sequence + tuple.__basicsize__, POINTER).get(index)

    def integer(self, thing: Value) -> tuple[Value, Value]:
        """An int's value, and whether it fits in 64 bits."""
        overflow = stack_slot(I32)
        number = result_of(I64, self.known.PyLong_AsLongLongAndOverflow, thing, overflow)
        return number, load(I32, overflow).equals(0)

    def real(self, thing: Value) -> Value:
        return result_of(F64, self.known.PyFloat_AsDouble, thing)

    def is_text(self, thing: Value, name: str) -> Value:
        """Whether a str equals a known one."""
        return result_of(I32, self.known.PyUnicode_Compare, thing, self.known[name]).equals(0)

    def contents(self, thing: Value) -> Value:
        """Of a bytearray."""
        return result_of(POINTER, self.known.PyByteArray_AsString, thing)

    def look_up(self, name: str, key: Value) -> Value:
        """An item of a known dict, or null."""
        return result_of(POINTER, self.known.PyDict_GetItem, self.known[name], key)

    def attribute(self, thing: Value, name: str) -> Value:
        """A new reference, or null with an error set."""
        return result_of(POINTER, self.known.PyObject_GetAttr, thing, self.known[name])

    def method_result(self, thing: Value, name: str) -> Value:
        """A new reference to what a method without arguments returns, or null with an error set."""
        receiver = Buffer(stack_slot(POINTER), POINTER)
        receiver.put(0, thing)
        arguments = (self.known[name], receiver.address, as_value(1, I64), as_value(0, POINTER))
        return result_of(POINTER, self.known.PyObject_VectorcallMethod, *arguments)

    def release(self, reference: Value) -> None:
        """It may be null."""
        call(self.known.Py_DecRef, reference)

    def clear_error(self) -> None:
        call(self.known.PyErr_Clear)

    def new_int(self, number: Index) -> Value:
        return result_of(POINTER, self.known.PyLong_FromLongLong, as_value(number, I64))

    def new_bytes(self, address: Value, size: int) -> Value:
        return result_of(
            POINTER, self.known.PyBytes_FromStringAndSize, address, as_value(size, I64)
        )

    @contextmanager
    def without_the_gil(self) -> Iterator[None]:
        state = result_of(POINTER, self.known.PyEval_SaveThread)
        yield
        call(self.known.PyEval_RestoreThread, state)


def define_builtin(name: str, count: int, body: Callable[..., Value]) -> None:
    """Exports `body(state, *objects)`, which returns a new reference.

    The number of objects is not checked: these functions are for this package alone.
    """

    def enter(self: Value, objects: Value, _: Value) -> Value:
        state = load(POINTER, self + (bytes.__basicsize__ - 1))
        return body(state, *(Buffer(objects, POINTER).get(index) for index in range(count)))

    define(name, [POINTER, POINTER, I64], enter, exported=True, result=POINTER)


def builtin(name: str, address: int, state: int) -> Callable[..., Any]:
    """The function that `define_builtin` defined, bound to the address of its state."""
    new: Callable[..., Any] = _new_function(
        ctypes.addressof(_definition(name, address)), bytes(ctypes.c_void_p(state)), None
    )
    return new


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache
def _definition(name: str, address: int) -> _MethodDefinition:
    return keep_forever(_MethodDefinition(name.encode(), address, _METH_FASTCALL, None))


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
