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
        # Meant for other parts of the model, which hands all its keywords down.
        "labels",
        "logits_to_keep",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "return_dict",
        "token_type_ids",
        # Asks for a repeatable backward pass, which anyattn's always is.
        "deterministic",
    }
)

_FEATURES = {
    "output_attentions": "the attention weights, which a fused kernel never stores",
    "sinks": "a sink for each query, rather than for each head",
    **dict.fromkeys(("indices", "block_indices"), "sparse attention"),
    **dict.fromkeys(
        ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
        "sequences packed by their lengths",
    ),
}


def check_keywords(keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if name in _HARMLESS or value is None or (name == "output_attentions" and not value):
            continue
        raise _refusal(name)


def _refusal(keyword: str) -> UnsupportedError:
    feature = _FEATURES.get(keyword, "an unknown keyword that might change the result")
    return UnsupportedError(
        f"anyattn does not support `{keyword}` in transformers models ({feature}); "
        'attn_implementation="eager" is the alternative'
    )
