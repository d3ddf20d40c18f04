"""The self-attention inside PyTorch's fast paths, which pack a padded batch into nested tensors."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from anyattn._api import attention, varlen_attention
from anyattn._core.errors import InputError, UnsupportedError

_KEY_PADDING = 1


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
    x, mask, width = call.query, call.mask, call.embed_dim
    if x.dim() != 3 or x.size(-1) != width or call.heads < 1 or width % call.heads:
        raise InputError(f"the query must be (B, S, {width}), in {call.heads} whole heads")
    if not x.is_nested:
        if mask is not None:
            mask = mask[:, None, None] if call.mask_type == _KEY_PADDING else mask
            mask = ~mask if mask.dtype == torch.bool else mask  # Here True hides a key.
        q, k, v = _projections(call, lambda tokens: tokens)
        joined = attention(q, k, v, mask=mask, layout="bshd").flatten(2)
        return linear(joined, call.out_weight, call.out_bias)
    if mask is not None:
        raise UnsupportedError("nested tensors take no mask")

    def packed(tokens: Tensor) -> Tensor:
        return tokens.contiguous().values().view(-1, width)

    q, k, v = _projections(call, packed)
    starts = _starts(x)
    joined = varlen_attention(q, k, v, starts, starts if call.key is x else _starts(call.key))
    out = torch.empty_like(x.contiguous())
    torch.addmm(call.out_bias, joined.flatten(1), call.out_weight.T, out=packed(out))
    return out


def _projections(call: Call, dense: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
    """q, k and v, each ending in `(heads, size)`."""
    heads = (call.heads, call.embed_dim // call.heads)
    if call.query is call.key is call.value:
        joint = linear(dense(call.query), call.qkv_weight, call.qkv_bias)
        return joint.view(*joint.shape[:-1], 3, *heads).unbind(-3)
    # As under autocast, which casts each on its own.
    inputs = map(dense, (call.query, call.key, call.value))
    parts = map(linear, inputs, call.qkv_weight.chunk(3), call.qkv_bias.chunk(3))
    return tuple(torch.unflatten(part, -1, heads) for part in parts)


def _starts(nested: Tensor) -> list[int]:
    return [0, *accumulate(map(len, nested.unbind()))]
