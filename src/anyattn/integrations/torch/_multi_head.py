"""The self-attention inside PyTorch's fast paths, which pack a padded batch into nested tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from anyattn._api import attention, varlen_attention
from anyattn._call.adapters import parse_dtype
from anyattn._call.inference import infer
from anyattn._core.arrays import Form, new_array
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.torch import private
from anyattn._frameworks.torch.tensors import FLOATING_DTYPES
from anyattn._problem.options import PLACES, Arguments

_KEY_PADDING = 1
_BY_TOKEN = Arguments(None, None, None, layout="bshd")
_BEFORE_OUT, _AFTER_OUT = _BY_TOKEN[3 : PLACES["out"]], _BY_TOKEN[PLACES["out"] + 1 :]


class Call(NamedTuple):
    """The arguments of `aten::_native_multi_head_attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    embed_dim: int
    heads: int
    qkv_weight: Tensor
    qkv_bias: Tensor
    out_weight: Tensor
    out_bias: Tensor
    mask: Tensor | None = None
    need_weights: bool = True
    average_weights: bool = True
    mask_type: int | None = None


def attend(call: Call) -> Tensor:
    x, key, value, _, heads, qkv_weight, qkv_bias, out_weight, out_bias, mask = call[:10]
    if x.is_nested:
        return _attend_nested(call)
    if mask is None and x is key is value and not private.is_watching() and x.is_cpu:
        x = x.contiguous()
        joined = _attend_by_address(x, linear(x, qkv_weight, qkv_bias), heads)
        return linear(joined, out_weight, out_bias)
    if mask is not None:
        mask = mask[:, None, None] if call.mask_type == _KEY_PADDING else mask
        mask = ~mask if mask.dtype == torch.bool else mask  # Here True hides a key.
    q, k, v = _projections(call, lambda tokens: tokens)
    return linear(attention(q, k, v, mask=mask, layout="bshd").flatten(2), out_weight, out_bias)


def _attend_by_address(x: Tensor, qkv: Tensor, heads: int) -> Tensor:
    """On a few tokens, PyTorch's views of q, k, v and the result would cost more than the call."""
    part, whole, step = _forms(qkv.dtype, x.shape, qkv.shape, heads)
    start, joined = qkv.data_ptr(), torch.empty_like(x)
    q, k = new_array((part, start, qkv)), new_array((part, start + step, qkv))
    v, out = new_array((part, start + 2 * step, qkv)), new_array((whole, joined.data_ptr(), joined))
    infer((q, k, v, *_BEFORE_OUT, out, *_AFTER_OUT), qkv)
    return joined


@lru_cache(maxsize=256)
def _forms(
    dtype: torch.dtype, shape: torch.Size, qkv_shape: torch.Size, heads: int
) -> tuple[Form, Form, int]:
    """Those of q and of the result, and the bytes from q to k."""
    *tokens, width = shape
    if dtype not in FLOATING_DTYPES or qkv_shape[2:] != (3 * width,):
        raise InputError(f"the projections must be floating and (B, S, {3 * width})")
    element, size = parse_dtype("query", dtype), _head_size(width, heads)
    whole = Form.contiguous(element, (*tokens, heads, size))
    part = Form.contiguous(element, (*tokens, 3 * heads, size))._replace(shape=whole.shape)
    return part, whole, width * element.size


def _attend_nested(call: Call) -> Tensor:
    if call.mask is not None:
        raise UnsupportedError("nested tensors take no mask")

    def packed(tokens: Tensor) -> Tensor:
        return tokens.contiguous().values().view(-1, call.embed_dim)

    q, k, v = _projections(call, packed)
    x, starts = call.query, _starts(call.query)
    joined = varlen_attention(q, k, v, starts, starts if call.key is x else _starts(call.key))
    out = torch.empty_like(x.contiguous())
    torch.addmm(call.out_bias, joined.flatten(1), call.out_weight.T, out=packed(out))
    return out


def _head_size(width: int, heads: int) -> int:
    if heads < 1 or width % heads:
        raise InputError(f"a width of {width} does not fall into {heads} whole heads")
    return width // heads


def _projections(call: Call, dense: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
    """q, k and v, each ending in `(heads, size)`."""
    if call.query.dim() != 3 or call.query.size(-1) != call.embed_dim:
        raise InputError(f"the query must be (B, S, {call.embed_dim})")
    heads = (call.heads, _head_size(call.embed_dim, call.heads))
    if call.query is call.key is call.value:
        joint = linear(dense(call.query), call.qkv_weight, call.qkv_bias)
        return joint.view(*joint.shape[:-1], 3, *heads).unbind(-3)
    # As under autocast, which casts each on its own.
    inputs = map(dense, (call.query, call.key, call.value))
    parts = map(linear, inputs, call.qkv_weight.chunk(3), call.qkv_bias.chunk(3))
    return tuple(torch.unflatten(part, -1, heads) for part in parts)


def _starts(nested: Tensor) -> list[int]:
    return [0, *accumulate(map(len, nested.unbind()))]
