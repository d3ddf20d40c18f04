"""Brings a window of an array to a kernel, from host memory or from the device.

A kernel indexes the whole array. Its base address makes up for what the window leaves out.
"""

from __future__ import annotations

import math
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn._backends.sizes import round_up
from anyattn._backends.webgpu import DEVICE_NAME
from anyattn._backends.webgpu.accessors import Storage
from anyattn._backends.webgpu.device import WIDEST_ACCESS, Binding, Device, padded
from anyattn._core.arrays import Array, Form
from anyattn._core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType

Window = tuple[range, ...]

VECTORS, MASKS = ("q", "k", "v", "out"), ("mask", "bias")
KEYS_OF_A_THREAD = 4
_BINDING_ALIGNMENT = 256
_LARGEST = float(np.finfo(np.float32).max)


class Allocation:
    """Device memory, at made-up addresses so that overlap is checked as for any other array."""

    _next_address = 1 << 62
    _lock = threading.Lock()

    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        with self._lock:
            self.address: int = Allocation._next_address
            Allocation._next_address += binding.size


class Bound(NamedTuple):
    binding: Binding
    arguments: dict[str, int]


def storage_of(name: str, form: Form, address: int = 0) -> Storage:
    """Host arrays are packed as they are uploaded, so their own strides do not narrow it."""
    dtype = FLOAT32 if form.dtype == FLOAT64 else form.dtype
    if name not in (*VECTORS, *MASKS):
        return Storage(dtype)
    widest = KEYS_OF_A_THREAD if name in MASKS else WIDEST_ACCESS // dtype.size
    if form.device == DEVICE_NAME:
        widest = math.gcd(widest, address // dtype.size)
    else:
        form = Form.contiguous(dtype, (_packed_row(name, form, form.shape[-1]),))
    return Storage(dtype, form.vector_width(widest, aligned=True))


def table_storage(dtype: DType, device: str, wide: bool) -> Storage:
    """Unless integers are wide, the bounds have shown that a table's values fit 32 bits."""
    if dtype.kind == "int" and device != DEVICE_NAME:
        return Storage(INT64 if wide and dtype.size >= 4 else INT32)
    return Storage(FLOAT32 if dtype == FLOAT64 else dtype)


def _packed_row(name: str, form: Form, length: int) -> int:
    """A mask's rows are padded to whole accesses, so that a new length compiles nothing."""
    if name in VECTORS:
        return length
    if not form.strides[-1]:
        return 1
    return round_up(length, KEYS_OF_A_THREAD) if name in MASKS else length


class Operand:
    def __init__(self, name: str, array: Array, storage: Storage) -> None:
        self.name, self.array, self.storage = name, array, storage
        self.is_resident = array.form.device == DEVICE_NAME
        self._last: tuple[Window, Bound] | None = None

    @property
    def whole(self) -> Window:
        return tuple(map(range, self.array.form.shape))

    def shares_buffer_with(self, other: Operand) -> bool:
        """No kernel can read a buffer that it also writes, even in another part."""
        return self.is_resident and other.is_resident and self._allocation is other._allocation

    def size(self, window: Window) -> int:
        """The bytes of the binding."""
        if self.is_resident:
            return self._span(window).size
        return padded(math.prod(self._packed_shape(window)) * self.storage.dtype.size)

    def bind(self, device: Device, window: Window, *, is_result: bool = False) -> Bound:
        if self._last is None or self._last[0] != window:
            self._last = window, self._bind(device, window, is_result)
        return self._last[1]

    def bring_back(self, device: Device) -> None:
        """Copies the window that a kernel has just written to where it belongs."""
        if not self.is_resident:
            assert self._last
            window, (binding, _) = self._last
            values = self._host_view(window)
            data = device.download(binding).view(self.storage.dtype.numpy)
            values[...] = data[: values.size].reshape(values.shape)

    def _bind(self, device: Device, window: Window, is_result: bool) -> Bound:
        size = self.storage.dtype.size
        if self.is_resident:
            binding = self._span(window)
            base = (self.array.address - self._allocation.address - binding.offset) // size
            strides = [stride // size for stride in self.array.form.strides]
        else:
            shape, order = self._packed_shape(window), self._order
            packed = Form.contiguous(self.storage.dtype, tuple(shape[axis] for axis in order))
            strides = [
                packed.strides[order.index(axis)] // size if length > 1 else 0
                for axis, length in enumerate(shape)
            ]
            base = -sum(part.start * stride for part, stride in zip(window, strides, strict=True))
            if is_result:
                binding = device.zeros(self.size(window))
            else:
                binding = device.upload(self._packed(self._host_view(window), packed.shape))
        arguments = {f"{self.name}_stride{axis}": stride for axis, stride in enumerate(strides)}
        return Bound(binding, arguments | {f"{self.name}_base": base})

    @property
    def _allocation(self) -> Allocation:
        """The owner is a `frameworks.webgpu_arrays.DeviceArray`."""
        allocation: Allocation = self.array.owner._allocation
        return allocation

    def _span(self, window: Window) -> Binding:
        allocation = self._allocation
        if not all(window):
            return allocation.binding._replace(size=padded(0))
        start = stop = self.array.address - allocation.address
        for part, stride in zip(window, self.array.form.strides, strict=True):
            start += min(part[0] * stride, part[-1] * stride)
            stop += max(part[0] * stride, part[-1] * stride)
        start -= start % _BINDING_ALIGNMENT
        size = padded(stop + self.storage.dtype.size - start)
        return Binding(allocation.binding.buffer, start, size)

    @property
    def _order(self) -> list[int]:
        """The axes as they lie in memory, so that a dense array in any layout needs no copy."""
        strides = self.array.form.strides
        axes = list(range(len(strides)))
        return sorted(axes[:-1], key=lambda axis: -abs(strides[axis])) + axes[-1:]

    def _packed_shape(self, window: Window) -> list[int]:
        form = self.array.form
        pairs = zip(window, form.strides, strict=True)
        shape = [len(part) if stride else min(len(part), 1) for part, stride in pairs]
        return shape[:-1] + [_packed_row(self.name, form, len(part)) for part in window[-1:]]

    def _host_view(self, window: Window) -> NDArray[Any]:
        pairs = zip(window, self._packed_shape(window), strict=True)
        index: list[Any] = [slice(it.start, min(it.start + n, it.stop)) for it, n in pairs]
        view: NDArray[Any] = self.array.to_numpy()[(*index, ...)].transpose(self._order)
        return view

    def _packed(self, values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        if values.dtype == np.float64:  # A finite number never becomes the -inf that hides a key.
            values = np.where(np.isinf(values), values, values.clip(-_LARGEST, _LARGEST))
        if values.shape == shape:
            return values.astype(self.storage.dtype.numpy, order="C", copy=False)
        packed = np.zeros(shape, self.storage.dtype.numpy)
        packed[..., : values.shape[-1]] = values
        return packed
