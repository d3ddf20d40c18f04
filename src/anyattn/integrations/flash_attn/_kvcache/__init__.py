"""Decoding from a cache that is updated in place. A dense cache is one page for each sequence."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._core.checks import flag, whole_number
from anyattn._frameworks.torch import uncompiled
from anyattn._frameworks.torch.private import set_grad_enabled
from anyattn._frameworks.torch.tensors import check_tensor
from anyattn._problem.options import MAX_OFFSET, Arguments, replaced
from anyattn.integrations._tensors import check_dtypes
from anyattn.integrations.flash_attn._conventions import DENSE, score_options, softmax_lse
from anyattn.integrations.flash_attn._kvcache import device, host
from anyattn.integrations.flash_attn._kvcache.step import Rotary, Step


@uncompiled
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the cache, then attends to it. On an error nothing is written.

    As in FlashAttention, the result has no gradient, and sequences may share slots, as the filler
    requests of a padded batch do. A slot that several write gets the last one's token, or on a GPU
    any one's.

    Args:
        q, k, v: `(batch, seqlen, nheads, headdim)`.
        k_cache, v_cache: The same, or `(num_blocks, page_block_size, nheads, headdim)`.
        rotary_cos, rotary_sin: `(seqlen_ro, rotary_dim / 2)`. They turn k and q at the positions
            from `cache_seqlens` on. Without `causal` or a window, all of q stands at the first.
        cache_seqlens: Where each sequence ends in the cache, before k. It is not changed.
        cache_batch_idx: The row of the cache that holds each sequence.
        cache_leftpad: Where each sequence starts in the cache.
        block_table: `(batch, max_blocks)`, for a paged cache.
        rotary_interleaved: Pairs neighbouring elements, and not those of the two halves.
        num_splits: Only checked. The keys are always split in a way that keeps the bits the same.
    """
    chosen = (
        softmax_scale, causal, window_size, softcap, alibi_slopes, rotary_interleaved, num_splits,
        return_softmax_lse,
    )  # fmt: skip
    try:
        settings = _known_settings(*chosen)
    except TypeError:  # One of them cannot be hashed.
        settings = _parse_settings(*chosen)
    given = (
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx,
        block_table,
    )  # fmt: skip
    had_gradients = torch.is_grad_enabled()
    try:
        set_grad_enabled(False)  # `torch.no_grad` would cost a tenth of a short decode.
        result = host.run_if_warm(*given, settings) if cache_leftpad is None else None
        if result is None:
            result = run(_step_of(*given, cache_leftpad, settings))
    finally:
        set_grad_enabled(had_gradients)
    return (result[0], softmax_lse(result[1])) if return_softmax_lse else result


def run(step: Step) -> Any:
    step.check()
    return (host if step.attention.k.is_cpu else device).run(step)


class _Settings(NamedTuple):
    blank: Arguments
    """The call of attention, without its tensors and lengths."""
    is_interleaved: bool
    is_ordered: bool


def _parse_settings(*settings: Any) -> _Settings:
    scale, causal, window_size, softcap, slopes, interleaved, num_splits, return_lse = settings
    whole_number("num_splits", num_splits, 0, MAX_OFFSET)
    options = score_options(scale, causal, window_size, softcap, slopes)
    return _Settings(
        Arguments(None, None, None, return_lse=flag("return_softmax_lse", return_lse), **options),
        flag("rotary_interleaved", interleaved),
        flag("causal", causal) or options["window"] is not None,
    )


_known_settings = lru_cache(maxsize=64, typed=True)(_parse_settings)


def _step_of(
    q: Any, k_cache: Any, v_cache: Any, k: Any, v: Any, cos: Any, sin: Any, lengths: Any,
    rows: Any, table: Any, leftpad: Any, settings: _Settings,
) -> Step:  # fmt: skip
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        check_tensor(name, tensor, DENSE)
    check_dtypes("q, k_cache and v_cache", q, k_cache, v_cache)
    attention = replaced(settings.blank, {"q": q, "k": k_cache, "v": v_cache})
    rotary = None if cos is sin is None else Rotary(cos, sin, *settings[1:])
    return Step(attention, k, v, rotary, lengths, rows, table, leftpad)
