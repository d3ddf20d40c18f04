"""Sparse attention: the keys that a layer's indexer selects, as `kv_indices` or else as a mask."""

from __future__ import annotations

from typing import Any

import torch

from anyattn._frameworks.torch.private import has_pre_hook
from anyattn._frameworks.torch.tensors import records_gradients
from anyattn.integrations.transformers._private import implementation_of
from anyattn.integrations.transformers._visibility import NAME

_TOKEN_COUNTS = "anyattn_token_counts"
_ROWS_PER_READ = 8
"""Reading a key takes about as long as multiplying it with this many query rows."""


def watch_indexers(model: Any) -> None:
    """MiniMax's layers select blocks of keys, and keep the padding in them from attention."""
    has_blocks = hasattr(model.config, "index_block_size")
    if has_blocks and not has_pre_hook(model, _hook_layers):
        model.register_forward_pre_hook(_hook_layers)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _hook_layers(model: Any, arguments: Any) -> None:
    """A model chooses its attention before it has any layer, so this waits for its calls."""
    for layer in model.modules():
        has_blocks = hasattr(getattr(layer, "indexer", None), "block_size")
        if has_blocks and not has_pre_hook(layer, _hand_on_counts):
            layer.register_forward_pre_hook(_hand_on_counts, with_kwargs=True)


def _hand_on_counts(layer: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    if implementation_of(layer.config) != NAME:
        return None
    return arguments, keywords | {_TOKEN_COUNTS: keywords.get("attention_mask")}


def selection(
    module: Any,
    keywords: dict[str, Any],
    mask: torch.Tensor | None,
    tensors: tuple[Any, ...],
    needs_mask: bool,
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The layer's mask, and `kv_indices` if they save time.

    `tensors` are q, k and all else that may be learned. A layer that passes `indices` has written
    them into its mask already.
    """
    indices = keywords.get("indices")
    if not selects_blocks(keywords) and (indices is None or not hasattr(module, "indexer")):
        return mask, None
    query, key, *_ = tensors
    (_, heads, queries, _), (_, kv_heads, keys, _) = query.shape, key.shape
    if indices is None:
        size = module.indexer.block_size
        indices = _keys_of_blocks(keywords["block_indices"], size, keywords[_TOKEN_COUNTS])
    lists = indices.masked_fill((indices < 0) | (indices >= keys), -1)
    lists = lists[:, None] if lists.ndim == 3 else lists

    group = heads // kv_heads
    gathering = queries * lists.shape[-1] * (group + _ROWS_PER_READ)
    pays = gathering < keys * (queries * group + _ROWS_PER_READ)
    is_used = pays and not records_gradients(tensors) and lists.shape[1] in (1, kv_heads)
    if mask is None and (needs_mask or not is_used):
        mask = _as_mask(lists, heads, keys)
    return mask, lists if is_used else None


def selects_blocks(keywords: dict[str, Any]) -> bool:
    """Whether `block_indices` come with all that it takes to follow them without a mask."""
    return all(keywords.get(name) is not None for name in ("block_indices", _TOKEN_COUNTS))


def _keys_of_blocks(blocks: torch.Tensor, size: int, counts: torch.Tensor) -> torch.Tensor:
    """Less padding and later tokens.

    `counts` ends with the running count of real tokens, which starts from 0. Before that comes a
    negative number for each empty slot of a static cache.
    """
    is_real, empty_slots = counts.diff() > 0, -counts[0, 0]
    slots = is_real.shape[1]
    positions = torch.arange(slots - blocks.shape[2], slots, device=blocks.device) - empty_slots
    indices = (blocks[..., None] * size + torch.arange(size, device=blocks.device)).flatten(-2)
    places = (indices + empty_slots).clamp(0, slots - 1)
    is_seen = is_real.gather(1, places.flatten(1)).view_as(indices)
    return indices.where(is_seen & (indices <= positions[:, None]), -1)


def _as_mask(lists: torch.Tensor, heads: int, keys: int) -> torch.Tensor:
    mask = lists.new_zeros((*lists.shape[:3], keys + 1), dtype=torch.bool)  # One more, for -1.
    mask = mask.scatter_(-1, lists.long() + 1, True)[..., 1:]
    return mask if mask.shape[1] == 1 else mask.repeat_interleave(heads // mask.shape[1], dim=1)
