"""Arrays as kernels see them: a form, which plans depend on, and an address, which they do not."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn._core.dtypes import DType


class Form(NamedTuple):
    """Everything about an array but its contents. Strides are in bytes."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str = "cpu"

    @classmethod
    def contiguous(cls, dtype: DType, shape: tuple[int, ...], device: str = "cpu") -> Form:
        strides = []
        step = dtype.size
        for length in reversed(shape):
            strides.append(step)
            step *= length
        return cls(dtype, shape, tuple(reversed(strides)), device)

    def vector_width(self, widest: int, *, aligned: bool = False) -> int:
        """The elements that one access along the last axis moves: a power of two up to `widest`.

        Where accesses must be `aligned`, it also divides each row and the steps between rows.
        """
        size = self.dtype.size
        if self.strides[-1] != size:
            return 1
        width = min(widest, 1 << (max(self.shape[-1], 1).bit_length() - 1))
        if not aligned:
            return width
        steps = (step for n, step in zip(self.shape[:-1], self.strides, strict=False) if n > 1)
        return max(math.gcd(width * size, self.shape[-1] * size, *steps) // size, 1)

    def span(self) -> int:
        """The bytes from its lowest element to the end of its highest, if it has any."""
        steps = zip(self.shape, self.strides, strict=True)
        return self.dtype.size + sum(abs(stride) * (length - 1) for length, stride in steps)

    def without_repeats(self) -> Form:
        """This form with every broadcast axis cut to one element."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(n if stride else min(n, 1) for n, stride in pairs))


class Array(NamedTuple):
    """A borrowed array. `owner` keeps the memory at `address` alive."""

    form: Form
    address: int
    owner: Any

    def to_numpy(self, form: Form | None = None) -> NDArray[Any]:
        """A NumPy view of this host memory, in its own form or in another one over it."""
        form = form or self.form
        if 0 in form.shape:
            return np.empty(form.shape, form.dtype.numpy)
        return np.asarray(_Exported(self, form)).view(form.dtype.numpy)


new_array: Callable[[tuple[Form, int, Any]], Array] = partial(tuple.__new__, Array)
"""`Array(*fields)` in half the time, for the path of a warm call."""

_word_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__


def address_of(array: NDArray[Any]) -> int:
    """Reads NumPy's C struct, as generated code does. `array.ctypes.data` is five times as slow."""
    return _word_at(id(array) + _DATA_FIELD).value


def aligned_bytes(size: int, alignment: int) -> Any:
    """New memory that starts at a multiple of `alignment`."""
    block = np.empty(size + alignment, np.uint8)
    return block[-address_of(block) % alignment :][:size]


def without_repeats(array: NDArray[Any]) -> NDArray[Any]:
    """A view with every broadcast axis cut to one element."""
    if not array.size:
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def overlap(first: Array, second: Array) -> bool:
    """Only addresses are compared, so the arrays may be on any device."""
    (start, stop), (other_start, other_stop) = _extent(first), _extent(second)
    if stop <= other_start or other_stop <= start:
        return False
    return share_memory(first.to_numpy(), second.to_numpy())


def share_memory(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Deciding this exactly is NP-hard, but slices of one buffer take only a few steps."""
    return bool(np.may_share_memory(first, second, 100_000))  # type: ignore[arg-type]


def _extent(array: Array) -> tuple[int, int]:
    (dtype, shape, strides, _), start, _ = array
    stop = start + dtype.size
    for length, stride in zip(shape, strides, strict=True):
        if stride < 0:
            start += stride * (length - 1)
        else:
            stop += stride * (length - 1)
    return start, stop


def is_masked(value: Any) -> bool:
    """Whether this is a masked array, or a list that holds one. NumPy would drop the mask."""
    if isinstance(value, (list, tuple)):
        return not set(map(type, value)) <= {int, float} and any(map(is_masked, value))
    return isinstance(value, np.ndarray) and hasattr(value, "mask")


class _Exported:
    def __init__(self, array: Array, form: Form) -> None:
        self.owner = array.owner
        self.__array_interface__ = {
            "version": 3,
            "data": (array.address, False),
            "shape": form.shape,
            "strides": form.strides,
            "typestr": f"|V{form.dtype.size}",
        }
