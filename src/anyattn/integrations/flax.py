"""An `attention_fn` for the attention layers of Flax Linen and NNX."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from anyattn._api import attention
from anyattn._call.parsing import bounded_number
from anyattn._core.checks import flag
from anyattn._core.dtypes import FLOATING, dtype_of
from anyattn._core.errors import InputError, UnsupportedError
from anyattn.integrations._jax_arrays import as_array, as_bias, jax, jnp, mean_values

__all__ = ["dot_product_attention"]


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    broadcast_dropout: bool = True,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    *,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    promote_dtype: Callable[..., Any] | None = None,
    is_causal: bool = False,
    preferred_element_type: Any = None,
) -> Any:
    """Flax's function, for arrays on the CPU, in memory linear in the lengths.

    As there, a row that sees no key gives equal weights to all the values.

    Args:
        query: `(*batch, T, N, H)`.
        key, value: `(*batch, S, K, H)`, where K divides N. The values may have their own H.
        bias, mask: Broadcast to `(*batch, N, T, S)`. A zero in the mask, of any dtype, hides a key.
        broadcast_dropout: All the heads and batch entries share one pattern.
        dropout_rng: A JAX key. It is needed if `dropout_rate` is positive, unless `deterministic`.
        dtype: What the inputs are cast to. The default is their common type.
        precision: Changes nothing, since no product is computed in less than float32.
        module: Raises, as there are no weights to sow. So do the three einsum arguments.
        force_fp32_for_softmax: Gives a float32 result for 16-bit inputs, as in Linen.
        promote_dtype: NNX's function that casts `(query, key, value)`.
        is_causal: Query i sees keys up to i.
        preferred_element_type: The result's dtype.
    """
    for name, given in (
        ("sow_weights (the argument `module`)", module),
        ("einsum_dot_general", einsum_dot_general),
        ("qk_attn_weights_einsum", qk_attn_weights_einsum),
        ("attn_weights_value_einsum", attn_weights_value_einsum),
    ):
        if given is not None:
            raise UnsupportedError(
                f"{name} needs the matrix of weights, which anyattn never stores; "
                "use Flax's own attention_fn for this layer"
            )
    q, k, v = _tensors((query, key, value), dtype, promote_dtype)
    scores = (*q.shape[:-3], q.shape[-2], q.shape[-3], k.shape[-3])
    if bias is not None:
        bias = _per_score("bias", as_bias(bias, q.dtype), scores)
    if mask is not None:
        mask = _per_score("mask", as_array("mask", mask).astype(bool), scores)
    out_dtype = q.dtype if preferred_element_type is None else jnp.dtype(preferred_element_type)
    if flag("force_fp32_for_softmax", force_fp32_for_softmax) and out_dtype.itemsize < 4:
        out_dtype = jnp.dtype("float32")
    rate = 0.0 if flag("deterministic", deterministic) else dropout_rate
    if (rate := bounded_number("dropout_p", rate)) and dropout_rng is None:
        raise InputError("dropout_rng is needed for dropout, unless deterministic=True")

    shares_pattern = flag("broadcast_dropout", broadcast_dropout) and bool(rate)
    attend: Any = partial(_attend, dropout_p=rate, causal=is_causal, out_dtype=out_dtype)
    if shares_pattern:
        attend = partial(_head_by_head, attend)
    for _ in range(q.ndim - (3 if shares_pattern else 4)):
        attend = partial(_along_first_axis, attend, shares_pattern)
    return attend(q, k, v, bias, mask, dropout_rng if rate else None)


def _tensors(given: tuple[Any, ...], dtype: Any, promote: Callable[..., Any] | None) -> Any:
    arrays = tuple(map(as_array, ("query", "key", "value"), given))
    if promote is not None:
        arrays = promote(arrays, dtype=dtype)
    else:
        dtype = jnp.result_type(*arrays, float) if dtype is None else dtype
        arrays = tuple(array.astype(dtype) for array in arrays)
    q, k, v = arrays
    described = ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)
    if any(dtype_of(array.dtype) not in FLOATING for array in arrays):
        raise InputError(
            f"query, key and value need a floating dtype of 16 bits or more, got {described}"
        )
    is_alike = (
        q.ndim == k.ndim >= 3 and q.shape[:-3] == k.shape[:-3] and k.shape[:-1] == v.shape[:-1]
    )
    if not is_alike or not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        raise InputError(
            "query must be (*batch, T, N, H), and key and value (*batch, S, K, H), where K "
            f"divides N; got {described}"
        )
    return arrays


def _per_score(name: str, array: Any, scores: tuple[int, ...]) -> Any:
    """With as many axes as the scores have."""
    shape = (1,) * (len(scores) - array.ndim) + array.shape
    if len(shape) > len(scores) or any(
        size not in (1, full) for size, full in zip(shape, scores, strict=True)
    ):
        raise InputError(
            f"{name} must broadcast to (*batch, N, T, S) = {scores}, got shape {array.shape}"
        )
    return array.reshape(shape)


def _along_first_axis(attend: Any, shares_pattern: bool, *arguments: Any) -> Any:
    """Maps where reshaping would have to expand a broadcast mask or bias."""
    *arrays, rng = arguments
    size = len(arrays[0])
    axes = [None if x is None or len(x) != size else 0 for x in arrays]
    arrays = [x if x is None or at == 0 else x[0] for x, at in zip(arrays, axes, strict=True)]
    if rng is None or shares_pattern:
        return jax.vmap(attend, (*axes, None))(*arrays, rng)
    return jax.vmap(attend, (*axes, 0))(*arrays, jax.random.split(rng, size))


def _head_by_head(attend: Any, q: Any, k: Any, v: Any, bias: Any, mask: Any, rng: Any) -> Any:
    """Dropout's pattern depends on the head's number, so each head runs as the first of a call."""
    queries, heads, kv_heads = q.shape[0], q.shape[1], k.shape[1]

    def grouped(x: Any) -> Any:
        return None if x is None else x.reshape(kv_heads if len(x) > 1 else 1, -1, 1, *x.shape[1:])

    q = q.swapaxes(0, 1).reshape(kv_heads, heads // kv_heads, queries, 1, q.shape[2])
    k, v = (x.swapaxes(0, 1)[:, None, :, None] for x in (k, v))
    in_group = partial(_along_first_axis, attend, True)
    out = _along_first_axis(in_group, True, q, k, v, grouped(bias), grouped(mask), rng)
    return out.reshape(heads, queries, v.shape[-1]).swapaxes(0, 1)


def _attend(
    q: Any, k: Any, v: Any, bias: Any, mask: Any, rng: Any, *, causal: bool, **options: Any
) -> Any:
    """With one batch axis, or none."""
    options |= {"seed": rng, "layout": "bshd"}
    call: Any = partial(attention, q, k, v, bias=bias, mask=mask, causal=causal, q_offset=0)
    if mask is None or not k.shape[-3]:
        return call(**options)
    out, lse = call(**options, return_lse=True)
    sees_none = (jax.lax.stop_gradient(lse) == -jnp.inf)[..., None]
    if rng is None:
        equal = mean_values(v, q.shape[-2]).astype(out.dtype)
    else:
        # Equal weights are dropped too. The mask skips all other rows, and so nearly all the work.
        q, k = (jnp.zeros_like(x[..., :1]) for x in (q, k))
        equal = attention(q, k, v, mask=sees_none, **options)
    return jnp.where(sees_none.swapaxes(-2, -3), equal, out)
