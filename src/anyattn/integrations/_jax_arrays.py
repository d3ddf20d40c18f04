"""What the integrations for JAX code share. Importing it says how to install JAX."""

from __future__ import annotations

from typing import Any

from anyattn._call.parsing import on_host

try:
    import jax
    import jax.numpy as jnp
except ImportError as error:
    raise ImportError(
        f'this integration needs JAX ({error}); install it with: pip install "anyattn[jax]"'
    ) from error

__all__ = ["as_array", "as_bias", "jax", "jnp", "mean_values"]


def as_array(name: str, value: Any) -> Any:
    """JAX would read the memory of a tensor subclass that holds no values."""
    return jnp.asarray(value if isinstance(value, jax.Array) else on_host(name, value))


def as_bias(value: Any, dtype: Any) -> Any:
    """Integers and flags are added to the scores as numbers."""
    bias = as_array("bias", value)
    is_float = jnp.issubdtype(bias.dtype, jnp.inexact)
    return bias if is_float else bias.astype(jnp.promote_types(dtype, jnp.float32))


def mean_values(v: Any, heads: int) -> Any:
    """What JAX and Flax give a row that sees no key, for each of the queries' heads."""
    return jnp.repeat(v.mean(axis=-3, keepdims=True), heads // max(v.shape[-2], 1), axis=-2)
