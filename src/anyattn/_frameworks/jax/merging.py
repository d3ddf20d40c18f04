"""What `merge` needs to work in JAX's own operations."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from anyattn._core.dtypes import FLOATING, FLOATING_NAMES, dtype_of
from anyattn._core.errors import InputError
from anyattn._frameworks.jax.arrays import as_jax
from anyattn._frameworks.jax.tracing import has_tracers


def is_needed(outs: Any, lses: Any) -> bool:
    return has_tracers((outs, lses))


def floats(name: str, array: Any) -> Any:
    if not hasattr(array, "__dlpack__"):
        raise InputError(f"{name} must be an array, got {type(array).__name__}")
    array = as_jax(name, array)
    if dtype_of(array.dtype) not in FLOATING:
        raise InputError(f"{name} must be {FLOATING_NAMES}, got dtype {array.dtype}")
    return array


def cast(array: Any, dtype: Any) -> Any:
    return array.astype(dtype)


def constant(array: Any) -> Any:
    return jax.lax.stop_gradient(array)


def widest() -> Any:
    return jax.dtypes.canonicalize_dtype(jnp.float64)
