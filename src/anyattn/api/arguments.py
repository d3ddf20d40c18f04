"""Reads single arguments, whichever framework they come from."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyattn.arrays import Array
from anyattn.errors import InputError, UnsupportedError
from anyattn.frameworks import framework_of
from anyattn.problem import options as checks


def borrow(name: str, array: Any) -> Array:
    framework = framework_of(name, array)
    if framework.needs_gradient(array):
        raise UnsupportedError(
            f"{name} requires gradients, which only q, k, v, mask, bias and sinks can have, in "
            "reverse mode and with a PyTorch q; call under torch.no_grad() or detach it"
        )
    return framework.borrow(name, array)


def on_host(name: str, value: Any) -> Any:
    """A small array of any framework as a NumPy array; anything else as it is."""
    if type(value) is np.ndarray or not hasattr(value, "__dlpack__"):
        return value
    array = borrow(name, value)
    if getattr(value, "is_cuda", False):
        array = borrow(name, value.cpu())
    if array.form.device != "cpu" or array.form.dtype.kind == "other":
        raise InputError(
            f"{name} must hold real numbers in host memory, "
            f"got {array.form.dtype} on device {array.form.device}"
        )
    return array.to_numpy()


def number(name: str, value: Any) -> float:
    return checks.finite_number(name, value if type(value) is float else on_host(name, value))


def probability(name: str, value: Any) -> float:
    share = number(name, value)
    if not 0 <= share <= 1:
        raise InputError(f"{name} must lie from 0 to 1, got {checks.shown(value)}")
    return share


def floats(name: str, value: Any) -> Array:
    """An array in place, or a number or a list of numbers as a new one."""
    if hasattr(value, "__dlpack__"):
        return borrow(name, value)
    if not isinstance(value, (list, tuple)):
        return borrow(name, np.array(number(name, value)))
    values = checks.copied(value)
    if values.dtype.kind not in "iuf":
        raise InputError(f"{name} must hold numbers, got {checks.shown(value)}")
    return borrow(name, values.astype(np.float64))
