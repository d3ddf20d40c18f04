"""Any object with `__dlpack__`.

The capsule is read here because `numpy.from_dlpack` refuses bfloat16. It is never consumed, so
its own destructor releases the memory once the borrowed array is dropped.
"""

from __future__ import annotations

import ctypes
import math
import sys
from typing import Any

import numpy as np

from anyattn._core import dtypes
from anyattn._core.arrays import Array, Form
from anyattn._core.dtypes import DType
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks import numpy_arrays


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class _ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("describe", ctypes.c_void_p),
    )


_ALIGNMENT = 64
_READ_ONLY_OR_COPIED = 0b11
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_SINGLE_TYPES = {6: "bool", 10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2"}
_HOST_DEVICES = (1, 3, 11)  # Plain memory, and memory pinned for CUDA or ROCm.
_DEVICE_NAMES = {2: "cuda", 4: "opencl", 7: "vulkan", 8: "metal", 10: "rocm", 13: "cuda"}

_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tensor_describer(kind: type) -> int | None:
    """The function of DLPack's exchange API that fills in a `DLTensor` for an object of `kind`."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if not _is_named(capsule, b"dlpack_exchange_api"):
        return None
    api = _ExchangeApi.from_address(_contents(capsule, b"dlpack_exchange_api"))
    return api.describe if api.major == 1 else None


def borrow(name: str, array: Any) -> Array:
    return _open(name, array)[0]


def borrow_for_writing(name: str, array: Any) -> Array:
    borrowed, writable = _open(name, array)
    if not writable:
        raise InputError(f"{name} is not exported as writable through DLPack; pass a NumPy array")
    return borrowed


def needs_gradient(array: Any) -> bool:
    return False


zeros, own_dtype, draw_seed = numpy_arrays.zeros, numpy_arrays.own_dtype, numpy_arrays.draw_seed


def allocate(dtype: DType, shape: tuple[int, ...], device: str = "cpu") -> Array:
    """Aligned, so that JAX takes it over without a copy."""
    size = dtype.size * math.prod(shape)
    block = numpy_arrays.allocate(dtypes.INT8, (size + _ALIGNMENT,), device)
    array = np.ndarray(shape, dtype.numpy, block.owner, -block.address % _ALIGNMENT)
    return numpy_arrays.borrow("the result", array)


def finish(result: Array, like: Any) -> Any:
    """DLPack cannot make arrays, so only libraries with the array API get their own kind back."""
    jax = sys.modules.get("jax")
    if jax and isinstance(like, jax.Array):
        return jax.device_put(result.owner, like.device if like.committed else None)
    if not hasattr(like, "__array_namespace__"):
        return result.owner
    library, dtype = like.__array_namespace__(), result.form.dtype.name
    # MLX has no `device`, and narrows float64 unless it is asked for.
    options = {"device": like.device} if hasattr(like, "device") else {}
    if hasattr(library, dtype):
        options["dtype"] = getattr(library, dtype)
    try:
        return library.asarray(result.owner, **options)
    except (RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"the library of {type(like).__name__} cannot hold a result of dtype {dtype}; "
            "ask for another dtype, or pass NumPy arrays"
        ) from error


def _open(name: str, array: Any) -> tuple[Array, bool]:
    capsule = _export(name, array)
    if _is_named(capsule, b"dltensor_versioned"):
        managed = _VersionedTensor.from_address(_contents(capsule, b"dltensor_versioned"))
        if managed.major != 1:
            raise InputError(f"{name} uses DLPack {managed.major}; versions 0 and 1 can be read")
        tensor, writable = managed.tensor, not managed.flags & _READ_ONLY_OR_COPIED
    elif _is_named(capsule, b"dltensor"):
        tensor, writable = _Tensor.from_address(_contents(capsule, b"dltensor")), False
    else:
        raise InputError(f"{name}.__dlpack__() must return an unused DLPack capsule")
    return Array(_form(tensor), (tensor.data or 0) + tensor.byte_offset, capsule), writable


def _check_not_traced(name: str, array: Any) -> None:
    jax, mlx = sys.modules.get("jax"), sys.modules.get("mlx.core")
    if jax and isinstance(array, jax.core.Tracer):
        raise UnsupportedError(
            f"{name} is being traced by JAX, and its values are needed now; call this outside "
            "jit, grad and vmap"
        )
    if mlx and isinstance(array, mlx.array):
        # Under mx.grad an array exports its values, and its gradient would silently be zero.
        # Only asynchronous evaluation of a new node tells such an array from another.
        try:
            mlx.async_eval(mlx.stop_gradient(array))
        except ValueError as error:
            raise UnsupportedError(
                f"{name} is being traced by MLX, which cannot follow anyattn's kernels; call "
                "this outside mx.grad, mx.vmap and mx.compile"
            ) from error


def _export(name: str, array: Any) -> Any:
    _check_not_traced(name, array)
    try:
        try:
            return array.__dlpack__(max_version=(1, 1))
        except TypeError:  # Producers older than DLPack 1.0 take no version.
            return array.__dlpack__()
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{name} could not be exported through DLPack: {reason}") from error


def _form(tensor: _Tensor) -> Form:
    family = _FAMILIES.get(tensor.code, f"DLPack type {tensor.code}, bits ")
    type_name = _SINGLE_TYPES.get(tensor.code, f"{family}{tensor.bits}")
    dtype = dtypes.by_name(type_name if tensor.lanes == 1 else f"{type_name}x{tensor.lanes}")
    device = "cpu"
    if tensor.device_type not in _HOST_DEVICES:
        kind = _DEVICE_NAMES.get(tensor.device_type, f"dlpack-{tensor.device_type}")
        device = f"{kind}:{tensor.device_id}"
    shape = tuple(tensor.shape[: tensor.ndim])
    if not tensor.strides:
        return Form.contiguous(dtype, shape, device)
    strides = tuple(step * dtype.size for step in tensor.strides[: tensor.ndim])
    return Form(dtype, shape, strides, device)
