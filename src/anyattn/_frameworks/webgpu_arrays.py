"""Arrays that stay on the WebGPU device."""

from __future__ import annotations

import math
import operator
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from anyattn._backends.webgpu import DEVICE_NAME
from anyattn._backends.webgpu.copying import copy
from anyattn._backends.webgpu.device import Binding, the_device
from anyattn._backends.webgpu.operands import Allocation
from anyattn._call.adapters import framework_of
from anyattn._core.arrays import Array, Form
from anyattn._core.checks import shown, whole_number
from anyattn._core.dtypes import BOOL, FLOAT64, FLOATING, QUANTISED, DType
from anyattn._core.errors import InputError
from anyattn._frameworks import numpy_arrays
from anyattn._problem.shapes import broadcast

MAX_RANK = 4
_DTYPES = (*(dtype for dtype in FLOATING if dtype != FLOAT64), *QUANTISED, BOOL)


class DeviceArray:
    """An array on the WebGPU device, made by `anyattn.webgpu.to_device` or `zeros`.

    Indexing with ints, slices and `...` gives a view, and assigning to one writes in place.
    """

    def __init__(self, allocation: Allocation, form: Form, address: int) -> None:
        self._allocation, self._form, self._address = allocation, form, address

    @property
    def shape(self) -> tuple[int, ...]:
        return self._form.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._form.dtype.numpy

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self} has no axes")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __reduce__(self) -> tuple[Any, ...]:
        """`copy` and `pickle` go through host memory."""
        return _uploaded, (self.numpy(),)

    def __getitem__(self, index: Any) -> DeviceArray:
        address, shape, strides = self._address, [], []
        parts = _index_of_each_axis(index, self.ndim)
        for part, length, stride in zip(parts, self.shape, self._form.strides, strict=True):
            try:
                chosen = range(length)[part]
            except IndexError:
                raise IndexError(f"index {part} is out of range for {self}") from None
            if isinstance(chosen, range):
                shape.append(len(chosen))
                strides.append(stride * chosen.step if len(chosen) > 1 else stride)
                chosen = chosen.start if chosen else 0
            address += chosen * stride
        form = self._form._replace(shape=tuple(shape), strides=tuple(strides))
        return DeviceArray(self._allocation, form, address)

    def __setitem__(self, index: Any, values: Any) -> None:
        """Takes a number, or a host or device array that broadcasts to the view."""
        view = self[index]
        source = _in_dtype(values, self._form.dtype)
        form = broadcast("the values", source.form, "the shape written to", view.shape)
        if isinstance(values, DeviceArray) and values._allocation is self._allocation:
            aside = allocate(form.dtype, view.shape)
            copy(source._replace(form=form), aside)
            source, form = aside, aside.form
        copy(source._replace(form=form), borrow("array", view))

    def swapaxes(self, first: int, second: int) -> DeviceArray:
        """A view with two axes exchanged."""
        first, second = (
            whole_number("each axis", axis, -self.ndim, self.ndim - 1) for axis in (first, second)
        )
        shape, strides = list(self.shape), list(self._form.strides)
        for axes in (shape, strides):
            axes[first], axes[second] = axes[second], axes[first]
        form = self._form._replace(shape=tuple(shape), strides=tuple(strides))
        return DeviceArray(self._allocation, form, self._address)

    def reshape(self, *lengths: Any) -> DeviceArray:
        """A view of a contiguous array in another shape. One length may be -1."""
        wanted = lengths[0] if len(lengths) == 1 else lengths
        try:
            shape = np.broadcast_to(False, self.shape).reshape(wanted).shape
        except (TypeError, ValueError):
            raise InputError(f"{self} cannot take the shape {shown(wanted)}") from None
        if not self._is_contiguous:
            raise InputError(f"only a contiguous array can be reshaped, and this {self} is not")
        return DeviceArray(self._allocation, _checked_form(self._form.dtype, shape), self._address)

    @property
    def _is_contiguous(self) -> bool:
        dense = Form.contiguous(self._form.dtype, self.shape).strides
        axes = zip(self.shape, self._form.strides, dense, strict=True)
        return all(length == 1 or stride == wanted for length, stride, wanted in axes)

    def numpy(self) -> NDArray[Any]:
        """A copy in host memory. It waits for the work that writes this array."""
        dtype, allocation = self._form.dtype, self._allocation
        size = math.prod(self.shape) * dtype.size
        if size and self._is_contiguous and self._address == allocation.address:
            data = the_device().download(allocation.binding._replace(size=size + -size % 4))
            return data[:size].view(self.dtype).reshape(self.shape)
        values = np.empty(self.shape, self.dtype)
        copy(borrow("array", self), numpy_arrays.borrow("values", values))
        return values

    def item(self) -> Any:
        return self.numpy().item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a DeviceArray reaches host memory only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> NoReturn:
        raise BufferError("a DeviceArray cannot be shared; its numpy() gives a copy")


