"""NumPy arrays, with the types of ml_dtypes."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._call import host_arrays
from anyattn._call.adapters import Namespace
from anyattn._core.arrays import Array, Form, address_of, new_array
from anyattn._core.dtypes import DType, dtype_of
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.jax import tracing as jax_tracing


class _WithoutGradients(Namespace):
    def weigh_rows(self, rows: Any, weights: Any, kept: Any) -> Any:
        product = rows * weights
        product[~kept[..., 0]] = 0  # Far cheaper than a `where` over every element.
        return product


NAMESPACE = _WithoutGradients(
    np, lambda array, dtype: array.astype(dtype, copy=False), np.asarray, host_arrays.floats
)


@lru_cache(maxsize=1024)
def _form(dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]) -> Form:
    return Form(dtype_of(dtype), shape, strides)


@lru_cache(maxsize=256)
def _new_form(dtype: DType, shape: tuple[int, ...]) -> tuple[Form, np.dtype[Any]]:
    return Form.contiguous(dtype, shape), dtype.numpy


def borrow(name: str, array: NDArray[Any]) -> Array:
    return new_array((_form(array.dtype, array.shape, array.strides), address_of(array), array))


def borrow_for_writing(name: str, array: NDArray[Any]) -> Array:
    if not array.flags.writeable:
        raise InputError(f"{name} is read-only; pass a writable array")
    return borrow(name, array)


def needs_gradient(array: Any) -> bool:
    return False


def allocate(dtype: DType, shape: tuple[int, ...], device: str = "cpu") -> Array:
    if device != "cpu":
        raise UnsupportedError(
            f"no back end takes DLPack arrays on device {device}; pass torch.from_dlpack(q)"
        )
    form, numpy_dtype = _new_form(dtype, shape)
    array = np.empty(shape, numpy_dtype)
    return new_array((form, address_of(array), array))


def allocator_like(array: NDArray[Any]) -> Callable[[Any], Any]:
    return empty_like


def empty_like(array: NDArray[Any]) -> NDArray[Any]:
    return np.empty(array.shape, array.dtype)


def maker(dtype: DType, *, zeroed: bool = False) -> Callable[[tuple[int, ...]], Any]:
    return partial(np.zeros if zeroed else np.empty, dtype=dtype.numpy)


def zeros(dtype: DType, shape: tuple[int, ...], device: str = "cpu") -> Array:
    return borrow("zeros", np.zeros(shape, dtype.numpy))


def own_dtype(dtype: DType) -> Any:
    return dtype.numpy


def draw_seed() -> int:
    jax_tracing.check_may_draw()
    return int(np.random.randint(2**63 - 1, dtype=np.int64))


def finish(result: Array, like: Any) -> Any:
    return result.owner
