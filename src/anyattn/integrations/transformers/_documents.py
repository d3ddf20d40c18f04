"""Keeps apart the documents that `position_ids` or `cu_seq_lens_q` and `cu_seq_lens_k` pack.

As for `flash_attention_2`, a document starts wherever a row returns to its lowest position.
"""

from __future__ import annotations

import inspect
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import numpy as np
import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from anyattn._call.parsing import on_host
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._problem import sequences
from anyattn.integrations.transformers._visibility import NAME, MaskFunction, Visibility
from anyattn.masks import Mask


@dataclass
class _ModelCall:
    position_ids: Any
    documents: torch.Tensor | None = None
    """Those of the mask that is being made, if transformers will leave them out of it."""


_model_calls: ContextVar[tuple[_ModelCall, ...]] = ContextVar("model_calls", default=())


def watch_calls(model: Any) -> None:
    """Some models, such as ModernBERT, give `position_ids` to neither their mask nor a layer."""
    if _enter not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_enter, with_kwargs=True)
        model.register_forward_hook(_leave, always_call=True)


def _enter(model: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    if model.config._attn_implementation == NAME:
        _push(model, arguments, keywords)


def _leave(model: Any, arguments: Any, result: Any) -> None:
    if model.config._attn_implementation == NAME:
        _pop()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _push(model: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    names = inspect.signature(model.forward).parameters if len(arguments) > 1 else ()
    given = dict(zip(names, arguments, strict=False)) | keywords
    _model_calls.set((*_model_calls.get(), _ModelCall(given.get("position_ids"))))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _pop() -> None:
    _model_calls.set(_model_calls.get()[:-1])


@cache
def watch_masks() -> None:
    """Has transformers put the documents into a model's mask, as it does when there is no cache.

    Layers that edit the mask or attend by themselves then see them too. A mask function is not
    given `position_ids`, so the step before it is wrapped.
    """
    describe = masking_utils._preprocess_mask_arguments

    @wraps(describe)
    def describe_with_documents(config: Any, *arguments: Any, **keywords: Any) -> Any:
        found = describe(config, *arguments, **keywords)
        if config._attn_implementation != NAME:
            return found
        return _with_documents(found, *arguments, **keywords)

    masking_utils._preprocess_mask_arguments = describe_with_documents


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _with_documents(
    found: Any,
    inputs_embeds: Any,
    attention_mask: Any,
    cache: Any,
    position_ids: Any,
    layer_idx: Any = None,
    encoder_hidden_states: Any = None,
    **others: Any,
) -> Any:
    is_final, real_tokens, documents, queries, keys, q_offset, _ = found
    if is_final or documents is not None or queries < 2 or encoder_hidden_states is not None:
        return found
    call = (_model_calls.get() or [_ModelCall(None)])[-1]
    positions = call.position_ids if position_ids is None else position_ids
    if positions is None or (real_tokens is not None and real_tokens.ndim != 2):
        return found
    batch, first = inputs_embeds.shape[0], int(q_offset)
    real = masking_utils.prepare_padding_mask(real_tokens, queries, first)
    real = None if real is None else real[:batch, first : first + queries]
    documents = _documents(positions, batch, queries, real)
    if documents is None:
        return found
    if first or (real_tokens is not None and real_tokens[:, queries:].any()):
        raise _after_earlier_tokens()
    if keys > queries and real_tokens is None:  # A static cache, whose other slots are empty.
        real_tokens = torch.ones_like(documents, dtype=torch.bool)
    if position_ids is None:  # transformers takes documents only along with their positions.
        call.documents, documents = documents, None
    return is_final, real_tokens, documents, *found[3:]


def with_model_documents(function: MaskFunction) -> MaskFunction:
    """`function`, confined to any documents that the model kept from this mask."""
    for call in _model_calls.get()[-1:]:
        if call.documents is not None:
            same, call.documents = masking_utils.packed_sequence_mask_function(call.documents), None
            function = masking_utils.and_masks(function, same)
    return function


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


def _documents(position_ids: Any, batch: int, tokens: int, real: Any = None) -> torch.Tensor | None:
    """Each token's document, `(B, S)`, or None if no row has two."""
    shape = getattr(position_ids, "shape", None)
    if tokens < 2 or shape not in ((1, tokens), (batch, tokens)):
        return None
    if real is None:
        real = torch.ones_like(position_ids, dtype=torch.bool)
    # The position ids of padding mean nothing.
    lowest = position_ids.where(real, position_ids.max()).amin(-1, keepdim=True)
    starts = (position_ids == lowest) & real & (real.cumsum(-1) > 1)
    if is_tracing(starts):
        torch._assert_async(~starts.any(), "this graph was not traced for packed position_ids")
        return None
    return starts.cumsum(-1).expand(batch, -1) if starts.any() else None


def _after_earlier_tokens() -> UnsupportedError:
    return UnsupportedError(
        "`position_ids` packs several documents, and the cache holds other keys, whose documents "
        "are unknown; pass use_cache=False, or start from an empty dynamic cache"
    )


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
    if compares_positions and not torch.equal(q_ids, k_ids):
        raise UnsupportedError(
            "`cu_seq_lens_q` and `cu_seq_lens_k` differ in a causal or windowed layer, where "
            "nothing says how queries and keys line up; pack a batch that has no earlier tokens"
        )
    return confine(visibility, q_ids, k_ids)


def confine(visibility: Visibility, q_ids: torch.Tensor, k_ids: torch.Tensor) -> Visibility:
    """`visibility`, less the keys whose id is not the query's."""
    if visibility.chunks_span_documents:
        raise UnsupportedError(
            "this packed batch does not restart the chunks of chunked attention; pass "
            "position_ids that restart with each document, and no padding"
        )
    same = Mask(lambda b, h, q_idx, kv_idx: q_ids[b, q_idx] == k_ids[b, kv_idx])
    earlier = visibility.mask_mod
    return visibility._replace(mask_mod=same if earlier is None else same & earlier)


def _sequence_ids(name: str, given: Any, states: torch.Tensor) -> torch.Tensor:
    """`(B, S)`. As in FlashAttention, the offsets run over the rows laid end to end."""
    if given is None:
        raise InputError(f"cu_seq_lens_q and cu_seq_lens_k go together, but {name} is missing")
    batch, _, length, _ = states.shape
    offsets = sequences.offsets(name, on_host(name, given))
    if offsets[-1] != batch * length:
        raise InputError(
            f"{name} must end at this layer's {batch * length} tokens, any cached ones included, "
            f"got {offsets[-1]}"
        )
    if not np.isin(np.arange(batch) * length, offsets).all():
        raise InputError(f"{name} must start a sequence at each row, every {length} tokens")
    ids = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets)).reshape(batch, length)
    return torch.from_numpy(ids).to(states.device)
