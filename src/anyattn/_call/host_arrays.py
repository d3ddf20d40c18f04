"""Lets the helpers work in NumPy on the host memory of any framework's arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._call.adapters import framework_of, not_floating
from anyattn._call.parsing import on_host
from anyattn._core.checks import copied, shown
from anyattn._core.dtypes import FLOATING, dtype_of
from anyattn._core.errors import InputError, UnsupportedError


def is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack__")


def view(name: str, array: Any, *, writing: bool = False) -> NDArray[Any]:
    """The array's own memory, as a NumPy array."""
    framework = framework_of(name, array)
    if framework.needs_gradient(array):
        raise UnsupportedError(
            f"{name} requires gradients, and this function has no backward pass; "
            "call under torch.no_grad() or detach it"
        )
    borrow = framework.borrow_for_writing if writing else framework.borrow
    borrowed = borrow(name, array)
    if (device := borrowed.form.device) != "cpu":
        raise UnsupportedError(
            f"{name} is on device {device}, and this function works in host memory only"
        )
    if borrowed.form.dtype.kind == "other":
        raise InputError(f"{name} must hold real numbers, got dtype {borrowed.form.dtype}")
    return borrowed.to_numpy()


def floats(name: str, array: Any) -> NDArray[Any]:
    values = view(name, array)
    if dtype_of(values.dtype) not in FLOATING:
        raise not_floating(name, values.dtype)
    return values


def integers(name: str, value: Any) -> NDArray[Any]:
    """An integer array in place, or a new one from an int or nested lists."""
    values = on_host(name, value) if is_array(value) else copied(value)
    if not values.size:
        return np.empty(values.shape, np.int64)
    if values.dtype.kind not in "iu":
        got = f"dtype {values.dtype}" if is_array(value) else shown(value)
        raise InputError(f"{name} must hold integers, got {got}")
    return values


def result_like(like: Any, values: NDArray[Any], dtype: np.dtype[Any] | None = None) -> Any:
    """A copy of `values`, in `dtype` if one is given, as the kind of array that `like` is."""
    framework = framework_of("the result", like)
    result = framework.allocate(dtype_of(values.dtype if dtype is None else dtype), values.shape)
    result.to_numpy()[...] = values
    return framework.finish(result, like)
