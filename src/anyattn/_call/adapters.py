"""What each framework's adapter offers, and which one an array belongs to."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from anyattn._core import dtypes
from anyattn._core.arrays import Array, is_masked
from anyattn._core.checks import shown
from anyattn._core.dtypes import DType, dtype_of
from anyattn._core.errors import InputError


class Framework(Protocol):
    def borrow(self, name: str, array: Any) -> Array:
        """The memory of an input, in place."""

    def borrow_for_writing(self, name: str, array: Any) -> Array: ...

    def needs_gradient(self, array: Any) -> bool: ...

    def allocate(self, dtype: DType, shape: tuple[int, ...], device: str = "cpu") -> Array:
        """A new contiguous array."""

    def allocator_like(self, array: Any) -> Callable[[Any], Any]:
        """Makes a contiguous array like one that is contiguous if and only if this one is.

        It is needed if the native entry reads this kind of array.
        """

    def maker(self, dtype: DType, *, zeroed: bool = False) -> Callable[[tuple[int, ...]], Any]:
        """Makes contiguous host arrays of its own kind from shapes. Needed as the above is."""

    def zeros(self, dtype: DType, shape: tuple[int, ...], device: str = "cpu") -> Array: ...

    def own_dtype(self, dtype: DType) -> Any: ...

    def draw_seed(self) -> int:
        """A number from the framework's own generator."""

    def finish(self, result: Array, like: Any) -> Any:
        """An allocated and filled array, as the kind of object that `like` is."""


class Namespace(NamedTuple):
    """A framework's own operations, which its gradients and compilers can follow."""

    xp: Any
    """Its module of the functions that NumPy, PyTorch and JAX spell alike."""
    cast: Callable[[Any, Any], Any]
    stop_gradient: Callable[[Any], Any]
    floats: Callable[[str, Any], Any]
    """Checks a named argument, and gives it as an array that `xp` takes."""

    def weigh_rows(self, rows: Any, weights: Any, kept: Any) -> Any:
        """`rows * weights`. A row that is not kept gives zeros, and no NaN to any gradient."""
        return self.xp.where(kept, rows, 0) * self.xp.where(kept, weights, 0)


def not_floating(name: str, dtype: object) -> InputError:
    return InputError(f"{name} must be {dtypes.FLOATING_NAMES}, got dtype {dtype}")


_BY_TYPE: dict[type, Framework] = {}


def framework_of(name: str, array: Any) -> Framework:
    return _BY_TYPE.get(type(array)) or _recognise(name, array)


@cache
def adapter(module: str) -> Any:
    """Adapters build on this layer, and some import a framework, so each loads when needed."""
    return import_module(f"anyattn._frameworks.{module}")


def _recognise(name: str, array: Any) -> Framework:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return _BY_TYPE.setdefault(type(array), adapter("torch.tensors"))
    if issubclass(type(array), np.ndarray):  # Not a proxy that only claims the class.
        if is_masked(array):
            raise InputError(
                f"{name} is a masked array; pass array.filled(value), and hide keys with mask="
            )
        return _BY_TYPE.setdefault(type(array), adapter("numpy_arrays"))
    webgpu_arrays = sys.modules.get("anyattn._frameworks.webgpu_arrays")
    if webgpu_arrays is not None and isinstance(array, webgpu_arrays.DeviceArray):
        return cast(Framework, webgpu_arrays)
    if hasattr(array, "__dlpack__"):
        return cast(Framework, adapter("dlpack_arrays"))
    raise InputError(
        f"{name} must be a NumPy array, a PyTorch tensor or an object with __dlpack__, "
        f"got {type(array).__name__}"
    )


def parse_dtype(name: str, value: Any) -> DType:
    """A dtype given as a name or as any framework's object."""
    if isinstance(value, str) or type(value).__module__ in ("torch", "mlx.core"):
        dtype = dtypes.by_name(str(value).removeprefix("torch.").removeprefix("mlx.core."))
        if dtype.kind != "other":
            return dtype
    try:
        return dtype_of(np.dtype(value))
    except (TypeError, ValueError, SyntaxError):
        raise InputError(f'{name} must be a dtype such as "float32", got {shown(value)}') from None
