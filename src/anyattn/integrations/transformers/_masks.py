"""Turns transformers' description of a mask into anyattn's arguments."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import torch
from transformers import AttentionMaskInterface

from anyattn._frameworks.torch.private import assert_async
from anyattn.integrations.transformers._deferred_mask import DeferredMask, LazyValues
from anyattn.integrations.transformers._documents import take_documents
from anyattn.integrations.transformers._graphs import SameIds, attach, is_traced, same_ids
from anyattn.integrations.transformers._patterns import is_packed, recognise, recognise_by_keywords
from anyattn.integrations.transformers._private import CAUSAL_FUNCTION, RESTARTS_PATTERNS
from anyattn.integrations.transformers._visibility import (
    EVERY_KEY,
    MaskFunction,
    Visibility,
    both,
    indices,
    shifted,
)

# A smaller mask's memory is not worth a warning.
_LARGE_SIDE = 1024

_sdpa_mask = AttentionMaskInterface()["sdpa"]  # type: ignore[no-untyped-call]


class _Grid(NamedTuple):
    """The offsets are the positions in the whole sequence of the first query and the first key."""

    batch: int
    queries: int
    keys: int
    q_offset: Any
    kv_offset: int
    real_tokens: torch.Tensor | None
    """True for each token of that sequence that is not padding."""
    dtype: torch.dtype
    device: torch.device | str


def create_mask(
    *, mask_function: MaskFunction = CAUSAL_FUNCTION, **keywords: Any
) -> torch.Tensor | None:
    """The mask for one forward pass, shared by its layers. It is None only where eager's is.

    It takes the keywords of `sdpa`'s mask function, whichever those are in this release.
    """
    if "q_length" in keywords:
        queries, q_offset = keywords["q_length"], keywords.get("q_offset", 0)
        device = keywords.get("device", "cpu")
    else:
        positions = keywords["cache_position"]
        queries, q_offset, device = positions.shape[0], positions[0], positions.device
    grid = _Grid(
        keywords["batch_size"],
        queries,
        keywords["kv_length"],
        q_offset,
        keywords.get("kv_offset", 0),
        keywords.get("attention_mask"),
        keywords.get("dtype", torch.float32),
        device,
    )
    documents, are_traced = take_documents(grid.batch, queries, grid.real_tokens, q_offset)
    if are_traced or is_traced(grid.real_tokens) or is_traced(q_offset):
        return _in_graph(grid, mask_function, documents, keywords)
    return _deferred(grid, mask_function, documents, keywords)  # type: ignore[no-any-return]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _deferred(
    grid: _Grid, function: MaskFunction, documents: torch.Tensor | None, keywords: dict[str, Any]
) -> DeferredMask | None:
    """Chooses the structure from the values of the padding and the documents."""
    # A static cache's offset is a tensor that it goes on to update in place.
    is_static = isinstance(grid.q_offset, torch.Tensor)
    grid = grid._replace(q_offset=int(grid.q_offset), kv_offset=int(grid.kv_offset))
    batch, queries, keys, q_offset, kv_offset, real_tokens, dtype, device = grid
    visibility = recognise(function, max(q_offset + queries, kv_offset + keys))
    if documents is not None:
        same = same_ids(documents, documents)
        function = both(function, same)
        if visibility is not None:
            mask_mod = same if visibility.mask_mod is None else both(visibility.mask_mod, same)
            visibility = visibility._replace(mask_mod=mask_mod, has_documents=True)
    if keys > queries and (documents is not None or is_packed(function)):
        # A static cache's empty slots have no document. The padding hides them.
        function = _up_to(queries, function)
        if visibility is not None and visibility.mask_mod is not None:
            visibility = visibility._replace(mask_mod=_up_to(queries, visibility.mask_mod))
    boolean = None
    if (
        visibility is None
        or (real_tokens is not None and real_tokens.ndim != 2)
        # One row for all the layers is cheaper than a function for each to trace.
        or (visibility.mask_mod is not None and queries == 1)
    ):
        boolean = _as_under_sdpa(function, keywords)
        if boolean is None:
            return None
        _warn_if_large(queries, keys, "masks by a rule of its own")
        visibility = Visibility(boolean)
    else:
        first_position = q_offset - kv_offset
        padding = _padding(grid)
        keys_in_reach = first_position + queries if visibility.causal else keys
        if padding is not None and padding[..., :keys_in_reach].all():
            padding = None
        if padding is None and visibility == EVERY_KEY and _may_be_none(keywords):
            return None
        offset: Any = None if first_position == keys - queries else first_position
        if queries == 1 and (is_static or offset is not None):
            # `generate` hands this mask to its compiled step, which a new number would recompile.
            offset = torch.tensor(first_position, device="cpu")
        if visibility.mask_mod is not None:
            visibility = visibility._replace(
                mask_mod=shifted(visibility.mask_mod, q_offset, kv_offset)
            )
        visibility = visibility._replace(mask=padding, q_offset=offset)

    def build_additive() -> torch.Tensor:
        if boolean is not None:
            return _additive(boolean, dtype)
        _warn_if_large(queries, keys, "reads its mask's values")
        return _additive(visibility.dense(sizes, device), dtype)

    sizes, rows = (batch, 1, queries, keys), range(queries)
    return DeferredMask(visibility, LazyValues(build_additive), sizes, rows, dtype, device)


def _in_graph(
    grid: _Grid, function: MaskFunction, documents: torch.Tensor | None, keywords: dict[str, Any]
) -> torch.Tensor | None:
    """Reads no value, so one graph serves any padding, packing and offset."""
    visibility = recognise_by_keywords(function, keywords)
    sizes, same = (grid.batch, 1, grid.queries, grid.keys), None
    if documents is not None:
        # Keys lie outside the queries only if they are hidden, or if every id is 0.
        columns = torch.arange(grid.keys, device=grid.device).clamp(max=grid.queries - 1)
        same = SameIds(documents, documents[:, columns])
        if RESTARTS_PATTERNS and keywords.get("use_vmap"):
            assert_async(
                documents == 0,
                "a graph cannot restart this model's own mask function with each packed document; "
                "pad the batch, or do not compile the model",
            )
    if visibility is None or (grid.real_tokens is not None and grid.real_tokens.ndim != 2):
        if same is not None:
            keywords = {**keywords, "allow_is_bidirectional_skip": False}
        boolean = _as_under_sdpa(function, keywords)
        if boolean is None:
            return None
        if same is not None:
            boolean = boolean & same(*indices(sizes, grid.device))
        return attach(Visibility(boolean), _additive(boolean, grid.dtype))

    is_ordered = visibility.causal or visibility.window is not None
    if not is_ordered and grid.real_tokens is None and same is None and _may_be_none(keywords):
        return None
    offset = grid.q_offset - grid.kv_offset  # A new tensor, since the cache updates its own.
    if not is_ordered or (not torch.is_tensor(offset) and offset == grid.keys - grid.queries):
        offset = None
    visibility = visibility._replace(
        mask=_padding(grid), q_offset=offset, mask_mod=same, has_documents=same is not None
    )
    return attach(visibility, _additive(visibility.dense(sizes, grid.device), grid.dtype))


def _may_be_none(keywords: dict[str, Any]) -> bool:
    return bool(keywords.get("allow_is_bidirectional_skip"))


def _as_under_sdpa(function: MaskFunction, keywords: dict[str, Any]) -> torch.Tensor | None:
    """The dense boolean mask of any function."""
    # Some releases would open every key to a query that sees none.
    changes = {"mask_function": function, "allow_is_causal_skip": False, "allow_torch_fix": False}
    return _sdpa_mask(**{**keywords, **changes})  # type: ignore[no-any-return]


def _additive(keep: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.where(keep, keep.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def _up_to(keys: int, function: MaskFunction) -> MaskFunction:
    return lambda b, h, q_idx, kv_idx: function(b, h, q_idx, kv_idx.clamp(max=keys - 1))


def _warn_if_large(queries: int, keys: int, habit: str) -> None:
    if min(queries, keys) >= _LARGE_SIDE:
        warnings.warn(
            f"this model {habit}, so even on anyattn its mask takes queries x keys memory",
            stacklevel=1,
        )


def _padding(grid: _Grid) -> torch.Tensor | None:
    """`(B, 1, 1, Sk)`. The slots that a static cache has yet to fill count as padding."""
    if grid.real_tokens is None:
        return None
    keep = grid.real_tokens[: grid.batch, grid.kv_offset :].bool()
    return torch.nn.functional.pad(keep, (0, grid.keys - keep.shape[1]))[:, None, None, :]
