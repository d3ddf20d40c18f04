"""Finds the documents that `position_ids` packs into a row, with or without a cache.

As for `flash_attention_2`, a document starts wherever a row returns to its lowest position.
"""

from __future__ import annotations

from functools import cache, wraps
from typing import Any

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from anyattn._core.errors import UnsupportedError
from anyattn.integrations.transformers._own_attention import NAME
from anyattn.integrations.transformers._packing import confine
from anyattn.integrations.transformers._visibility import Visibility


@cache
def watch_masks() -> None:
    """Has transformers put the documents into a model's mask, as it does when there is no cache.

    Layers that edit the mask or attend by themselves then see them too. A mask function is not
    given `position_ids`, so the step before it is wrapped.
    """
    describe = masking_utils._preprocess_mask_arguments

    @wraps(describe)
    def describe_with_documents(
        config: Any,
        inputs_embeds: Any,
        attention_mask: Any,
        cache: Any,
        position_ids: Any,
        *others: Any,
        **keywords: Any,
    ) -> Any:
        found = describe(
            config, inputs_embeds, attention_mask, cache, position_ids, *others, **keywords
        )
        if config._attn_implementation != NAME or position_ids is None:
            return found
        return _with_documents(found, position_ids, inputs_embeds.shape[0])

    masking_utils._preprocess_mask_arguments = describe_with_documents


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _with_documents(found: Any, position_ids: torch.Tensor, batch: int) -> Any:
    is_final, real_tokens, documents, queries, keys, q_offset, _ = found
    if is_final or documents is not None:
        return found
    if real_tokens is not None and (is_tracing(real_tokens) or not real_tokens.all()):
        return found  # Padding has the lowest position too.
    documents = _documents(position_ids, batch, queries)
    if documents is None:
        return found
    if int(q_offset) or (real_tokens is not None and real_tokens.shape[-1] != queries):
        raise _after_earlier_tokens()
    if keys > queries:  # A static cache, whose other slots are empty.
        real_tokens = torch.ones_like(documents, dtype=torch.bool)
    return is_final, real_tokens, documents, *found[3:]


def separate_in_layer(
    visibility: Visibility, module: Any, query: torch.Tensor, key: torch.Tensor, position_ids: Any
) -> Visibility:
    """For models that give `position_ids` to their layers and not to their mask."""
    batch, _, queries, _ = query.shape
    if queries == 1 or visibility.has_documents or visibility.mask is not None:
        return visibility
    if not visibility.causal and _is_cross_attention(module):
        return visibility
    documents = _documents(position_ids, batch, queries)
    if documents is None:
        return visibility
    if key.shape[2] == queries:
        return confine(visibility, documents, documents)
    if visibility.causal:
        raise _after_earlier_tokens()
    return visibility


def _is_cross_attention(module: Any) -> bool:
    """For a layer that is not causal. transformers has no one way to mark these."""
    owners = (module, getattr(module, "config", None))
    marks = ("is_cross_attention", "is_decoder", "add_cross_attention")
    is_marked = any(getattr(owner, mark, False) for owner in owners for mark in marks)
    return is_marked or "Cross" in type(module).__name__


def _documents(position_ids: Any, batch: int, tokens: int) -> torch.Tensor | None:
    """Each token's document, `(B, S)`, or None if no row has two."""
    shape = getattr(position_ids, "shape", None)
    if tokens < 2 or shape not in ((1, tokens), (batch, tokens)):
        return None
    starts = position_ids == position_ids.amin(-1, keepdim=True)
    starts[:, 0] = False
    if is_tracing(starts):
        torch._assert_async(~starts.any(), "this graph was not traced for packed position_ids")
        return None
    return starts.cumsum(-1).expand(batch, -1) if starts.any() else None


def _after_earlier_tokens() -> UnsupportedError:
    return UnsupportedError(
        "`position_ids` packs several documents, and the cache holds other keys, whose documents "
        "are unknown; pass use_cache=False, or start from an empty dynamic cache"
    )