def _index_of_each_axis(index: Any, rank: int) -> list[Any]:
    given = index if isinstance(index, tuple) else (index,)
    gaps = [at for at, part in enumerate(given) if part is ...]
    try:
        parts = [_plain_index(part) for part in given if part is not ...]
    except TypeError:
        raise InputError(f"a DeviceArray takes ints, slices and ..., got {shown(index)}") from None
    if len(parts) > rank or len(gaps) > 1:
        raise IndexError(f"too many indices for an array of {rank} axes: {shown(index)}")
    gap = gaps[0] if gaps else len(parts)
    return [*parts[:gap], *[slice(None)] * (rank - len(parts)), *parts[gap:]]


def _plain_index(part: Any) -> int | slice:
    if isinstance(part, bool):
        raise TypeError
    return part if isinstance(part, slice) else operator.index(part)


def _in_dtype(values: Any, dtype: DType) -> Array:
    """Host floats are rounded to another floating type. Nothing else is converted."""
    if isinstance(values, (bool, int, float, np.generic)):
        values = np.array(values, dtype.numpy)
    array = borrow_any("the values", values)
    if array.form.dtype == dtype:
        return array
    if array.form.device == "cpu" and array.form.dtype in FLOATING and dtype in FLOATING:
        return numpy_arrays.borrow("the values", array.to_numpy().astype(dtype.numpy))
    raise InputError(f"the values must have the array's dtype {dtype}, got {array.form.dtype}")


def borrow_any(name: str, array: Any) -> Array:
    """An array of any framework, in host memory or on this device."""
    borrowed = framework_of(name, array).borrow(name, array)
    if borrowed.form.device not in ("cpu", DEVICE_NAME):
        raise InputError(f"{name} must be in host memory, got device {borrowed.form.device}")
    return borrowed


def upload(array: Array) -> DeviceArray:
    form = _checked_form(array.form.dtype, array.form.shape)
    return _whole(the_device().upload(array.to_numpy()), form)


def _uploaded(values: NDArray[Any]) -> DeviceArray:
    return upload(numpy_arrays.borrow("array", values))


def _checked_form(dtype: DType, shape: tuple[int, ...]) -> Form:
    if dtype not in _DTYPES:
        raise InputError(
            f"an array on the WebGPU device must be {', '.join(map(str, _DTYPES))}; got {dtype}"
        )
    if len(shape) > MAX_RANK:
        raise InputError(f"an array on the WebGPU device has at most {MAX_RANK} axes, got {shape}")
    return Form.contiguous(dtype, shape, DEVICE_NAME)


def _whole(binding: Binding, form: Form) -> DeviceArray:
    allocation = Allocation(binding)
    return DeviceArray(allocation, form, allocation.address)


def borrow(name: str, array: DeviceArray) -> Array:
    return Array(array._form, array._address, array)


borrow_for_writing = borrow
needs_gradient = numpy_arrays.needs_gradient
own_dtype = numpy_arrays.own_dtype
draw_seed = numpy_arrays.draw_seed
finish = numpy_arrays.finish


def zeros(dtype: DType, shape: tuple[int, ...], device: str = DEVICE_NAME) -> Array:
    form = _checked_form(dtype, shape)
    return borrow("zeros", _whole(the_device().zeros(math.prod(shape) * dtype.size), form))


allocate = zeros
