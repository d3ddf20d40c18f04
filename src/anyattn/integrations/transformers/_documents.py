"""Keeps apart the documents that `position_ids` or `cu_seq_lens_q` and `cu_seq_lens_k` pack.

As for `flash_attention_2`, a document starts wherever a row returns to its lowest position.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch

from anyattn._call.parsing import on_host
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.torch.private import assert_async
from anyattn._problem import sequences
from anyattn.integrations.transformers._graphs import SameIds, is_traced, same_ids
from anyattn.integrations.transformers._model_calls import innermost_call, thread
from anyattn.integrations.transformers._private import MaskRequest, wrap_mask_preparation
from anyattn.integrations.transformers._visibility import NAME, Visibility, both

_AFTER_EARLIER_TOKENS = (
    "`position_ids` packs several documents, and the cache holds other keys, whose documents "
    "are unknown; pass use_cache=False, or start from an empty dynamic cache"
)
_NOT_GIVEN = "a graph keeps packed documents apart only if the model is called with `position_ids`"
_CHUNKS_IN_GRAPH = (
    "a graph restarts the chunks of chunked attention with each packed document only under "
    "use_cache=False, and with no attention_mask"
)

_masks_are_watched = False


@cache
def watch_masks() -> None:
    """Has transformers put the documents into a model's mask, as it does when there is no cache.

    Layers that edit the mask or attend by themselves then see them too. A mask function is not
    given `position_ids`, so the step before it is wrapped.
    """
    global _masks_are_watched
    _masks_are_watched = wrap_mask_preparation(NAME, _with_documents)


def _with_documents(request: MaskRequest) -> tuple[Any, Any]:
    """The real tokens and the documents that transformers is to go on with."""
    real_tokens, documents, call = request.real_tokens, request.documents, innermost_call()
    thread.notes.documents = None
    positions = request.position_ids
    if positions is None and call is not None:
        positions = call.position_ids
    if positions is None or request.queries < 2:
        return real_tokens, None
    if request.is_cross_attention or (real_tokens is not None and real_tokens.ndim != 2):
        return real_tokens, documents
    if is_traced(positions):
        return real_tokens, _in_graph(request, positions)
    if documents is not None:
        return real_tokens, documents if documents.any() else None
    queries, first = request.queries, request.first_position
    documents = _documents(positions, request.batch, queries, real_tokens, first)
    if documents is None:
        return real_tokens, None
    if first or (real_tokens is not None and real_tokens[:, queries:].any()):
        raise UnsupportedError(_AFTER_EARLIER_TOKENS)
    if request.keys > queries and real_tokens is None:
        # A static cache, whose other slots are empty.
        real_tokens = torch.ones_like(documents, dtype=torch.bool)
    if request.position_ids is not None:
        return real_tokens, documents
    # transformers takes documents only along with their positions.
    thread.notes.documents, thread.notes.are_traced = documents, False
    return real_tokens, None


def _in_graph(request: MaskRequest, positions: torch.Tensor) -> torch.Tensor | None:
    """Keeps the documents from transformers, whose mask function then stays one that we know."""
    documents, call = request.documents, innermost_call()
    has_chunks = getattr(request.config, "attention_chunk_size", None) is not None
    if documents is not None:
        # A model that makes masks for a model inside it lays patterns of its own over them.
        if has_chunks or call is None or call.config is not request.config:
            return documents
    else:
        real_tokens, first = request.real_tokens, request.first_position
        documents = _documents(positions, request.batch, request.queries, real_tokens, first)
        if documents is None:
            return None
        assert_async((documents == 0) | (first == 0), _AFTER_EARLIER_TOKENS)
        if real_tokens is not None:
            assert_async(
                (documents == 0) | ~real_tokens[:, request.queries :].any(), _AFTER_EARLIER_TOKENS
            )
    if call is not None and call.position_ids is None:
        assert_async(documents == 0, _NOT_GIVEN)
    elif has_chunks:
        assert_async(documents == 0, _CHUNKS_IN_GRAPH)
    else:
        thread.notes.documents, thread.notes.are_traced = documents, True
    return None


def take_documents(
    batch: int, queries: int, real_tokens: Any, first: Any
) -> tuple[torch.Tensor | None, bool]:
    """Any documents that were kept from this mask's function, and whether a graph found them."""
    notes, call = thread.notes, innermost_call()
    if not _masks_are_watched and call is not None:
        documents = _documents(call.position_ids, batch, queries, real_tokens, first)
        if documents is not None:
            _require(
                documents == 0,
                "anyattn cannot find `position_ids` that pack documents in this release of "
                "transformers, which has changed `masking_utils._preprocess_mask_arguments`; pass "
                "cu_seq_lens_q and cu_seq_lens_k, or install another release",
            )
    documents, notes.documents = notes.documents, None
    return documents, documents is not None and notes.are_traced


def _require(condition: torch.Tensor, message: str) -> None:
    if is_traced(condition):
        assert_async(condition, message)
    elif not condition.all():
        raise UnsupportedError(message)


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
    call = innermost_call()
    if key.shape[2] != queries:
        if visibility.causal:
            _require(documents == 0, _AFTER_EARLIER_TOKENS)
    elif is_traced(documents) and call is not None and call.position_ids is None:
        assert_async(documents == 0, _NOT_GIVEN)
    else:
        return confine(visibility, documents, documents)
    return visibility


