"""Separates the sequences that `cu_seq_lens_q` and `cu_seq_lens_k` mark in a batch."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from anyattn._call.parsing import on_host
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._problem import sequences
from anyattn.integrations.transformers._visibility import Visibility
from anyattn.masks import Mask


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
