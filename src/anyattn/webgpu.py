"""Arrays that stay on the WebGPU device, so that a KV cache is uploaded once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anyattn._backends.webgpu.device import the_device
from anyattn._call.adapters import parse_dtype
from anyattn._core.checks import whole_number
from anyattn._frameworks import webgpu_arrays
from anyattn._frameworks.webgpu_arrays import DeviceArray

__all__ = ["DeviceArray", "adapter_name", "to_device", "zeros"]


def to_device(array: Any) -> DeviceArray:
    """A contiguous copy of a NumPy, PyTorch or DLPack array. A `DeviceArray` is not copied."""
    if isinstance(array, DeviceArray):
        return array
    return webgpu_arrays.upload(webgpu_arrays.borrow_any("array", array))


def zeros(shape: int | Sequence[int], dtype: Any = "float32") -> DeviceArray:
    lengths = shape if isinstance(shape, Sequence) else (shape,)
    checked = tuple(whole_number("each length of shape", n, 0, 2**31 - 1) for n in lengths)
    array: DeviceArray = webgpu_arrays.zeros(parse_dtype("dtype", dtype), checked).owner
    return array


def adapter_name() -> str:
    """The GPU in use and its API. Raises `UnsupportedError` if there is none."""
    return the_device().target.name
