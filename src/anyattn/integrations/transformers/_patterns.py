"""Reads the structure of one of transformers' mask functions.

A function with any unknown part is not read at all.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import torch

from anyattn._core.errors import UnsupportedError
from anyattn.integrations.transformers._private import (
    AND,
    BIDIRECTIONAL,
    BIDIRECTIONAL_FUNCTION,
    BLOCKS,
    BY_POSITION_IDS,
    CAUSAL,
    CAUSAL_FUNCTION,
    CHUNKS,
    DOCUMENTS,
    OR,
    TWO_WAY_WINDOW,
    WINDOW,
    captured_by,
    code_of,
)
from anyattn.integrations.transformers._visibility import MaskFunction, Visibility
from anyattn.masks import Mask

# These use only what `mask_mod` can trace.
_TRACEABLE = (CAUSAL, BIDIRECTIONAL, WINDOW, TWO_WAY_WINDOW, CHUNKS, BLOCKS, DOCUMENTS)


class _ByPositionIds(NamedTuple):
    """A function that is given position ids in place of indices."""

    function: MaskFunction
    positions: torch.Tensor


class _UnknownFunctionError(Exception):
    pass


def recognise(function: MaskFunction, length: int) -> Visibility | None:
    """`function` over positions below `length`, or None. Its `mask_mod` takes positions."""
    terms = list(_terms(function))
    documents = [captured_by(x)["packed_sequence_mask"] for x in terms if code_of(x) is DOCUMENTS]
    visibility, rest = Visibility(), []
    for term in (part for each in terms for part in _within(documents, each)):
        if (narrowed := _in_closed_form(visibility, term, length)) is None:
            rest.append(term)
        else:
            visibility = narrowed
    if not rest:
        return visibility
    try:
        mask_mod = reduce(operator.and_, map(_traceable, rest))
    except _UnknownFunctionError:
        return None
    has_chunks = any(code_of(term) is CHUNKS for term in rest)
    return visibility._replace(
        mask_mod=mask_mod, chunks_span_documents=has_chunks, has_documents=bool(documents)
    )


def recognise_by_keywords(function: MaskFunction, keywords: dict[str, Any]) -> Visibility | None:
    """For graphs, since dynamo cannot look into a closure.

    transformers lets `sdpa` skip only a mask that is plain, but for a window or chunks of
    `local_size`.
    """
    if function is CAUSAL_FUNCTION:
        return Visibility(causal=True)
    if function is BIDIRECTIONAL_FUNCTION:
        return Visibility()
    size, config = keywords.get("local_size"), keywords.get("config")
    if not size or size == getattr(config, "attention_chunk_size", None):
        return None
    if keywords.get("allow_is_causal_skip"):
        return Visibility(causal=True, window=(size - 1, None))
    return Visibility(window=(size, size)) if keywords.get("allow_is_bidirectional_skip") else None


def is_packed(function: MaskFunction) -> bool:
    return any(code_of(term) is DOCUMENTS for term in _terms(function))


def _terms(function: MaskFunction) -> Iterator[MaskFunction]:
    """The functions that must all keep a key."""
    if code_of(function) is AND:
        for part in captured_by(function)["mask_functions"]:
            yield from _terms(part)
    else:
        yield function


def _within(documents: list[torch.Tensor], term: MaskFunction) -> Iterator[Any]:
    """Inside a document position ids rise by one, so rules of distance have no need of them."""
    if code_of(term) is not BY_POSITION_IDS:
        yield term
        return
    captured = captured_by(term)
    positions = captured["position_ids"]
    is_confined = any(((positions.diff() == 1) | (ids.diff() != 0)).all() for ids in documents)
    for part in _terms(captured["mask_function"]):
        if code_of(part) is CHUNKS and captured_by(part)["left_padding"].any():
            # transformers would take the padding off positions that never counted it.
            raise UnsupportedError(
                "chunked attention cannot place the chunks of packed documents after left "
                "padding; pad this batch on the right"
            )
        if is_confined and code_of(part) in (CAUSAL, BIDIRECTIONAL, WINDOW, TWO_WAY_WINDOW):
            yield part
        else:
            yield _ByPositionIds(part, positions)


def _in_closed_form(visibility: Visibility, term: MaskFunction, length: int) -> Visibility | None:
    """`visibility` narrowed by `term`, if that takes no `mask_mod`."""
    code = code_of(term)
    if code is CAUSAL:
        return visibility._replace(causal=True)
    if code is BIDIRECTIONAL:
        return visibility
    if code in (WINDOW, TWO_WAY_WINDOW) and visibility.window is None:
        size = captured_by(term)["sliding_window"]
        if isinstance(size, int) and size >= 1:
            # A one-way window's size counts the query's own position.
            return visibility._replace(window=(size - 1, None) if code is WINDOW else (size, size))
    if code is CHUNKS:
        captured = captured_by(term)
        if length <= captured["chunk_size"] and not captured["left_padding"].any():
            return visibility
    return None


def _traceable(function: Any) -> Mask:
    if isinstance(function, _ByPositionIds):
        return Mask(_by_position_ids(_traceable(function.function), function.positions))
    code = code_of(function)
    if code in _TRACEABLE:
        return Mask(function)
    if code is BY_POSITION_IDS:
        captured = captured_by(function)
        return _traceable(_ByPositionIds(captured["mask_function"], captured["position_ids"]))
    if code in (AND, OR) and (parts := captured_by(function)["mask_functions"]):
        combined: Mask = reduce(
            operator.and_ if code is AND else operator.or_, map(_traceable, parts)
        )
        return combined
    raise _UnknownFunctionError


def _by_position_ids(function: MaskFunction, positions: torch.Tensor) -> MaskFunction:
    return lambda b, h, q_idx, kv_idx: function(b, h, positions[b, q_idx], positions[b, kv_idx])
