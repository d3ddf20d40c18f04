"""Where FlashAttention spells an option or a result differently from the core."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from anyattn._core.checks import shown, whole_number
from anyattn._core.errors import InputError
from anyattn._frameworks.torch.private import assert_async
from anyattn._frameworks.torch.tensors import check_tensor
from anyattn.integrations._tensors import check_dtypes

DENSE, PACKED = ("batch", "seqlen", "nheads", "headdim"), ("total", "nheads", "headdim")


def check_qkv(
    q: Any, k: Any, v: Any, queries: tuple[str, ...], keys: tuple[str, ...], *, float8: bool = False
) -> None:
    """`queries` and `keys` name the axes."""
    for name, tensor, axes in (("q", q, queries), ("k", k, keys), ("v", v, keys)):
        check_tensor(name, tensor, axes)
    if not (float8 and q.dtype == k.dtype == v.dtype == torch.float8_e4m3fn):
        check_dtypes("q, k and v" + ", unless all are float8_e4m3fn," * float8, q, k, v)


def check_angles(names: tuple[str, str], cos: Any, sin: Any, headdim: int) -> None:
    for name, table in zip(names, (cos, sin), strict=True):
        check_tensor(name, table, ("positions", "rotary_dim / 2"))
    if cos.shape != sin.shape or 2 * cos.shape[1] > headdim:
        raise InputError(
            f"{' and '.join(names)} must have one shape, at most half of headdim {headdim} wide; "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )


def widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.float8_e4m3fn else x


def score_options(
    softmax_scale: Any, causal: Any, window_size: Any, softcap: Any, alibi_slopes: Any
) -> dict[str, Any]:
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": _window(window_size),
        "softcap": None if isinstance(softcap, (int, float)) and softcap <= 0 else softcap,
        "alibi_slopes": alibi_slopes,
        "layout": "bshd",
    }


def softmax_lse(lse: Tensor) -> Tensor:
    """FlashAttention 2 marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def unpacked(name: str, packed: Tensor, each: tuple[str, ...]) -> tuple[Tensor, ...]:
    """One tensor with these axes for each letter of the name."""
    axes = (*each[:-2], str(len(name)), *each[-2:])
    check_tensor(name, packed, axes)
    if packed.shape[-3] != len(name):
        raise InputError(f"{name} must be ({', '.join(axes)}), got shape {tuple(packed.shape)}")
    return packed.unbind(-3)


def split_heads(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """q, k and v, which are stacked or, for GQA, lie side by side along the heads."""
    check_tensor("qkv", qkv)
    if qkv.dim() != 4:
        return unpacked("qkv", qkv, DENSE)
    heads = whole_number("num_heads_q", num_heads_q, 1, qkv.shape[2])
    kv_heads, odd = divmod(qkv.shape[2] - heads, 2)
    if odd or not kv_heads:
        raise InputError(
            f"qkv must have num_heads_q = {heads} heads, and as many for k as for v; "
            f"got shape {tuple(qkv.shape)}"
        )
    return qkv.split_with_sizes((heads, kv_heads, kv_heads), 2)


def sequence_of_tokens(total: int, cu_seqlens: Tensor) -> Tensor:
    """Each packed token's sequence. Tokens after the last one count as its."""
    tokens = torch.arange(total, device=cu_seqlens.device)
    return torch.searchsorted(cu_seqlens[1:-1].long().contiguous(), tokens, right=True)


def require_pages(table: Tensor, lengths: Tensor, pages: Tensor) -> None:
    """Entries past the sequences' ends may hold anything."""
    count, size = pages.shape[:2]
    is_unused = (
        torch.arange(0, table.shape[1] * size, size, device=table.device) >= lengths[:, None]
    )
    is_page = table.clamp(0, count - 1) == table
    assert_async(is_page | is_unused, "block_table or cache_batch_idx points outside the cache")


def _window(window_size: Any) -> tuple[int | None, int | None] | None:
    try:
        left, right = [None if side < 0 else side for side in window_size]
    except (TypeError, ValueError):
        raise InputError(
            f"window_size must be (left, right), with -1 for no bound; got {shown(window_size)}"
        ) from None
    return None if left is None and right is None else (left, right)
