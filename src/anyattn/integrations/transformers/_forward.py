"""The function that transformers calls for each layer's attention."""

from __future__ import annotations

import inspect
import sys
from functools import cache
from typing import Any

import torch

from anyattn._api import attention
from anyattn._core.errors import InputError, UnsupportedError
from anyattn.integrations.transformers._batching import PAGED_NAME, gathered
from anyattn.integrations.transformers._deferred_mask import DeferredMask
from anyattn.integrations.transformers._documents import separate, separate_in_layer
from anyattn.integrations.transformers._graphs import visibility_of
from anyattn.integrations.transformers._private import is_paged_cache, scale_kept_by
from anyattn.integrations.transformers._selections import selection, selects_blocks
from anyattn.integrations.transformers._stored import operands
from anyattn.integrations.transformers._visibility import EVERY_KEY, NAME, Visibility
from anyattn.integrations.transformers._weights import are_collected, weights


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    output_attentions: bool | None = None,
    **keywords: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Takes `(B, H, S, D)` tensors. Returns `(B, S, H, D)`, and the weights if they are wanted.

    `s_aux` is a sink for each head, and `sinks` one for each query, as `(B, H, Sq, 1)`.
    """
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise UnsupportedError("torch.jit.trace cannot record anyattn's kernels")

    if (requests := keywords.get("anyattn_requests")) is not None:  # Continuous batching.
        _check_keywords(module, keywords, False)
        refused = {"attention_mask": attention_mask, "position_bias": position_bias, "sinks": sinks}
        options = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout_p": dropout}
        return requests.attend(query, key, value, refused, **options), None

    query_batch, heads, queries, _ = query.shape
    batch, _, keys, _ = key.shape
    if scaling is None:
        scaling = scale_kept_by(module, query.shape[3])
    if query_batch == 1 and batch != 1:
        # Pooling layers share one learned query across the batch.
        query = query.expand(batch, -1, -1, -1)

    if isinstance(attention_mask, DeferredMask):
        visibility = attention_mask.visibility_for(batch, queries, keys)
        if (
            queries == 1
            and position_bias is sinks is cu_seq_lens_q is cu_seq_lens_k is None
            and keywords.keys() <= _PLAIN_KEYWORDS
            and not (output_attentions or are_collected())
        ):
            return _decode(query, key, value, visibility, scaling, softcap, s_aux, dropout), None
    elif attention_mask is not None:
        visibility = visibility_of(attention_mask, batch, queries, keys)
    elif selects_blocks(keywords):  # The selection itself leaves out later tokens.
        visibility = EVERY_KEY
    else:
        visibility = _without_mask(module, is_causal, queries, keys)
    has_dense_mask = attention_mask is not None and visibility.mask is attention_mask
    _check_keywords(module, keywords, has_dense_mask or selects_blocks(keywords))
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        visibility = separate(visibility, query, key, cu_seq_lens_q, cu_seq_lens_k)
    elif position_ids is not None:
        visibility = separate_in_layer(visibility, module, query, key, position_ids)
    if sinks is not None and (sinks.shape != (batch, heads, queries, 1) or s_aux is not None):
        raise InputError(
            f"`sinks` must have shape {(batch, heads, queries, 1)} and come without `s_aux`, "
            f"got shape {tuple(sinks.shape)}"
        )
    if visibility.mask_mod is not None and torch.onnx.is_in_onnx_export():
        visibility = visibility.as_mask((batch, 1, queries, keys), query.device)
    mask, causal, window, q_offset, mask_mod, *_ = visibility
    wants_weights = bool(output_attentions or are_collected())
    learned = (query, key, value, position_bias, s_aux)
    mask, kv_indices = selection(module, keywords, mask, learned, needs_mask=wants_weights)

    k, v, k_scale, v_scale = operands(key, value)
    out: Any = attention(
        query.transpose(1, 2),
        k,
        v,
        k_scale=k_scale,
        v_scale=v_scale,
        scale=scaling,
        causal=causal,
        window=window,
        q_offset=q_offset,
        mask=mask,
        kv_indices=kv_indices,
        mask_mod=mask_mod,
        softcap=softcap,
        bias=position_bias,
        sinks=s_aux,
        dropout_p=dropout,
        layout="bshd",
        return_lse=sinks is not None,
    )
    if sinks is not None:
        # The keys keep the share of each row that its sink leaves them.
        out, lse = out
        out = (out * torch.sigmoid(lse[..., None] - sinks).transpose(1, 2)).to(out.dtype)
    if not wants_weights:
        return out, None
    if s_aux is not None:
        sinks = s_aux[..., None, None]
    visibility = visibility._replace(mask=mask)
    return out, weights(query, key, visibility, scaling, softcap, position_bias, sinks)


def paged_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    **keywords: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """What older releases call under continuous batching."""
    if not is_paged_cache(keywords.get("cache")):
        raise UnsupportedError(f'"{PAGED_NAME}" is only for continuous batching; use "{NAME}"')
    keywords["anyattn_requests"], key, value = gathered(module, key, value, keywords)
    del keywords["cache"]
    return attention_forward(module, query, key, value, attention_mask, **keywords)


def _decode(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    visibility: Visibility,
    scale: float | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
    dropout: float,
) -> torch.Tensor:
    """Every layer pays for this with every token, so it makes one view and checks nothing more."""
    k, v, k_scale, v_scale = operands(key, value, transposed=False)
    return attention(
        query,
        k,
        v,
        k_scale=k_scale,
        v_scale=v_scale,
        scale=scale,
        causal=visibility.causal,
        window=visibility.window,
        q_offset=visibility.q_offset,
        mask=visibility.mask,
        mask_mod=visibility.mask_mod,
        softcap=softcap,
        sinks=sinks,
        dropout_p=dropout,
    ).transpose(1, 2)


def _without_mask(
    module: torch.nn.Module, is_causal: bool | None, queries: int, keys: int
) -> Visibility:
    """Causal models get a mask from `create_mask`; only one that bypasses it needs the flag."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    if not is_causal or queries == 1:
        return EVERY_KEY
    if queries != keys:
        raise UnsupportedError(
            f"{type(module).__name__} sets `is_causal` for {queries} queries and {keys} keys, "
            "with no mask to say how they line up; pass a 4-D attention_mask"
        )
    return Visibility(causal=True)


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
_PLAIN_KEYWORDS = frozenset((*_ACCOUNTED_FOR, "use_cache", "output_hidden_states", "return_dict"))


def _check_keywords(module: Any, keywords: dict[str, Any], follows_selection: bool) -> None:
    """Refuses the extra keywords that another attention function would have read.

    Models hand all their keywords down to every layer, so any other one is meant for someone else.
    """
    layer: type = type(module)
    for name, value in keywords.items():
        if value is None or name in _ACCOUNTED_FOR:
            continue
        if name in _SELECTIONS:
            # Sparse models write the keys that they select into a mask, as eager needs them to.
            if not follows_selection:
                raise _refusal(name, "sparse attention with no mask of its selection")
        elif name in _PAGING or (name == "cache" and is_paged_cache(value)):
            raise _refusal(name, "the paged cache of continuous batching")
        elif _is_read_by_eager(layer, name):
            raise _refusal(name, "this model's own eager attention reads it")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_read_by_eager(layer: type, name: str) -> bool:
    return name in _read_by_eager(layer)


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
