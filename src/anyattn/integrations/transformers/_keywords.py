"""Refuses the extra keywords that another attention function would have read.

Models hand all their keywords down to every layer, so any other one is meant for someone else.
"""

from __future__ import annotations

import inspect
import sys
from functools import cache
from typing import Any

from transformers.generation.continuous_batching.cache import PagedAttentionCache

from anyattn._core.errors import UnsupportedError

_SELECTIONS = ("indices", "block_indices")
_PAGING = ("block_table", "cache_seqlens", "k_cache", "v_cache")
_ACCOUNTED_FOR = (
    # Already expressed by the mask, the rotary embedding or the cache.
    "sliding_window",
    "cache_position",
    # Follow from `cu_seq_lens_q` and `cu_seq_lens_k`.
    "max_length_q",
    "max_length_k",
)


def check_keywords(module: Any, keywords: dict[str, Any], has_dense_mask: bool) -> None:
    layer: type = type(module)
    for name, value in keywords.items():
        if value is None or name in _ACCOUNTED_FOR:
            continue
        if name in _SELECTIONS:
            # Sparse models write the keys that they select into a mask, as eager needs them to.
            if not has_dense_mask:
                raise _refusal(name, "sparse attention with no mask of its selection")
        elif name in _PAGING or (name == "cache" and isinstance(value, PagedAttentionCache)):
            raise _refusal(name, "the paged cache of continuous batching")
        elif name in _read_by_eager(layer):
            raise _refusal(name, "this model's own eager attention reads it")


@cache
def _read_by_eager(layer: type) -> frozenset[str]:
    """Each model defines its eager function beside its layers."""
    modules = (sys.modules.get(base.__module__) for base in layer.__mro__)
    functions = [
        getattr(module, "__dict__", {}).get("eager_attention_forward") for module in modules
    ]
    # The first five are the layer, q, k, v and the mask, under any names.
    return frozenset(
        name
        for function in functions
        if function is not None
        for name in list(inspect.signature(function).parameters)[5:]
    )


def _refusal(keyword: str, feature: str) -> UnsupportedError:
    return UnsupportedError(
        f"anyattn does not support `{keyword}` in transformers models ({feature}); "
        'attn_implementation="eager" is the alternative'
    )
