"""Reads the structure of one of transformers' mask functions.

They are closures, made afresh for each pass: each is known by its code, and its captured values
are its parameters. A function with any unknown part is not read at all.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
from transformers import masking_utils

from anyattn._core.errors import UnsupportedError
from anyattn.integrations.transformers._visibility import MaskFunction, Visibility
from anyattn.masks import Mask

_ANY: Any = None
_AND = masking_utils.and_masks().__code__
_OR = masking_utils.or_masks().__code__
_CAUSAL = masking_utils.causal_mask_function.__code__
_BIDIRECTIONAL = masking_utils.bidirectional_mask_function.__code__
_WINDOW = masking_utils.sliding_window_overlay(_ANY).__code__
_TWO_WAY_WINDOW = masking_utils.sliding_window_bidirectional_overlay(_ANY).__code__
_CHUNKS = masking_utils.chunked_overlay(_ANY, _ANY).__code__
_BLOCKS = masking_utils.blockwise_overlay(_ANY).__code__
_DOCUMENTS = masking_utils.packed_sequence_mask_function(_ANY).__code__
_BY_POSITION_IDS = masking_utils.remap_positions_for_packed_sequence(_ANY, _ANY).__code__
# These use only what `mask_mod` can trace.
_TRACEABLE = (_CAUSAL, _BIDIRECTIONAL, _WINDOW, _TWO_WAY_WINDOW, _CHUNKS, _BLOCKS, _DOCUMENTS)


class _UnknownFunctionError(Exception):
    pass


def recognise(function: MaskFunction, length: int) -> Visibility | None:
    """`function` over positions below `length`, or None. Its `mask_mod` takes positions."""
    terms = list(_terms(function))
    documents = [_captured(x)["packed_sequence_mask"] for x in terms if _code(x) is _DOCUMENTS]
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
    has_chunks = any(_code(term) is _CHUNKS for term in rest)
    return visibility._replace(
        mask_mod=mask_mod, chunks_span_documents=has_chunks, has_documents=bool(documents)
    )


def is_packed(function: MaskFunction) -> bool:
    return any(_code(term) is _DOCUMENTS for term in _terms(function))


def _terms(function: MaskFunction) -> Iterator[MaskFunction]:
    """The functions that must all keep a key."""
    if _code(function) is _AND:
        for part in _captured(function)["mask_functions"]:
            yield from _terms(part)
    else:
        yield function


def _within(documents: list[torch.Tensor], term: MaskFunction) -> Iterator[MaskFunction]:
    """Inside a document position ids rise by one, so rules of distance have no need of them."""
    if _code(term) is not _BY_POSITION_IDS:
        yield term
        return
    captured = _captured(term)
    positions = captured["position_ids"]
    runs = masking_utils.find_packed_sequence_indices(positions)
    is_confined = runs is not None and any(torch.equal(runs, ids) for ids in documents)
    for part in _terms(captured["mask_function"]):
        if _code(part) is _CHUNKS and _captured(part)["left_padding"].any():
            # transformers would take the padding off positions that never counted it.
            raise UnsupportedError(
                "chunked attention cannot place the chunks of packed documents after left "
                "padding; pad this batch on the right"
            )
        if is_confined and _code(part) in (_CAUSAL, _BIDIRECTIONAL, _WINDOW, _TWO_WAY_WINDOW):
            yield part
        else:
            yield masking_utils.remap_positions_for_packed_sequence(part, positions)


def _in_closed_form(visibility: Visibility, term: MaskFunction, length: int) -> Visibility | None:
    """`visibility` narrowed by `term`, if that takes no `mask_mod`."""
    code = _code(term)
    if code is _CAUSAL:
        return visibility._replace(causal=True)
    if code is _BIDIRECTIONAL:
        return visibility
    if code in (_WINDOW, _TWO_WAY_WINDOW) and visibility.window is None:
        size = _captured(term)["sliding_window"]
        if isinstance(size, int) and size >= 1:
            # A one-way window's size counts the query's own position.
            return visibility._replace(window=(size - 1, None) if code is _WINDOW else (size, size))
    if code is _CHUNKS:
        captured = _captured(term)
        if length <= captured["chunk_size"] and not captured["left_padding"].any():
            return visibility
    return None


def _traceable(function: MaskFunction) -> Mask:
    code = _code(function)
    if code in _TRACEABLE:
        return Mask(function)
    if code is _BY_POSITION_IDS:
        captured = _captured(function)
        inner, positions = _traceable(captured["mask_function"]), captured["position_ids"]
        return Mask(masking_utils.remap_positions_for_packed_sequence(inner, positions))
    if code in (_AND, _OR) and (parts := _captured(function)["mask_functions"]):
        combined: Mask = reduce(
            operator.and_ if code is _AND else operator.or_, map(_traceable, parts)
        )
        return combined
    raise _UnknownFunctionError


def _code(function: MaskFunction) -> object:
    return getattr(function, "__code__", None)


def _captured(function: Any) -> dict[str, Any]:
    values = (cell.cell_contents for cell in function.__closure__)
    return dict(zip(function.__code__.co_freevars, values, strict=True))
