"""A call's keywords as given, before any check."""

from __future__ import annotations

from typing import Any, NamedTuple


class Options(NamedTuple):
    scale: Any = None
    causal: Any = False
    window: Any = None
    q_offset: Any = None
    mask: Any = None
    kv_lengths: Any = None
    q_lengths: Any = None
    dropout_p: Any = 0.0
    seed: Any = None
    layout: Any = "bhsd"
    out: Any = None
    out_dtype: Any = None
    return_lse: Any = False
    backend: Any = None
    tiles: Any = None
    validate: Any = True
    # From here on, what plain attention does without.
    bias: Any = None
    q_scale: Any = None
    k_scale: Any = None
    v_scale: Any = None
    alibi_slopes: Any = None
    sinks: Any = None
    softcap: Any = None
    score_mod: Any = None
    mask_mod: Any = None


class Placement(NamedTuple):
    """The arguments that make a batch ragged."""

    cu_seqlens_q: Any
    cu_seqlens_k: Any
    block_table: Any
    paged: bool


def options_from(function: str, keywords: dict[str, Any]) -> Options:
    for keyword in keywords:
        if keyword not in Options._field_defaults:
            raise TypeError(f"{function}() got an unexpected keyword argument {keyword!r}")
    return Options(**keywords)
