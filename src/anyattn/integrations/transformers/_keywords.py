"""Sorts the extra keywords that reach a layer's attention into harmless and refused."""

from __future__ import annotations

from typing import Any

from anyattn.errors import UnsupportedError

_HARMLESS = frozenset(
    {
        # Already expressed by the mask, the rotary embedding or the cache.
        "sliding_window",
        "position_ids",
        "cache_position",
        "use_cache",
        # Follow from `cu_seq_lens_q` and `cu_seq_lens_k`.
        "max_length_q",
        "max_length_k",
        # Meant for other parts of the model, which hands all its keywords down.
        "ignore_index",
        "labels",
        "logits_to_keep",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "return_dict",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
        # Asks for a repeatable backward pass, which anyattn's always is.
        "deterministic",
    }
)

_SELECTIONS = ("indices", "block_indices")


def check_keywords(keywords: dict[str, Any], has_dense_mask: bool) -> None:
    for name, value in keywords.items():
        # Sparse models write the keys that they select into a mask, as eager needs them to.
        if not (name in _HARMLESS or value is None or (has_dense_mask and name in _SELECTIONS)):
            raise _refusal(name)


def _refusal(keyword: str) -> UnsupportedError:
    feature = "an unknown keyword that might change the result"
    if keyword in _SELECTIONS:
        feature = "sparse attention with no mask of its selection"
    return UnsupportedError(
        f"anyattn does not support `{keyword}` in transformers models ({feature}); "
        'attn_implementation="eager" is the alternative'
    )
