"""`jax.nn.dot_product_attention`, computed by anyattn."""

from __future__ import annotations

from typing import Any

from anyattn._api import attention
from anyattn._core.checks import flag, shown
from anyattn._core.dtypes import FLOATING, dtype_of
from anyattn._core.errors import InputError, UnsupportedError
from anyattn.integrations._jax_arrays import as_array, as_bias, jax, jnp, mean_values

__all__ = ["dot_product_attention"]

_HIDDEN_SCORE = -0.7 * float(jnp.finfo(jnp.float32).max)
"""What JAX puts in the place of a hidden key's score."""


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
) -> Any:
    """JAX's function, for arrays on the CPU, in memory linear in the lengths.

    As there, positions count from the first key, and a row that sees no key is the mean of all
    the values.

    Args:
        query: `(B, T, N, H)` or `(T, N, H)`.
        key, value: `(B, S, K, H)` or `(S, K, H)`, where K divides N.
        bias, mask: Broadcast to `(B, N, T, S)`. The mask is boolean, and True keeps a key.
        scale: Multiplies the scores. The default is `1 / sqrt(H)`.
        is_causal: Query i sees keys up to i.
        query_seq_lengths, key_value_seq_lengths: `(B,)`. Rows past the first give zeros, and keys
            past the second are hidden.
        local_window_size: `(left, right)`, or one number for both.
        implementation: None or "xla", whose meaning this has.
        return_residual: Also return the log-sum-exp, `(B, T, N)`, which has no gradient.
        dropout_rate, deterministic: Not JAX's. Flax Linen leaves out the arguments that an
            `attention_fn` does not name, so these are named in order to refuse dropout.
    """
    if dropout_rate and not deterministic:
        raise UnsupportedError(
            "JAX's dot_product_attention has no dropout; as a Flax attention_fn, use "
            "anyattn.integrations.flax.dot_product_attention"
        )
    _check_implementation(implementation)
    shape = jnp.shape(query)
    q, k, v = _tensors(query, key, value)
    batch, queries, heads, _ = q.shape
    if mask is not None and (mask := as_array("mask", mask)).dtype != bool:
        raise InputError(f"mask must be boolean, got {mask.dtype}; pass numbers to add as bias")
    bias = None if bias is None else as_bias(bias, q.dtype)
    window: Any = local_window_size
    if window is not None and not isinstance(window, (tuple, list)):
        window = tuple(window) if jnp.ndim(window) else (window, window)
    q_lengths = _lengths("query_seq_lengths", query_seq_lengths, batch, queries)
    kv_lengths = _lengths("key_value_seq_lengths", key_value_seq_lengths, batch, k.shape[1])
    may_see_none = any(x is not None for x in (mask, kv_lengths, window)) and k.shape[1] > 0

    needs_lse = flag("return_residual", return_residual) or may_see_none
    out: Any = attention(
        q, k, v, scale=scale, causal=is_causal, window=window, q_offset=0, mask=mask, bias=bias,
        q_lengths=q_lengths, kv_lengths=kv_lengths, layout="bshd", return_lse=needs_lse,
    )  # fmt: skip
    if needs_lse:
        # No operation here gives -inf, at which `jax.debug_infs` would stop.
        out, lse = out[0], jax.lax.stop_gradient(out[1])
        is_hidden = lse == -jnp.inf
    if may_see_none:
        sees_none = is_hidden.swapaxes(1, 2)
        if q_lengths is not None:  # Later rows keep their zeros.
            sees_none &= jnp.arange(queries)[None, :, None] < q_lengths[:, None, None]
        out = jnp.where(sees_none[..., None], mean_values(v, heads), out)
    if not return_residual:
        return out.reshape(shape)
    if k.shape[1]:
        lse = jnp.where(is_hidden, _HIDDEN_SCORE, lse)
    return out.reshape(shape), lse.swapaxes(1, 2).astype(q.dtype).reshape(shape[:-1])


def _check_implementation(implementation: Any) -> None:
    if implementation == "cudnn":
        raise UnsupportedError(
            'implementation="cudnn" needs a GPU, and anyattn takes JAX arrays on the CPU only'
        )
    if implementation not in (None, "xla"):
        raise InputError(f'implementation must be None or "xla", got {shown(implementation)}')


def _tensors(*given: Any) -> list[Any]:
    """Each with four axes."""
    query, key, value = arrays = list(map(as_array, ("query", "key", "value"), given))
    described = ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)
    if not query.dtype == key.dtype == value.dtype or dtype_of(key.dtype) not in FLOATING:
        raise InputError(
            f"query, key and value must have one floating dtype of 16 bits or more, got {described}"
        )
    tensors = [array.reshape((1,) * (4 - array.ndim) + array.shape) for array in arrays]
    if any(tensor.ndim > 4 for tensor in tensors) or tensors[1].shape != tensors[2].shape:
        raise InputError(
            f"query must be (B, T, N, H), and key and value both (B, S, K, H); got {described}"
        )
    return tensors


def _lengths(name: str, lengths: Any, batch: int, longest: int) -> Any:
    """JAX only compares positions with these, so any number is a valid length."""
    if lengths is None:
        return None
    lengths = as_array(name, lengths)
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise InputError(
            f"{name} must hold one integer for each batch entry, shape ({batch},); "
            f"got {lengths.dtype} of shape {lengths.shape}"
        )
    return jnp.clip(lengths, 0, min(longest, jnp.iinfo(lengths.dtype).max))