def _is_cross_attention(module: Any) -> bool:
    """For a layer that is not causal. transformers has no one way to mark these."""
    owners = (module, getattr(module, "config", None))
    marks = ("is_cross_attention", "is_decoder", "add_cross_attention")
    is_marked = any(getattr(owner, mark, False) for owner in owners for mark in marks)
    return is_marked or "Cross" in type(module).__name__


def _documents(
    position_ids: Any, batch: int, tokens: int, real_tokens: Any = None, first: Any = 0
) -> torch.Tensor | None:
    """Each token's document, `(B, S)`, or None if it is known that no row has two.

    `real_tokens` covers the whole sequence, in which these tokens begin at `first`.
    """
    shape = getattr(position_ids, "shape", None)
    if tokens < 2 or shape is None or len(shape) != 2 or shape[1] != tokens:
        return None
    if shape[0] != batch and shape[0] != 1:
        return None
    if real_tokens is None:
        real = torch.ones_like(position_ids, dtype=torch.bool)
    else:
        columns = torch.arange(tokens, device=real_tokens.device) + first
        known = real_tokens.shape[1]
        real = real_tokens[:batch, columns.clamp(max=known - 1)] & (columns < known)
    # The position ids of padding mean nothing.
    lowest = position_ids.where(real, position_ids.max()).amin(-1, keepdim=True)
    starts = (position_ids == lowest) & real & (real.cumsum(-1) > 1)
    return starts.cumsum(-1).expand(batch, -1) if is_traced(starts) or starts.any() else None


def separate(
    visibility: Visibility, query: torch.Tensor, key: torch.Tensor, q_offsets: Any, k_offsets: Any
) -> Visibility:
    """`visibility`, less the keys outside a query's own sequence."""
    q_ids = _sequence_ids("cu_seq_lens_q", q_offsets, query)
    k_ids = _sequence_ids("cu_seq_lens_k", k_offsets, key)
    if len(q_offsets) != len(k_offsets):
        raise InputError(
            f"cu_seq_lens_q marks {len(q_offsets) - 1} sequences, "
            f"and cu_seq_lens_k {len(k_offsets) - 1}"
        )
    compares_positions = visibility.causal or visibility.window or visibility.mask_mod
    if compares_positions:
        is_square = q_ids.shape == k_ids.shape
        _require(
            q_ids == k_ids if is_square else torch.zeros((), dtype=torch.bool),
            "`cu_seq_lens_q` and `cu_seq_lens_k` differ in a causal or windowed layer, where "
            "nothing says how queries and keys line up; pack a batch that has no earlier tokens",
        )
    return confine(visibility, q_ids, k_ids)


def confine(visibility: Visibility, q_ids: torch.Tensor, k_ids: torch.Tensor) -> Visibility:
    """`visibility`, less the keys whose id is not the query's."""
    if visibility.chunks_span_documents:
        raise UnsupportedError(
            "this packed batch does not restart the chunks of chunked attention; pass "
            "position_ids that restart with each document, and no padding"
        )
    earlier = visibility.mask_mod
    if isinstance(earlier, SameIds):
        q_earlier, k_earlier = earlier.tables
        q_ids, k_ids, earlier = q_ids + (q_earlier << 31), k_ids + (k_earlier << 31), None
    if earlier is not None:
        return visibility._replace(mask_mod=both(same_ids(q_ids, k_ids), earlier))
    return visibility._replace(mask_mod=SameIds(q_ids, k_ids))


def _sequence_ids(name: str, given: Any, states: torch.Tensor) -> torch.Tensor:
    """`(B, S)`. As in FlashAttention, the offsets run over the rows laid end to end."""
    if given is None:
        raise InputError(f"cu_seq_lens_q and cu_seq_lens_k go together, but {name} is missing")
    batch, _, length, _ = states.shape
    if is_traced(given):
        return _sequence_ids_in_graph(name, torch.as_tensor(given, device=states.device), states)
    offsets = sequences.offsets(name, on_host(name, given))
    if offsets[-1] != batch * length:
        raise InputError(
            f"{name} must end at this layer's {batch * length} tokens, any cached ones included, "
            f"got {offsets[-1]}"
        )
    if not np.isin(np.arange(batch) * length, offsets).all():
        raise InputError(f"{name} must start a sequence at each row, every {length} tokens")
    ids = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets)).reshape(batch, length)
    return torch.from_numpy(ids).to(states.device, torch.int64)


def _sequence_ids_in_graph(name: str, offsets: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    batch, _, length, _ = states.shape
    tokens = torch.arange(batch * length, device=states.device)
    ids = torch.searchsorted(offsets.long(), tokens, right=True).view(batch, length)
    rises = (offsets[0] == 0) & (offsets.diff() >= 0).all() & (offsets[-1] == batch * length)
    assert_async(rises, f"{name} must rise from 0 to this layer's tokens, any cached ones included")
    assert_async(ids[1:, 0] != ids[:-1, -1], f"{name} must start a sequence at each row")
    return ids
