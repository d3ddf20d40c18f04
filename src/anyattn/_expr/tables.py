"""Arrays that traced values index."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import numpy as np

from anyattn._core.arrays import is_masked
from anyattn._core.errors import InputError
from anyattn._expr.memo import apply
from anyattn._expr.promotion import Type
from anyattn._expr.spellings import UnknownAttributeError
from anyattn._expr.symbols import (
    Symbol,
    as_index,
    category_of,
    copied,
    element_type,
    first_symbol,
    literal,
    plain,
    record,
)
from anyattn._expr.vectors import Vector, check_width


def table(array: Any) -> Any:
    """Lets `score_mod` and `mask_mod` index an array: `table(slopes)[h]`.

    The array is read in place on every call, so later changes to it take effect and compile
    nothing. A list is copied into an array. PyTorch tensors can be indexed without this.
    """
    if isinstance(array, Table):
        return array
    if isinstance(array, (list, tuple, range)):
        try:
            rows, array = array, np.array(array)
        except ValueError as error:
            raise InputError(f"table takes a list of rows of one length: {error}") from None
        if is_masked(rows):
            raise InputError("table takes no masked arrays; pass array.filled(value)")
    if not hasattr(array, "__dlpack__"):
        raise InputError(f"table takes an array or a list, got {type(array).__name__}")
    return Table(array)


class Table:
    """An array that traced values can index. It is read in place on every call, never copied."""

    def __init__(self, array: Any, indices: tuple[Any, ...] = ()) -> None:
        self._whole_array = array
        self._indices = indices

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._whole_array.shape)[len(self._indices) :]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnknownAttributeError(
            f"a table has no {name}; index it down to one number first: table[h, q_idx].{name}"
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        indices = self._indices + (index if isinstance(index, tuple) else (index,))
        return indexed(self._whole_array, indices)


class Rows(Vector):
    """A table that has been indexed along some axes. It is read only if it is computed with."""

    def __init__(self, like: Symbol, array: Any, indices: tuple[Any, ...]) -> None:
        self._like, self._table = copied(like), Table(array, tuple(map(copied, indices)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._table.shape

    def __getitem__(self, index: Any) -> Any:
        return self._table[index]

    @cached_property
    def _numbers(self) -> list[Any]:
        table = self._table
        return read_vector(table._whole_array, (*table._indices, slice(None)), self._like)


def indexed(array: Any, indices: tuple[Any, ...]) -> Any:
    """`array[indices]`, of which any may be traced."""
    like: Any = None
    are_integers = True
    for index in indices:
        if isinstance(index, Symbol):
            like, are_integers = index, are_integers and index._type.category == "int"
        else:
            like, are_integers = index._like if isinstance(index, Vector) else like, False
    if like is None:
        return _indexed_eagerly(array, indices)
    if not are_integers:
        if any(isinstance(it, Vector) for it in indices):
            return like._for_each(lambda *each: indexed(array, each), indices)
        indices = spelled_out(indices, len(array.shape))
        if any(isinstance(it, slice) for it in indices):
            return Vector(read_vector(array, indices, like))
    recorder = like._recorder
    borrowed = recorder.borrow(array)
    dtype, shape, _, _ = borrowed.form
    if not are_integers or len(indices) != len(shape):
        indices = _checked(indices, shape, like)
        if len(indices) < len(shape):
            return Rows(like, array, indices)
    recorder.capture_table(borrowed)
    return apply(_look_up, like, element_type(array, dtype), *indices)


def read_vector(array: Any, indices: tuple[Any, ...], like: Symbol) -> list[Any]:
    """The numbers along the one axis whose index is a slice."""
    borrowed = like._recorder.borrow(array)
    dtype, shape, _, _ = borrowed.form
    axis, *others = [at for at, it in enumerate(indices) if isinstance(it, slice)]
    if others or len(indices) != len(shape):
        raise InputError(
            f"{like._recorder.name} computes with more than one axis of a table of shape {shape}; "
            "index it down to a row or a number, with one integer for each other axis"
        )
    places = range(shape[axis])[indices[axis]]
    check_width(len(places), like)
    rest = _checked((*indices[:axis], *indices[axis + 1 :]), shape, like)
    like._recorder.capture_table(borrowed)
    look_up = partial(apply, _look_up, like, element_type(array, dtype))
    steps = (apply(literal, like, like, place) for place in places)
    return [look_up(*rest[:axis], step, *rest[axis:]) for step in steps]


def _look_up(type: Type, *indices: Any) -> Any:
    """In the table that was captured last."""
    like = first_symbol(indices)
    symbols = [as_index(plain(index, like), like) for index in indices]
    return record("lookup", type, *symbols, slot=len(like._recorder.tables) - 1)


def _checked(indices: tuple[Any, ...], shape: tuple[int, ...], like: Symbol) -> tuple[Any, ...]:
    is_slicing = any(item is None or item is ... or isinstance(item, slice) for item in indices)
    if not is_slicing:
        indices = tuple(plain(item, like) for item in indices)
    if is_slicing or len(indices) > len(shape) or any(category_of(i) != "int" for i in indices):
        raise InputError(
            f"{like._recorder.name} must index a table of shape {shape} with one integer for each "
            f"axis, got {indices}; .long() converts a traced value"
        )
    return indices


def spelled_out(indices: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    """With slices in place of `...`, and none at the end that takes its whole axis."""
    found: list[Any] = []
    for item in indices:
        found += [slice(None)] * (rank + 1 - len(indices)) if item is ... else [item]
    while isinstance(found[-1], slice) and found[-1] == slice(None):
        found.pop()
    return tuple(found)


def _indexed_eagerly(array: Any, indices: tuple[Any, ...]) -> Any:
    """Plain numbers and arrays as indices, so that a function also runs without tracing."""
    is_whole = all(not isinstance(item, slice) for item in indices)
    if is_whole and len(indices) < len(array.shape):
        return Table(array, indices)
    for item in indices:
        if isinstance(array, np.ndarray) and hasattr(item, "aval"):  # JAX is tracing it.
            array = item.__array_namespace__().asarray(array)
    try:
        found = array[indices]
    except IndexError as error:
        raise InputError(f"a table of shape {tuple(array.shape)}: {error}") from None
    return found if is_whole else Table(found)
