"""`merge` in JAX's own operations, which its transformations can follow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from anyattn.api.jax.arrays import as_jax, has_tracers
from anyattn.dtypes import FLOATING, FLOATING_NAMES
from anyattn.errors import InputError
from anyattn.frameworks.numpy_arrays import dtype_of


def is_needed(outs: Any, lses: Any) -> bool:
    return has_tracers((outs, lses))


def floats(name: str, array: Any) -> Any:
    if not hasattr(array, "__dlpack__"):
        raise InputError(f"{name} must be an array, got {type(array).__name__}")
    array = as_jax(name, array)
    if dtype_of(array.dtype) not in FLOATING:
        raise InputError(f"{name} must be {FLOATING_NAMES}, got dtype {array.dtype}")
    return array


def merge(outs: Sequence[Any], lses: Sequence[Any], heads_last: bool) -> tuple[Any, Any]:
    """Each `where` keeps a NaN out of the gradients as well, which a weight of zero would not."""
    stacked = jnp.stack(lses).astype(jnp.result_type(outs[0], lses[0], jnp.float32))
    present = stacked != -jnp.inf
    has_keys = present.any(0)
    peak = jnp.where(has_keys, jax.lax.stop_gradient(stacked).max(0), 0)
    terms = jnp.exp(jnp.where(present, stacked, -jnp.inf) - peak)
    total = jnp.where(has_keys, terms.sum(0), 1)
    lse = jnp.where(has_keys, peak + jnp.log(total), -jnp.inf)

    weights = terms / total
    if heads_last:
        weights, present = weights.mT, present.mT
    out: Any = sum(
        jnp.where(rows[..., None], part, 0) * jnp.where(rows, weight, 0)[..., None]
        for part, weight, rows in zip(outs, weights, present, strict=True)
    )
    return out.astype(outs[0].dtype), lse.astype(lses[0].dtype)
