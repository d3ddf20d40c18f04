"""Borrows arrays from their frameworks and makes results of the same kind."""

from __future__ import annotations

import sys
from typing import Any, Protocol, cast

import numpy as np

from anyattn import dtypes
from anyattn.arrays import Array, is_masked
from anyattn.dtypes import DType
from anyattn.errors import InputError
from anyattn.frameworks import dlpack_arrays, numpy_arrays
from anyattn.problem.options import shown


class Framework(Protocol):
    def borrow(self, name: str, array: Any) -> Array:
        """The memory of an input, in place."""

    def borrow_for_writing(self, name: str, array: Any) -> Array: ...

    def needs_gradient(self, array: Any) -> bool: ...

    def allocate(self, dtype: DType, shape: tuple[int, ...], device: str = "cpu") -> Array:
        """A new contiguous array."""

    def zeros(self, dtype: DType, shape: tuple[int, ...], device: str = "cpu") -> Array: ...

    def own_dtype(self, dtype: DType) -> Any: ...

    def draw_seed(self) -> int:
        """A number from the framework's own generator."""

    def finish(self, result: Array, like: Any) -> Any:
        """An allocated and filled array, as the kind of object that `like` is."""


_BY_TYPE: dict[type, Framework] = {np.ndarray: numpy_arrays}


def framework_of(name: str, array: Any) -> Framework:
    return _BY_TYPE.get(type(array)) or _recognise(name, array)


def _recognise(name: str, array: Any) -> Framework:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        from anyattn.frameworks import torch_tensors

        _BY_TYPE[type(array)] = torch_tensors
        return torch_tensors
    if issubclass(type(array), np.ndarray):  # Not a proxy that only claims the class.
        if is_masked(array):
            raise InputError(
                f"{name} is a masked array; pass array.filled(value), and hide keys with mask="
            )
        return numpy_arrays
    webgpu_arrays = sys.modules.get(f"{__name__}.webgpu_arrays")
    if webgpu_arrays is not None and isinstance(array, webgpu_arrays.DeviceArray):
        return cast(Framework, webgpu_arrays)
    if hasattr(array, "__dlpack__"):
        return dlpack_arrays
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
        return numpy_arrays.dtype_of(np.dtype(value))
    except (TypeError, ValueError, SyntaxError):
        raise InputError(f'{name} must be a dtype such as "float32", got {shown(value)}') from None
