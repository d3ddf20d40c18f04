"""The function that transformers calls for each layer's attention."""

from __future__ import annotations

from typing import Any

import torch

from anyattn.api import attention
from anyattn.errors import UnsupportedError
from anyattn.integrations.transformers._deferred_mask import DeferredMask, Visibility
from anyattn.integrations.transformers._keywords import check_keywords

_EVERY_KEY = Visibility()


# A deferred mask's structure is chosen from the padding's values, which a graph cannot follow.
@torch.compiler.disable  # type: ignore[untyped-decorator]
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
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `(B, H, S, D)` tensors, and returns `(B, S, H, D)` with no attention weights."""
    check_keywords(keywords)
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise UnsupportedError("torch.jit.trace cannot record anyattn's kernels")

    query_batch, _, queries, _ = query.shape
    batch, _, keys, _ = key.shape
    if query_batch == 1 and batch != 1:
        # Pooling layers share one learned query across the batch.
        query = query.expand(batch, -1, -1, -1)

    if isinstance(attention_mask, DeferredMask):
        visibility = attention_mask.visibility_for(queries, keys)
    elif attention_mask is not None:
        visibility = Visibility(attention_mask)
    else:
        visibility = _without_mask(module, is_causal, queries, keys)
    mask, causal, window, q_offset = visibility

    out = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        scale=scaling,
        causal=causal,
        window=window,
        q_offset=q_offset,
        mask=mask,
        softcap=softcap,
        bias=position_bias,
        sinks=s_aux,
        dropout_p=dropout,
        layout="bshd",
    )
    return out, None


def _without_mask(
    module: torch.nn.Module, is_causal: bool | None, queries: int, keys: int
) -> Visibility:
    """Causal models get a mask from `create_mask`; only one that bypasses it needs the flag."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    if not is_causal or queries == 1:
        return _EVERY_KEY
    if queries != keys:
        raise UnsupportedError(
            f"{type(module).__name__} sets `is_causal` for {queries} queries and {keys} keys, "
            "with no mask to say how they line up; pass a 4-D attention_mask"
        )
    return Visibility(causal=True)
