"""Makes JAX arrays of arguments."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anyattn._call.adapters import Namespace, not_floating
from anyattn._call.parsing import on_host
from anyattn._core.checks import shown
from anyattn._core.dtypes import FLOATING, dtype_of
from anyattn._core.errors import InputError, UnsupportedError


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def mapped_size(operands: Any, axes: Any) -> Any:
    """The number of examples in a `vmap`."""
    return next(x.shape[at] for x, at in zip(operands, axes, strict=True) if at is not None)


def as_jax(name: str, array: Any) -> Any:
    """An array of any framework. JAX narrows 64-bit types, which must not change an integer."""
    if isinstance(array, jax.Array):
        if jnp.issubdtype(array.dtype, jax.dtypes.extended):
            raise InputError(f"{name} must hold numbers, got dtype {array.dtype}")
        platforms = () if is_traced(array) else {device.platform for device in array.devices()}
        for platform in platforms:
            if platform != "cpu":
                raise not_on_cpu(name, platform)
        return array
    values = on_host(name, array)
    if values.dtype.kind in "OSUMm":
        raise InputError(f"{name} must hold numbers, got {shown(array)}")
    if values.dtype.kind in "iu" and values.size:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(values.dtype))
        if values.min() < limits.min or values.max() > limits.max:
            raise InputError(
                f"{name} has integers beyond {limits.dtype}, which JAX holds only with "
                "jax_enable_x64"
            )
    return jnp.asarray(values)


def not_on_cpu(name: str, platform: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is on JAX's platform {platform}, and anyattn takes JAX arrays on the CPU only; "
        'use jax.nn.dot_product_attention there, or move it to jax.devices("cpu")[0]'
    )


def _floats(name: str, array: Any) -> Any:
    if not hasattr(array, "__dlpack__"):
        raise InputError(f"{name} must be an array, got {type(array).__name__}")
    array = as_jax(name, array)
    if dtype_of(array.dtype) not in FLOATING:
        raise not_floating(name, array.dtype)
    return array


def _cast(array: Any, dtype: Any) -> Any:
    """Without its 64-bit types, JAX takes float64 to mean float32."""
    return array.astype(jax.dtypes.canonicalize_dtype(dtype))


NAMESPACE = Namespace(jnp, _cast, jax.lax.stop_gradient, _floats)
