"""Gives PyTorch's arguments their meaning in `anyattn.attention`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyattn._api import attention, varlen_attention
from anyattn._call.inference import infer_by_rule
from anyattn._core.checks import flag
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.torch.tensors import FLOATING_DTYPES, allocator_like, check_tensor
from anyattn._problem.options import PLACES, Arguments
from anyattn.integrations._tensors import check_dtypes
from anyattn.integrations.torch import _broadcasting


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, in memory linear in the lengths.

    Args:
        query, key, value: `(..., L, E)`, `(..., S, E)` and `(..., S, Ev)`, whose leading axes
            broadcast together. Or jagged nested tensors, `(B, H, jagged, E)`.
        attn_mask: Broadcasts to `(..., L, S)`. True keeps a key; floats are added to the scores.
            Or a bias from `torch.nn.attention.bias`.
        dropout_p: The chance that a weight is dropped, in training or not.
        is_causal: Query i sees the keys up to i. It combines with `attn_mask`.
        scale: Multiplies the scores. The default is `1 / sqrt(E)`.
        enable_gqa: Lets key and value have any number of heads, on axis -3, that divides query's.
    """
    check_tensor("query", query)
    check_tensor("key", key)
    check_tensor("value", value)
    check_dtypes("query, key and value", query, key, value)
    grouped = enable_gqa is not False and flag("enable_gqa", enable_gqa)
    causal = is_causal is not False and flag("is_causal", is_causal)
    options: dict[str, Any] = {"scale": scale, "dropout_p": dropout_p}
    if causal:
        options |= {"causal": True, "q_offset": 0}
    if query.is_nested or key.is_nested or value.is_nested:
        return _attend_jagged(query, key, value, attn_mask, grouped, options)
    if attn_mask is not None and type(attn_mask) is not Tensor:
        check_tensor("attn_mask", attn_mask)
        # Importing CausalBias, to ask by its class, would load the whole of torch.compile.
        if hasattr(attn_mask, "seq_len_kv"):
            options |= _causal_bias(attn_mask, causal)
            attn_mask = None
    if not _broadcasting.is_aligned(query, key, value, grouped):
        return _broadcasting.attend(query, key, value, attn_mask, grouped, options)
    if not query.is_contiguous() and _is_fused(query, key, value, attn_mask, dropout_p):
        return _attend_like_the_query(query, key, value, attn_mask, options)
    out: Tensor = attention(query, key, value, mask=attn_mask, **options)
    return out


def attend_if_warm(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The function for eager inference on the CPU, with few checks. None for any other call.

    The arguments must have their declared types, as the dispatcher's do.
    """
    if dropout_p or (attn_mask is not None and attn_mask.dim() == 3) or not _may_fuse():
        return None
    # A warm call has no time to construct `Arguments` by name.
    given = [query, key, value, *_DEFAULTS]
    given[_MASK], given[_SCALE] = attn_mask, scale
    if is_causal:
        given[_CAUSAL], given[_OFFSET] = True, 0
    return infer_by_rule(tuple(given), _RULES[enable_gqa])


def _allocator(grouped: bool, arguments: Arguments) -> Callable[[Tensor], Tensor] | None:
    q, k, v = arguments[:3]
    is_floating = q.dtype == k.dtype == v.dtype and q.dtype in FLOATING_DTYPES
    # A structure does not tell the stride of an axis that is 1 long.
    if is_floating and _broadcasting.is_aligned(q, k, v, grouped) and 1 < q.shape[3] == v.shape[3]:
        is_fused = q.stride(3) == k.stride(3) == v.stride(3) == 1
        return torch.empty_like if is_fused else allocator_like(q)
    return None


_DEFAULTS = Arguments(None, None, None)[3:]
_MASK, _SCALE, _CAUSAL, _OFFSET = (PLACES[it] for it in ("mask", "scale", "causal", "q_offset"))
_RULES = (partial(_allocator, False), partial(_allocator, True))
_may_fuse: Callable[[], bool] = torch.backends.cuda.flash_sdp_enabled


# Models call `view` on the result, so it must be laid out as PyTorch's would be.


def _is_fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float) -> bool:
    """PyTorch's fused kernels follow the query's layout. Its other results are contiguous."""
    if q.stride(3) != 1 or k.stride(3) != 1 or v.stride(3) != 1:
        return False
    if not q.is_cpu:
        return True
    if mask is not None and (mask.requires_grad or mask.dim() == 3):
        return False
    if dropout_p or q.shape[3] != v.shape[3]:
        return False
    # Dynamo cannot read the flag that `sdpa_kernel` sets.
    return torch.compiler.is_dynamo_compiling() or _may_fuse()


def _attend_like_the_query(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    batch_stride, head_stride, row_stride, _ = q.stride()
    is_batch_outside = q.shape[0] == 1 or not 0 < batch_stride < max(head_stride, row_stride)
    if is_batch_outside and 0 < head_stride < row_stride:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        by_token: Tensor = attention(q, k, v, mask=mask, layout="bshd", **options)
        return by_token.transpose(1, 2)
    out: Tensor = attention(q, k, v, mask=mask, **options)
    if is_batch_outside or q.shape[3] != v.shape[3]:
        return out
    return torch.empty_like(q, dtype=out.dtype).copy_(out)


def _causal_bias(bias: Any, is_causal: bool) -> dict[str, Any]:
    """Such a tensor holds no values, only the corner that its triangle starts from."""
    if is_causal:
        raise InputError("is_causal must be False when attn_mask is a CausalBias")
    is_upper_left = bias.variant.name == "UPPER_LEFT"
    return {"causal": True, "q_offset": 0 if is_upper_left else bias.seq_len_kv - bias.seq_len_q}


def _attend_jagged(
    q: Any, k: Any, v: Any, mask: Tensor | None, grouped: bool, options: dict[str, Any]
) -> Tensor:
    if mask is not None or not all(_is_packed(each) for each in (q, k, v)):
        raise UnsupportedError(
            "nested query, key and value must all have layout=torch.jagged, the shape "
            "(B, H, jagged, E) and no holes, and take no attn_mask"
        )
    if not grouped and k.shape[1] not in (1, q.shape[1]):
        raise InputError(f"query has {q.shape[1]} heads and key {k.shape[1]}; pass enable_gqa=True")
    if k.offsets() is not v.offsets() and not torch.equal(k.offsets(), v.offsets()):
        raise InputError("the sequences of key and value must have the same lengths")
    packed = [each.transpose(1, 2).values() for each in (q, k, v)]
    out = varlen_attention(packed[0], packed[1], packed[2], q.offsets(), k.offsets(), **options)
    return torch.nested.nested_tensor_from_jagged(out, q.offsets()).transpose(1, 2)


def _is_packed(tensor: Any) -> bool:
    return (
        tensor.layout == torch.jagged
        and tensor.dim() == 4
        and isinstance(tensor.shape[2], torch.SymInt)
        and tensor.lengths() is None
    )
